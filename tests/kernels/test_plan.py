"""The order of a launch's work, read back from its tables as a kernel would read it."""

import ctypes
import itertools
import random
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch

from attnd_kernels.backends.gpu import launch, plan, quick_plan, sequences, staging, table
from attnd_kernels.backends.gpu.job import NO_ADDRESSES, Tile, make_job
from attnd_kernels.dispatch import CPU
from attnd_kernels.spec.check import check
from attnd_kernels.spec.problem import TensorInfo

ROWS, NUM_SMS, DIM = 128, 132, 8
KEY_BYTES = 2 * DIM * 2
WAVE_KEYS = 8192

each_seed = pytest.mark.parametrize("seed", range(12))


@pytest.fixture(autouse=True)
def small_waves(monkeypatch):
    """So that small requests fill several."""
    monkeypatch.setattr(plan, "WAVE_BYTES", WAVE_KEYS * KEY_BYTES)
    monkeypatch.setattr(launch, "_plans", {})
    monkeypatch.setattr(staging, "_rings", {})


@pytest.fixture
def careful(monkeypatch):
    monkeypatch.setattr(quick_plan, "MOST_SEQUENCES", 0)


@pytest.fixture(params=["careful", "quick"])
def each_plan(request, monkeypatch):
    """For batches of several jobs."""
    if request.param == "careful":
        request.getfixturevalue("careful")
    else:
        monkeypatch.setattr(quick_plan, "MOST_KEYS", 1 << 30)
        monkeypatch.setattr(quick_plan, "MOST_SEQUENCES", 1 << 20)


def job_for(q_lens, kv_lens, heads=1, kv_heads=1, bias_shape=None, **options):
    batch, sq, sk = len(q_lens), max(q_lens, default=0), max(kv_lens, default=0)
    shapes = {"q": (batch, heads, sq, DIM)} | dict.fromkeys("kv", (batch, kv_heads, sk, DIM))
    if bias_shape:
        shapes["bias_values"] = bias_shape
    infos = {name: TensorInfo(shape, "float16") for name, shape in shapes.items()}
    inputs = {name: torch.empty(shape, dtype=torch.float16) for name, shape in shapes.items()}
    problem = check(infos, q_lens=q_lens, kv_lens=kv_lens, **options)
    return make_job(problem, inputs, "portable", None, Tile(ROWS, 64), NUM_SMS)


def random_job(draw, split_kv=None):
    split_kv = draw.random() < 0.3 if split_kv is None else split_kv
    batch, (heads, kv_heads) = draw.randint(1, 5), draw.choice([(1, 1), (4, 4), (6, 2), (8, 1), (12, 12)])
    q_lens = [0, 1, 3, 50, ROWS] if split_kv else [0, 1, ROWS - 1, ROWS, ROWS + 1, 700, 1500]
    kv_lens = [0, 1, 300, 1024, 9000, 20000] if split_kv else [0, 1, 200, 700, 1500, 3000, 9000]
    q_lens, kv_lens = draw.choices(q_lens, k=batch), draw.choices(kv_lens, k=batch)
    if split_kv:
        q_lens[0], kv_lens[0] = draw.randint(1, 40), draw.randint(4000, 20000)
    chunked = {"type": "chunked", "size": 3000, "align": "bottom_right"}
    mask = draw.choice(
        [None, "b", "b:2000,0", "b:2000,0,4", chunked, *([] if split_kv else ["t", "t:90,90"])]
    )
    return job_for(q_lens, kv_lens, heads, kv_heads, mask=mask)


def random_batch(seed):
    draw = random.Random(seed)
    return [random_job(draw) for _ in range(draw.choice([1, 3, 6]))]


class Launch(NamedTuple):
    sequences: list[list[int]]
    work: list[list[int]]
    merges: list[list[int]]


def launched(jobs):
    tables, _ = launch.tables_for(jobs, ROWS, CPU, stream=0)

    def read(address, count, fields):
        memory = tables.owner.memory if tables.owner else staging.ring_for(CPU, 0)._source
        start = address - memory.data_ptr()
        assert 0 <= start <= start + 4 * count * fields <= len(memory)
        return np.frombuffer(ctypes.string_at(address, 4 * count * fields), np.int32).reshape(-1, fields)

    count = sum(len(job.sequences) for job in jobs) // (4 * table.SEQUENCE_FIELDS)
    return Launch(
        read(tables.work.sequences, count, table.SEQUENCE_FIELDS).tolist(),
        read(tables.work.entries, tables.work_count, table.WORK_FIELDS).tolist(),
        read(tables.merges.entries, tables.merge_count, table.WORK_FIELDS).tolist(),
    )


