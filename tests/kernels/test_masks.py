"""Mask and bias specs: their spellings, key ranges, areas and explanations."""

import dataclasses
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

from attnd_kernels import InvalidRequest, TooLarge, reference
from attnd_kernels.spec.biases import default_slopes
from attnd_kernels.spec.explain import explain, svg
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.ranges import KeyRanges
from tests.cases import EXPLAIN
from tests.kernels.draws import Draw

LONGEST = 2**30 - 1


def drawn(visible):
    return ["".join(".#"[seen] for seen in row) for row in visible.tolist()]


@pytest.mark.parametrize("case", EXPLAIN, ids=lambda case: " ".join(map(str, case["query"].values())))
def test_exact_explanation(case):
    answer = dataclasses.asdict(explain(**{"mask": None, "bias": None} | case["query"]))
    assert {name: answer[name] for name in case["answer"]} == case["answer"]


@pytest.mark.parametrize("batch", [1, 3, 40])
@pytest.mark.parametrize("same_lengths", [False, True])
def test_ranges_and_area_against_brute_force(batch, same_lengths):
    draw = Draw(batch)
    for _ in range(600 // batch):
        mask = draw.mask(20, batch)
        sqs, sks = (np.array([draw.length(20) for _ in range(batch)]) for _ in "qk")
        lengths = (int(sqs[0]), int(sks[0])) if same_lengths else (sqs, sks)
        ranges = parse_mask(mask).ranges(*lengths, batch)
        area = 0
        for n, fields in enumerate(zip(*ranges, strict=True)):
            one = KeyRanges(*fields)
            visible, distance = (t.numpy() for t in reference.structure(mask, int(one.sq), int(one.sk), n))
            i, j = np.arange(one.sq)[:, None], np.arange(one.sk)
            assert np.array_equal((j < one.stop(i)) & ((j >= one.start(i)) | (j < one.sinks)), visible), mask
            assert np.array_equal(j - i - one.shift, distance)
            assert -one.sq <= min(one.low, one.high) <= max(one.low, one.high) <= one.sk
            assert 0 <= min(one.prefix, one.sinks) <= max(one.prefix, one.sinks) <= one.sk
            assert 1 <= one.chunk <= max(one.sq, one.sk, 1)
            area += int(visible.sum())
        assert ranges.area() == area, mask


def test_explanations_against_brute_force():
    draw = Draw(0)
    for _ in range(600):
        mask, sq, sk = draw.mask(20), draw.length(20), draw.length(20)
        visible, _ = reference.structure(mask, sq, sk)
        explained = explain(mask, None, sq, sk)
        assert explained.picture == drawn(visible), mask
        assert explained.area == visible.sum()
        assert explain(explained.mask, None, sq, sk) == explained
        if explained.y is not None:
            assert explain(f"g:{explained.y},{explained.x}", None, sq, sk).picture == explained.picture


def test_a_scaled_picture_marks_each_cell_with_a_visible_pair():
    draw = Draw(1)
    for _ in range(200):
        mask, tall, wide = draw.mask(200), draw.randint(1, 4), draw.randint(1, 4)
        visible, _ = reference.structure(mask, 64 * tall, 64 * wide)
        cells = visible.view(64, tall, 64, wide).any(3).any(1)
        assert explain(mask, None, 64 * tall, 64 * wide).picture == drawn(cells), mask


@pytest.mark.parametrize(
    ("mask", "area"),
    [
        ("n", LONGEST**2),
        ("b", LONGEST * (LONGEST + 1) // 2),
        ("t:9,0,4", 14 * LONGEST - sum(range(14))),
        ({"type": "prefix", "length": 10}, LONGEST * (LONGEST + 1) // 2 + sum(range(10))),
        ({"type": "chunked", "size": 3}, LONGEST // 3 * 6),
        ({"type": "chunked", "size": 10**40}, LONGEST * (LONGEST + 1) // 2),
    ],
)
def test_area_at_the_longest_lengths(mask, area):
    explained = explain(mask, None, LONGEST, LONGEST)
    assert explained.area == area
    assert [len(line) for line in explained.picture] == [64] * 64
    assert parse_mask(mask).ranges(LONGEST, LONGEST, 100).area() == 100 * area


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("n", [None, 0, "0", "None", " N "]),
        (
            "t(-1:0)",
            [1, np.int64(1), "T", "t:-5,0", "xt:0", "xt:-3", {"type": "causal", "align": "top_left"}],
        ),
        ("b(-1:0)", [2, "CAUSAL", {"type": "causal", "align": None}, '{"type": "causal"}', "b:-1,0,0"]),
        ("b(2:2)", ["xb:5", " b : +2 , 02 ", {"type": "window", "left": 2, "right": 2, "sink_tokens": None}]),
        ("b(3:-1:2)", ["b:3,-9,2", {"type": "window", "left": 3, "right": None, "sink_tokens": 2}]),
        ("g(-2:3)", ["G:-2,3", {"type": "generic", "y": -2, "x": 3}]),
        (f"t({10**30}:0)", [f"t:{10**30},0", "t:" + "0" * 9000 + f"{10**30},0"]),
        (f"b({10**100}:0)", ["b:" + "9" * 9000 + ",0", {"type": "window", "left": 10**9000, "right": 0}]),
        ('{"type":"prefix","length":[3],"align":"bottom_right"}', [{"type": "prefix", "length": [3]}]),
        (
            '{"type":"chunked","size":2,"align":"top_left"}',
            [{"type": "chunked", "size": 2, "align": "top_left"}],
        ),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_mask_spellings(canonical, spellings):
    for spelling in [canonical, *spellings]:
        explained = explain(spelling, None, 4, 4)
        assert explained.mask == canonical
        assert all(edge is None or abs(edge) <= 2**53 for edge in (explained.y, explained.x))


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        ("n", [None, 0, "NONE"]),
        ("e", [1, "Elementwise", "e:0", "e[0]", {"type": "elementwise"}]),
        ("e[1]", [" E : 1 ", "elementwise:1", "e[ 1 ]"]),
        ("alibi", [2, "a", "alibi:0", json.dumps({"type": "alibi"})]),
        ("alibi[1]", ["A:1"]),
        (
            '{"type":"relative","max_distance":128,"bidirectional":true}',
            [
                {"type": "relative"},
                {"type": "relative", "max_distance": np.int64(128), "bidirectional": None},
            ],
        ),
        (
            '{"type":"relative","max_distance":20,"bidirectional":false}',
            [{"bidirectional": np.False_, "max_distance": 20, "type": "relative"}],
        ),
    ],
)
def test_bias_spellings(canonical, spellings):
    assert {explain(None, spelling, 1, 1).bias for spelling in [canonical, *spellings]} == {canonical}


@pytest.mark.parametrize(
    "text",
    [
        *(
            "",
            "t:",
            "t:1,",
            "t:1,2,",
            "t:1,2,3,4",
            "t:1,2,-3",
            "t:1.5,0",
            "t:1_0,0",
            "t:1 2,0",
            "t(1,0)",
            "t(1:0",
        ),
        *(
            "t(1:0))",
            "g:1",
            "g:1,2,3",
            "g(1:2:3)",
            "xt:1,2",
            "xt(1:2)",
            "xg:1",
            "1:2,3",
            "causal:1",
            "{",
            "-1",
        ),
        "t:\N{ARABIC-INDIC DIGIT ONE},0",
    ],
)
def test_bad_mask_strings(text):
    with pytest.raises(InvalidRequest, match=re.escape(f"invalid mask value: {text}")):
        explain(text, None, 2, 2)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("e:-1", "rank"),
        ("alibi[2]", "rank"),
        *((text, "value") for text in ("", "3", "1:1", "e:", "e:1x", "n:0")),
    ],
)
def test_bad_bias_strings(text, fault):
    with pytest.raises(InvalidRequest, match=re.escape(f"invalid bias {fault}: {text}")):
        explain(None, text, 2, 2)


@pytest.mark.parametrize(("sq", "error"), [(-1, InvalidRequest), (1.5, InvalidRequest), (2**30, TooLarge)])
def test_explain_refuses_bad_lengths(sq, error):
    with pytest.raises(error, match="sq"):
        explain("t", None, sq, 1)


def test_masks_that_are_not_one_band_have_no_y_or_x():
    for mask in ("t:1,0,1", {"type": "prefix", "length": 2}, {"type": "chunked", "size": 2}):
        explained = explain(mask, None, 5, 5)
        assert (explained.y, explained.x) == (None, None)


@pytest.mark.parametrize(("sq", "sk"), [(0, 0), (3, 0), (6, 9), (900, 5000)])
def test_svg_draws_the_picture(sq, sk):
    explained = explain("b:2,0,1", None, sq, sk)
    runs = ElementTree.fromstring(svg(explained)).find("{*}path").get("d")
    visible = torch.zeros(min(sq, 64), min(sk, 64), dtype=torch.bool)
    for key, row, width in (map(int, run) for run in re.findall(r"M(\d+) (\d+)h(\d+)", runs)):
        visible[row, key : key + width] = True
    assert drawn(visible) == explained.picture


def test_default_slopes():
    assert default_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    for heads in range(1, 130):
        assert default_slopes(heads).tolist() == pytest.approx(reference.paper_slopes(heads), rel=1e-14)
