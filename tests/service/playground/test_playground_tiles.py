"""GET /v1/tiles shows what the kernels do."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from attnd_kernels import reference
from attnd_kernels.backends.gpu import compiler, table  # noqa: F401 (compiler mends the interpreter)
from attnd_kernels.backends.gpu import work as wk
from attnd_kernels.backends.portable import tiles
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.tiles import tiling
from tests.kernels.draws import Draw
from tests.service.harness import assert_error

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def walk_kernel(sequence, kinds, width, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """Marks each tile that the kernels' own walk visits: 1 on an edge, 2 inside."""
    work = wk.Work(sequence, sequence, sequence, tl.program_id(0) * 0, tl.program_id(0) * ROWS)
    walk = wk.all_key_tiles(work, ROWS, KEYS, True, False)
    start, stop = tiles.unmasked_keys(work, ROWS)
    for step in range(walk.iterations):
        key, _ = wk.key_tile(walk, step, KEYS, False)
        kind = tl.where((key < start) | (key + KEYS > stop), 1, 2)
        tl.store(kinds + tl.program_id(0) * width + key // KEYS, kind)


def masks(count):
    for seed in range(count):
        draw = Draw(seed)
        yield draw.mask(40), draw.randint(1, 40), draw.randint(1, 40)


@pytest.mark.parametrize("count", [12, pytest.param(100, marks=pytest.mark.slow)])
def test_the_tiles_are_those_of_the_kernels_walk(count):
    for mask, sq, sk in masks(count):
        found = tiling(mask, sq, sk, 8, 4)
        sequence = torch.ones(table.SEQUENCE_FIELDS, dtype=torch.int32)
        sequence[: table.INDEX] = torch.from_numpy(np.ravel(parse_mask(mask).ranges(sq, sk, 1)))
        kinds = torch.zeros(-(-sq // 8), -(-sk // 4), dtype=torch.int32, device=DEVICE)
        walk_kernel[(len(kinds),)](sequence.to(DEVICE), kinds, kinds.shape[1], 8, 4)
        assert found.picture == ["".join(".+#"[kind] for kind in line) for line in kinds.tolist()], (
            mask,
            sq,
            sk,
        )
        assert [found.skipped, found.edge, found.interior] == kinds.ravel().bincount(minlength=3).tolist()


def test_tiles_of_one_pair_are_the_mask():
    for mask, sq, sk in masks(300):
        visible = [[letter != "." for letter in line] for line in tiling(mask, sq, sk, 1, 1).picture]
        assert visible == reference.structure(mask, sq, sk)[0].tolist(), (mask, sq, sk)


def test_a_scaled_picture_sums_up_the_whole_one():
    for mask, sq, sk in masks(300):
        whole, scaled = tiling(mask, sq, sk, 2, 3), tiling(mask, sq, sk, 2, 3, picture_size=4)
        assert replace(scaled, picture=whole.picture) == whole
        letters = np.array([list(line) for line in whole.picture])
        assert [whole.skipped, whole.edge, whole.interior] == [(letters == kind).sum() for kind in ".+#"]
        down, across = (-(-count // 4) for count in letters.shape)
        for row, line in enumerate(scaled.picture):
            for column, letter in enumerate(line):
                block = set(letters[row * down :, column * across :][:down, :across].flat)
                # An empty band visits tiles in vain, and a taller block of them visits more.
                is_empty = not reference.structure(mask, sq, sk)[0].any()
                assert letter == (block.pop() if len(block) == 1 else "+") or is_empty, (mask, sq, sk)


def test_a_real_length_is_counted_exactly(server):
    query = {"mask": "b:127,0", "sq": 2**17, "sk": 2**17, "tile_rows": 64, "tile_keys": 32, "picture_size": 2}
    answer = server.http.get("/v1/tiles", params=query).json()
    # A row of tiles visits 6 and takes 2 whole; the first two visit 2 and 4, and take 0 and 2.
    assert (answer["interior"], answer["edge"]) == (2 * 2047, 4 * 2046 + 2 + 2)
    assert answer["skipped"] + answer["edge"] + answer["interior"] == 2048 * 4096
    assert answer["picture"] == ["+.", "++"]


def test_the_route(server):
    answer = {
        "tile_rows": 64,
        "tile_keys": 64,
        "skipped": 1,
        "edge": 2,
        "interior": 3,
        "picture": ["#+.", "##+"],
    }
    assert server.http.get("/v1/tiles?mask=b&sq=128&sk=192").json() == answer
    assert server.http.get("/v1/tiles?mask=&sq=0&sk=5&tile_rows=null").json()["picture"] == []


@pytest.mark.parametrize(
    ("query", "status", "fragment"),
    [
        ("sq=4", 422, "sk is missing"),
        ("sq=4&sk=-1", 422, 'sk is "-1"'),
        ("sq=4&sk=4&tile_keys=0", 422, "tile_keys is 0"),
        ("sq=4&sk=4&tile_row=2", 422, "did you mean tile_rows"),
        ("sq=4&sk=4&mask=b:", 422, "invalid mask value"),
        ("sq=4&sk=5&mask=causal", 422, "top_left"),
        ("sq=1025&sk=4&tile_rows=1", 413, "tile_rows must be at least 2"),
        ("sq=65537&sk=4&tile_rows=1&picture_size=8", 413, "tile_rows must be at least 2"),
        ("sq=4&sk=4&picture_size=0", 422, "picture_size is 0"),
        ("sq=4&sk=4&picture_size=1025", 422, "at most 1024"),
        (f"sq=4&sk=4&tile_rows={10**30}", 413, "tile_rows"),
    ],
)
def test_refusals(server, query, status, fragment):
    code = "too_large" if status == 413 else "invalid_request"
    assert_error(server.http.get(f"/v1/tiles?{query}"), status, code, fragment)