def scratch_shape(job):
    """That of PARTIAL. STATS must follow it with as many rows, and end where their memory does."""
    partial, stats = job.parts.operands[table.PARTIAL], job.parts.operands[table.STATS]
    split, head, row = partial.strides
    shape = (stats.address - partial.address) / split, split / head, head / row, row / 4
    assert stats.strides == tuple(stride / row * 8 for stride in partial.strides)
    assert stats.address + shape[0] * stats.strides[0] == partial.tensor.data_ptr() + partial.tensor.nbytes
    return shape


def rows_of(found, head, first):
    """The heads and rows that a tile computes."""
    pack = found[table.PACK]
    offsets = range(first, min(first + ROWS, found[table.SQ] * pack))
    return [(head + offset % pack, offset // pack) for offset in offsets]


@each_seed
def test_every_row_of_every_head_is_in_one_tile_for_each_split(seed, each_plan):
    jobs = random_batch(seed)
    tables = launched(jobs)
    splits, covered = {}, Counter()
    for job, sequence, head, first in tables.work:
        found = tables.sequences[sequence]
        rows = rows_of(found, head, first)
        assert rows, "a tile lies past its sequence"
        assert len({head // found[table.GROUP] for head, _ in rows}) == 1, "a tile has two key heads"
        splits[job, found[table.INDEX]] = found[table.SPLITS]
        covered.update((job, found[table.INDEX], found[table.SPLIT], *place) for place in rows)
    assert covered == Counter(
        (n, index, *place)
        for n, job in enumerate(jobs)
        for index, sq in enumerate(job.problem.ranges.sq.tolist())
        for place in itertools.product(range(splits.get((n, index), 1)), range(job.problem.heads), range(sq))
    )


@each_seed
def test_within_one_wave_the_longest_go_first(seed, monkeypatch, careful):
    monkeypatch.setattr(plan, "WAVE_BYTES", 1 << 40)
    draw = random.Random(seed)
    masks = {None: lambda row, sk: sk, "t": lambda row, sk: min(row + 1, sk)}
    chosen = draw.choices(list(masks), k=5)
    lengths = [[draw.randint(1, 12) * ROWS for _ in range(6)] for _ in chosen]
    jobs = [job_for(n[:3], n[3:], 4, 2, mask=mask) for n, mask in zip(lengths, chosen, strict=True)]
    tables = launched(jobs)
    keys = [
        masks[chosen[job]](first + ROWS - 1, tables.sequences[sequence][table.SK])
        for job, sequence, _, first in tables.work
    ]
    assert len(set(keys)) > 1
    assert keys == sorted(keys, reverse=True)


@pytest.mark.parametrize("past_the_limit", [None, "keys", "tiles", "sequences"])
def test_only_a_small_batch_goes_sequence_by_sequence(past_the_limit):
    jobs = [job_for([n], [n], 2, 1, mask="t") for n in (ROWS + 1, 3 * ROWS)]
    many = [1] * quick_plan.MOST_SEQUENCES
    jobs += {
        None: [],
        "keys": [job_for([1], [quick_plan.MOST_KEYS + 1], return_probs=True)],
        "tiles": [job_for([1], [1], quick_plan.MOST_TILES + 1)],
        "sequences": [job_for(many, many)],
    }[past_the_limit]
    quick = [
        [job, job, head, tile * ROWS]
        for job, tiles in ((1, 3), (0, 2))
        for head in range(2)
        for tile in reversed(range(tiles))
    ]
    work = [tile for tile in launched(jobs).work if tile[table.JOB] < 2]
    assert sorted(work) == sorted(quick)
    assert (work == quick) == (past_the_limit is None)


@each_seed
def test_the_most_rows_count_packed_heads(seed, each_plan):
    jobs = random_batch(seed)
    most = max(found[table.SQ] * found[table.PACK] for found in launched(jobs).sequences)
    assert launch.tables_for(jobs, ROWS, CPU, stream=0)[0].most_rows == most


def test_each_wave_starts_again_from_its_longest():
    sk = WAVE_KEYS  # a wave is one key head, and so two query heads
    work = launched([job_for([sk], [sk], 6, 3, mask="t")]).work
    assert [(head, first) for _, _, head, first in work] == [
        (head, first)
        for wave in (0, 2, 4)
        for first in range(sk - ROWS, -1, -ROWS)
        for head in (wave, wave + 1)
    ]


@each_seed
def test_the_keys_in_use_at_once_are_bounded(seed, each_plan):
    """A key head is in use from its first tile to its last."""
    draw = random.Random(seed)
    tables = launched([random_job(draw) for _ in range(8)])
    places = defaultdict(list)
    for place, (_, sequence, head, _) in enumerate(tables.work):
        places[sequence, head // tables.sequences[sequence][table.GROUP]].append(place)
    in_use, sizes = np.zeros(len(tables.work), int), []
    for (sequence, _), its in places.items():
        found = tables.sequences[sequence]
        sizes.append(found[table.SK] // found[table.SPLITS])
        in_use[its[0] : its[-1] + 1] += sizes[-1]
    # Waves are cut at multiples of their size, and the section that straddles a cut stays whole.
    bound = WAVE_KEYS + max(WAVE_KEYS, *sizes)
    assert sum(sizes) > 2 * bound, "any order would pass"
    assert in_use.max() <= bound


def test_sequences_that_share_a_bias_go_head_by_head():
    sq, batch, heads = 3 * ROWS, 4, 3
    lengths = [sq] * batch
    work = launched([job_for(lengths, lengths, heads, heads, (1, heads, sq, sq), mask="t")]).work
    assert [(head, first, sequence) for _, sequence, head, first in work] == list(
        itertools.product(range(heads), (2 * ROWS, ROWS, 0), range(batch))
    )


@each_seed
def test_splits_depend_on_the_request_alone(seed, each_plan):
    alone = launched([random_job(random.Random(seed), split_kv=True)])
    assert alone.merges
    before, after = random_batch(100 + seed), random_batch(200 + seed)
    together = launched([*before, random_job(random.Random(seed), split_kv=True), *after])

    def tiles(tables, of_job):
        return sorted((tables.sequences[n], *rest) for job, n, *rest in tables.work if job == of_job)

    assert tiles(together, len(before)) == tiles(alone, 0)


@each_seed
def test_each_split_row_is_merged_once(seed, each_plan):
    draw = random.Random(seed)
    jobs = [random_job(draw, split_kv) for split_kv in (True, False, True)]
    tables = launched(jobs)
    wanted = {
        (job, sequence - tables.sequences[sequence][table.SPLIT], *place)
        for job, sequence, head, first in tables.work
        if tables.sequences[sequence][table.SPLITS] > 1
        for place in rows_of(tables.sequences[sequence], head, first)
    }
    assert wanted
    assert sorted(map(tuple, tables.merges)) == sorted(wanted)
    for job, first in {(job, sequence) for job, sequence, _, _ in tables.merges}:
        # The merge steps through the scratch from the first split's place.
        found = tables.sequences[first]
        parts = [part[table.PART] for part in tables.sequences[first : first + found[table.SPLITS]]]
        assert parts == list(range(found[table.PART], found[table.PART] + found[table.SPLITS]))
        assert parts[-1] < scratch_shape(jobs[job])[0]


def test_only_split_sequences_take_scratch():
    job = job_for([ROWS, 1, 0] + [1] * 100, [200, 20000, 20000] + [200] * 100, 8, 2)
    split = [found for found in launched([job]).sequences if found[table.SPLITS] > 1]
    assert {found[table.INDEX] for found in split} == {1}
    assert scratch_shape(job) == (len(split), 8, 1, DIM)


def test_one_row_over_many_keys_fills_the_device():
    tables = launched([job_for([1], [100_000], 8, 2)])
    assert NUM_SMS // 2 < len(tables.work) <= 4 * NUM_SMS


@pytest.mark.parametrize(
    ("sq", "sk", "options"),
    [
        (sequences.SPLIT_KV_MAX_ROWS + 1, 9000, {}),
        (1, sequences.SPLIT_KV_MIN_KEYS - 1, {}),
        (1, 9000, {"mask": "b:100,0"}),
        (1, 9000, {"return_probs": True}),
    ],
    ids=["many rows", "few keys", "few visible keys", "probs"],
)
def test_what_is_not_split(sq, sk, options):
    tables = launched([job_for([sq], [sk], **options)])
    assert len(tables.sequences) == 1 and tables.work and not tables.merges


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize(("q_lens", "kv_lens"), [([], []), ([0, 0], [0, 0]), ([0], [5000])])
def test_no_rows_make_no_work(q_lens, kv_lens, copies, each_plan):
    tables = launched([job_for(q_lens, kv_lens) for _ in range(copies)])
    assert tables.work == tables.merges == []


@each_seed
@pytest.mark.parametrize("split_kv", [False, True])
def test_lengths_from_the_shapes_give_the_same_rows_as_listed_ones(seed, split_kv):
    """The first are worked out in plain integers, and the second in arrays."""
    draw = random.Random(seed)
    for _ in range(40):
        batch, (heads, kv_heads) = draw.choice([1, 2, 7, 40]), draw.choice([(1, 1), (6, 2), (32, 8)])
        sq, sk = draw.randint(1, ROWS if split_kv else 900), draw.randint(1024 * split_kv, 60000)
        chunked = {"type": "chunked", "size": 3000, "align": "bottom_right"}
        prefix = {"type": "prefix", "length": 5000, "align": "top_left"}
        mask = draw.choice([None, "b", "t", "b:2000,0,4", "g:-9,2000", chunked, prefix])
        shapes = {"q": (batch, heads, sq, DIM)} | dict.fromkeys("kv", (batch, kv_heads, sk, DIM))
        infos = {name: TensorInfo(shape, "float16") for name, shape in shapes.items()}
        plain, listed = check(infos, mask=mask), check(infos, mask=mask, kv_lens=[sk] * batch)
        assert plain.shared_range and not listed.shared_range
        how = (heads // kv_heads, ROWS, NUM_SMS) if split_kv else (1, ROWS, 0)
        assert sequences.sequence_rows(plain, *how) == sequences.sequence_rows(listed, *how)
        assert (plain.area, plain.total_keys) == (listed.area, listed.total_keys)
        assert np.array_equal(plain.ranges, listed.ranges)


@pytest.mark.parametrize("sq", [None, 1], ids=["prefill", "decode"])
def test_a_new_length_needs_a_new_plan_only_at_a_new_tile(sq, monkeypatch):
    made = []
    monkeypatch.setattr(launch, "make_plan", lambda *given: made.append(given) or plan.make_plan(*given))
    for sk in range(2049, 2049 + 3 * ROWS, 2):
        job = job_for([sq or sk], [sk], 4, 2, mask="b" if sq else None)
        tables = launched([job])
        assert {found[table.SK] for found in tables.sequences} == {sk}
        assert sorted(tables.work) == sorted(plan.make_plan([job.sequences], ROWS, KEY_BYTES).work.tolist())
    assert len(made) == 3 + bool(sq)  # a decode step also gains a split


def test_tables_that_the_ring_has_overwritten_are_sent_again(monkeypatch):
    monkeypatch.setattr(staging, "SEGMENT_BYTES", 2048)
    jobs = [job_for([n], [n]) for n in range(1, 40)] + [job_for([ROWS] * 50, [9] * 50)]
    for job in jobs * 2:
        tables = launched([job])
        assert np.array(tables.sequences, np.int32).tobytes() == job.sequences


def test_like_requests_share_tables_on_one_stream_only():
    first, second = (job_for([300], [400], mask="b") for _ in range(2))
    tables, bases = launch.tables_for([first], ROWS, CPU, stream=0)
    again, other_bases = launch.tables_for([second], ROWS, CPU, stream=0)
    assert again is tables
    assert (bases[table.Q], other_bases[table.Q]) == tuple(j.inputs["q"].data_ptr() for j in (first, second))
    assert launch.tables_for([second], ROWS, CPU, stream=1)[0] is not tables
    assert launch.tables_for([job_for([300], [400], mask="t")], ROWS, CPU, stream=0)[0] is not tables
    assert launch.tables_for([first, second], ROWS, CPU, stream=0)[1] == NO_ADDRESSES
