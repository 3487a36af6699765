"""`attnd check` passes right kernels, and places and names the faults of wrong ones."""

import json
import math
import os
import random
import subprocess
import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from attnd.cli.commands.checking import blocks
from attnd_kernels import reference
from tests.kernels.draws import MIXES, Draw
from tests.kernels.targets import CPU, named
from tests.service.commands import assert_refused, attnd, write
from tests.service.harness import environment

DRAW = Draw(0)
QKV = DRAW.qkv(torch.float32, batch=2, heads=4, kv_heads=2, sq=40, sk=72, dim=24)
TALL = DRAW.qkv(torch.float32, sq=30, sk=20)  # under "b", its first ten rows see no key
VISIBLE, SINKS = DRAW.normal(40, 72) > 0, DRAW.normal(4)


@pytest.fixture
def check(tmp_path):
    def checked(request, *flags):
        outcome = attnd("check", write(tmp_path / "file", request), "--format", "json", *flags)
        found = json.loads(outcome.out, parse_constant=pytest.fail)
        assert outcome.status == (0 if found["ok"] else 1)
        return found

    return checked


def computed(request, **bug):
    """The request, with the results of a kernel that took it for another."""
    out, lse = reference.attention(**request | bug, return_lse=True)
    return request | {"out": out.to(request["q"].dtype), "lse": lse.float()}


def causes(found):
    return "; ".join(f"{cause['kind']}: {cause['text']}" for cause in found["explanation"])


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)])
def test_its_blocks_give_the_whole_references_figures(check, monkeypatch, seeds):
    monkeypatch.setattr(blocks, "BLOCK_NUMBERS", dict.fromkeys(("cpu", "cuda"), 3000))
    monkeypatch.setattr(blocks, "MOST_ROWS", 16)
    for seed in seeds:
        request = Draw(seed).request(CPU, dims=(8, 5), longest=40)
        exact, plain = (
            named(reference.attention(**request, plain=plain), request) for plain in (False, True)
        )
        found = check(request | exact, "--device", "cpu")
        assert found["ok"] and not found["not_compared"] and found["results"].keys() == exact.keys(), seed
        assert all(result["error"] < 1e-12 for result in found["results"].values()), seed
        bound = reference.error_bound(exact["out"], plain["out"], request["q"].dtype)
        if request["q"].dtype != torch.float64:  # plain PyTorch rounds a little otherwise in blocks
            assert found["results"]["out"]["allowed"] == pytest.approx(bound, rel=0.7), seed


@pytest.mark.parametrize("names", MIXES, ids="+".join)
def test_its_blocks_apply_sparse_masks_as_the_whole_reference_does(check, monkeypatch, names):
    monkeypatch.setattr(blocks, "BLOCK_NUMBERS", dict.fromkeys(("cpu", "cuda"), 3000))
    monkeypatch.setattr(blocks, "MOST_ROWS", 16)
    for seed in range(4):
        request = Draw(seed).sparse_request(CPU, names, dims=(8, 5), longest=40)
        found = check(request | named(reference.attention(**request), request), "--device", "cpu")
        assert found["ok"] and all(result["error"] < 1e-12 for result in found["results"].values()), seed


RANGES, BLOCKS = torch.tensor([[[3, 20], [40, 60]]]), torch.eye(5, 3, dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "bug", "text"),
    [
        ({"key_ranges": RANGES}, {"key_ranges": RANGES + torch.tensor([0, 1])}, "the key at its stop"),
        ({"block_mask": BLOCKS, "block_size": [8, 24]}, {"block_mask": None}, "block_mask is left out"),
        (
            {"mask": "b:5,0", "token_positions": 32 + torch.arange(40) // 3},
            {"token_positions": None},
            "each token stands at its index",
        ),
    ],
)
def test_it_names_a_fault_with_a_sparse_mask(check, options, bug, text):
    assert text in causes(check(computed(QKV | options, **bug)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_verdict_turns_at_the_promised_bound(check, dtype):
    request = Draw(1).qkv(dtype)
    exact = reference.attention(**request)
    bound = reference.error_bound(exact, reference.attention(**request, plain=True), dtype)
    assert check(request | {"out": scaled_dot_product_attention(*request.values())})["ok"]
    assert check(request | {"out": exact + 0.99 * bound}, "--device", "cpu")["ok"]
    found = check(request | {"out": exact + 1.01 * bound}, "--device", "cpu")
    assert not found["ok"] and not found["explanation"] and "rounding" in found["hints"][0]


PREFIX = {"type": "prefix", "length": 50, "align": "bottom_right"}
CHUNKED = {"type": "chunked", "size": 16, "align": "top_left"}
BUGS = [
    (
        {"mask": "b"},
        {"mask": "t"},
        "alignment: the alignment is top-left, not bottom-right, as with --mask t",
    ),
    ({"mask": "t:9,2"}, {"mask": "b:9,2"}, "alignment: the alignment is bottom-right"),
    ({"bias": "alibi"}, {"mask": "t:-1,-1"}, "alignment: the alignment is top-left"),
    ({"mask": "b:9,0"}, {"mask": "b:8,0"}, "one key too few on the left, as with --mask b:8,0"),
    ({"mask": "b:9,0"}, {"mask": "b:10,0"}, "one key too many on the left"),
    ({"mask": "b:9,3"}, {"mask": "b:9,2"}, "one key too few on the right"),
    ({"mask": "b"}, {"mask": "b:-1,1"}, "one key too many on the right"),
    ({"mask": "b:9,3"}, {"mask": "b:8,2"}, "one key too few on each side"),
    ({"mask": "t"}, {"mask": "g:40,0"}, "a row does not see its own position"),
    ({"mask": "b:9,0"}, {"mask": "t:8,0"}, "top-left, not bottom-right, and the window is off by one"),
    ({"mask": "b:9,0,2"}, {"mask": "b:9,0"}, "the sink tokens are left out"),
    ({"mask": "b:9,3"}, {"mask": "b:3,9"}, "sides are swapped"),
    ({"mask": "g:5,9"}, {"mask": "g:5,10"}, "--mask g:5,10"),
    ({"mask": PREFIX}, {"mask": PREFIX | {"length": 51}}, "the prefix is off by one"),
    ({"mask": CHUNKED}, {"mask": CHUNKED | {"align": "bottom_right"}, "scale": 9}, None),
    ({}, {"mask": "t"}, "mask: the mask is plain causal, as with --mask t"),
    ({"kv_lens": [72, 60]}, {"kv_lens": None}, "kv_lens is ignored"),
    ({}, {"kv_lens": [64, 64]}, "after the last whole tile of 64"),
    ({}, {"scale": 1}, "scale: the scores are not scaled, as with --scale 1"),
    ({}, {"scale": math.log(2) / 24**0.5}, "exp2"),
    ({}, {"scale": 32**-0.5}, "padded to a power of two"),
    ({}, {name: QKV[name].repeat(1, 2, 1, 1) for name in "kv"}, "key head h % 2, not h // 2"),
    ({"softcap": 3}, {"softcap": 0}, "the softcap is left out"),
    ({"alibi_slopes": SINKS / 9}, {"alibi_slopes": SINKS / -9}, "the bias has the wrong sign"),
    ({"mask_values": VISIBLE}, {"mask_values": ~VISIBLE}, "true in mask_values hides"),
    ({"sink_logits": SINKS}, {"sink_logits": None}, "sink_logits is left out"),
    ({"mask": "b:9,0"}, {"mask": "b:7,0"}, None),
    ({}, {"scale": 0.3}, None),
]


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("asked", "bug", "cause"), BUGS, ids=[str(bug[2])[:30] for bug in BUGS])
def test_a_bug_is_named_only_if_it_explains_everything(check, asked, bug, cause, dtype):
    request = {name: tensor.to(dtype) for name, tensor in QKV.items()} | asked
    found = check(computed(request, **bug))
    assert not found["ok"] and len(found["explanation"]) == bool(cause)
    assert (cause or "") in causes(found)


def test_pytorchs_is_causal_is_found_to_be_top_left(tmp_path):
    request = Draw(2).qkv(torch.bfloat16, sq=96, sk=160, dim=64)
    file = write(
        tmp_path / "file", request | {"out": scaled_dot_product_attention(*request.values(), is_causal=True)}
    )
    status, text, _ = attnd("check", file, "--mask", "b", "--tile", 32)
    assert status == 1 and "as with --mask t\n" in text and "tiles      0-2 (of 32 rows each)" in text
    assert attnd("check", file, "--mask", "t").out.endswith("Within the promised accuracy.\n")


def test_other_conventions_are_named_alone_and_beside_a_bug(check):
    right = computed(TALL | {"mask": "b"})
    found = check(right | {"lse": right["lse"] / math.log(2)})
    assert found["results"]["out"]["ok"] and causes(found) == "lse_form: lse is in base 2, not e"
    found = check(right | {"lse": right["lse"].nan_to_num(neginf=math.inf)})
    assert causes(found) == "empty_rows: lse is inf on rows that see no key, not -inf"
    spoiled = right | {"out": right["out"].masked_fill(right["lse"].isinf()[..., None], math.nan)}
    found = check(spoiled)
    assert causes(found) == "empty_rows: out is NaN on rows that see no key, not 0"
    assert found["results"]["out"]["rows"] == [[0, 9]] and found["results"]["out"]["worst"]["came"] == "NaN"
    found = check(spoiled | {"mask": "t", "lse": right["lse"] / math.log(2)})
    assert [cause["kind"] for cause in found["explanation"]] == ["alignment", "lse_form", "empty_rows"]
    assert "out is not 0 on padding rows past q_lens" in causes(check(computed(TALL) | {"q_lens": [25]}))


@pytest.mark.parametrize("layout", ["bhsd", "sbhd", "thd"])
def test_it_says_where(check, layout):
    out = reference.attention(**QKV).float()
    out[1, 2, 16:36, 8:12] += 0.5
    out[1, 2, 20, 9] = 7
    tensors = QKV | {"out": out}
    if layout == "thd":
        request = {name: tensor.transpose(1, 2).flatten(0, 1) for name, tensor in tensors.items()}
        request |= {"q_lens": [40, 40], "kv_lens": [72, 72]}
    else:
        request = {name: torch.einsum(f"bhsd->{layout}", tensor) for name, tensor in tensors.items()}
    found = check(request | {"layout": layout}, "--tile", 16)
    where = {
        "sequences": [[1, 1]],
        "heads": [[2, 2]],
        "rows": [[16, 35]],
        "tiles": [[1, 2]],
        "wrong_rows": 20,
    }
    assert (where | {"picture": ["...", "...", ".Xx", "..."]}).items() <= found["results"]["out"].items()
    worst = {"sequence": 1, "head": 2, "row": 20, "column": 9, "came": 7}
    assert worst.items() <= found["results"]["out"]["worst"].items()
    assert found["hints"] == ["In the worst row, only columns 8 to 11 of 24 are wrong."]


def test_hints(check):
    def hint(out, **options):
        (text,) = check(QKV | {"out": out} | options, "--tile", "8x16")["hints"]
        return text

    tile, right = torch.arange(72) // 16, reference.attention(**QKV)
    assert "keys 32 to 47: that tile is left out" in hint(reference.attention(**QKV, mask_values=tile != 2))
    twice = reference.attention(**QKV, bias_values=(tile == 4) * math.log(2))
    assert "keys 64 to 71: that tile is counted twice" in hint(twice)
    for mask in "b:9,0,2", CHUNKED:
        leaky = reference.attention(**QKV, mask_values=reference.structure(mask, 40, 72)[0] | (tile == 1))
        assert "keys 16 to 31: that tile is not masked" in hint(leaky, mask=mask)
    assert "in head 3, holds what is right for head 1" in hint(right[:, [0, 1, 2, 1]])
    assert "has NaN or infinity" in hint(right.index_fill(2, torch.tensor(5), math.nan))
    assert "never written" in hint(QKV["q"] * 0)
    assert "TF32" in hint(reference.attention(**{name: tensor.half() for name, tensor in QKV.items()}))
    assert "narrower" in hint(reference.attention(**QKV).bfloat16())


def test_probs_are_checked_where_the_mask_hides_them_too(check):
    out, probs = reference.attention(**QKV, mask="b:3,0", return_probs=True)
    probs[1, 3, 5, 0] = 0.1
    results = check(QKV | {"mask": "b:3,0", "out": out, "probs": probs})["results"]
    worst = {"sequence": 1, "head": 3, "row": 5, "column": 0, "came": 0.1, "wanted": 0}
    assert results["out"]["ok"] and results["probs"]["worst"] == worst


def test_a_nan_among_the_inputs_excuses_only_its_heads(check, tmp_path):
    request = computed(QKV | {"mask": "t"})
    request["v"] = QKV["v"].clone()
    request["v"][1, 0, 70] = request["out"][1, :2] = math.nan
    found = check(request)
    assert found["ok"] and found["not_compared"] == [{"sequence": 1, "head": 0}, {"sequence": 1, "head": 1}]
    assert "Not compared" in attnd("check", tmp_path / "file").out
    request["out"][1, 2, 0, 0] = math.nan
    assert check(request)["results"]["out"]["heads"] == [[2, 2]]


def test_an_overflow_in_plain_pytorch_excuses_nothing(check):
    request = {name: (300 * tensor).half() for name, tensor in TALL.items()}
    assert check(computed(request))["ok"]
    assert not check(request | {"out": request["q"]})["ok"]


def test_heads_and_rows_taken_for_each_other(check, tmp_path):
    square = computed(Draw(5).qkv(torch.bfloat16, heads=4, kv_heads=4, sq=24, sk=24) | {"mask": "causal"})
    flash = square | {name: square[name].transpose(1, 2) for name in ("q", "k", "v", "out", "lse")}
    assert causes(check(flash)) == "layout: heads and rows are the other way round, as with --layout bshd"
    assert "--layout bhsd" in causes(check(square | {"layout": "bshd"}))
    assert not causes(check(flash | {"out": flash["out"] + 0.2}))
    for request, other in (square, flash), (flash | {"layout": "bshd"}, square):
        reshaped = other["out"].reshape(request["out"].shape)
        assert causes(check(request | {"out": reshaped})).startswith("out_order: ")
    grouped = {name: tensor.transpose(1, 2) for name, tensor in QKV.items()}
    assert_refused(attnd("check", write(tmp_path / "file", grouped)), "give --layout bshd")
    assert "--layout" not in attnd("check", write(tmp_path / "file", QKV | {"mask": "causal"})).err


def test_lse_in_flash_attentions_order(check, tmp_path):
    request = computed({name: tensor.transpose(1, 2) for name, tensor in QKV.items()} | {"layout": "bshd"})
    assert check(request | {"lse": request["lse"].transpose(1, 2)}, "--lse-layout", "bhs")["ok"]
    assert_refused(attnd("check", tmp_path / "file"), "[2, 4, 40]", '[2, 40, 4], as "bsh"', "--lse-layout")
    assert_refused(attnd("check", tmp_path / "file", "--lse-layout", "hs"), 'letters "bsh"')


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({"out": None}, "out is missing"),
        ({"out": QKV["k"]}, "must have [2, 4, 40, 24]"),
        ({"out": QKV["q"].int()}, "out is int32"),
        ({"return_lse": True}, "lse is missing"),
        ({"mask": "b:x"}, "invalid mask value"),
        ({"q": QKV["q"] * math.nan}, "nothing can be checked"),
    ],
)
def test_bad_input(tmp_path, changes, fragment):
    assert_refused(attnd("check", write(tmp_path / "file", QKV | {"out": QKV["q"]} | changes)), fragment)


def test_a_crash_is_no_verdict(tmp_path, monkeypatch):
    monkeypatch.setattr(reference, "attention", None)
    outcome = attnd("check", write(tmp_path / "file", QKV | {"out": QKV["q"]}))
    assert_refused(outcome, "a fault in attnd")
    assert "TypeError" in outcome.err


@pytest.mark.parametrize("count", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_damaged_file_gets_a_verdict_or_a_refusal(tmp_path, count):
    request = computed(Draw(3).qkv(torch.float16, sq=3, sk=4, dim=2) | {"mask": "b:1,0", "bias": "alibi"})
    whole, draw, statuses = write(tmp_path / "file", request).read_bytes(), random.Random(0), set()
    for _ in range(count):
        content = bytearray(whole)
        content[draw.randrange(len(whole))] = draw.choice(b"0123456789\xff\x7c\0")
        (tmp_path / "file").write_bytes(content)
        outcome = attnd("check", tmp_path / "file")
        assert "Traceback" not in outcome.err, outcome.err
        statuses.add(outcome.status)
    assert statuses == {0, 1, 2}


@pytest.mark.gpu
def test_a_gpu_runs_a_file_and_names_its_bug(check, tmp_path):
    request = Draw(6).qkv(torch.bfloat16, heads=4, kv_heads=2, sq=300, sk=500, dim=64) | {"bias": "alibi"}
    file, flags = write(tmp_path / "in", request), ["--mask", "b:99,0", "--device", "cuda"]
    assert "computed on cuda" in attnd("run", file, "-o", file, "--return-lse", *flags).err
    assert attnd("check", file, *flags).status == 0
    assert "as with --mask b:99,0" in attnd("check", file, "--mask", "t:99,0", "--device", "cuda").out
    out = reference.attention(**QKV, mask_values=torch.arange(72) // 16 != 2)
    assert "keys 32 to 47" in check(QKV | {"out": out}, "--tile", 16, "--device", "cuda")["hints"][0]


@pytest.mark.slow
def test_memory_is_far_below_one_heads_scores(tmp_path):
    """The reference alone would hold several tensors of 4.6 GB."""
    request = Draw(4).qkv(torch.float32, heads=1, sq=24_000, sk=24_000)
    write(
        tmp_path / "file", request | {"out": scaled_dot_product_attention(*request.values(), is_causal=True)}
    )
    command = [sys.executable, "-m", "attnd", "check", tmp_path / "file", "--mask", "t", "--device", "cpu"]
    with subprocess.Popen(command, env=environment()) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and usage.ru_maxrss < 1.5 * 2**20  # KiB


def test_it_says_when_plain_pytorch_is_no_yardstick(check, tmp_path):
    request = {name: tensor.bfloat16() for name, tensor in QKV.items()}
    assert check(computed(request))["loose"] is None
    request["bias_values"] = torch.zeros(40, 72).index_fill(0, torch.tensor(3), -1e9)
    found = check(computed(request))
    assert found["ok"] and found["loose"]["row"] == 3
    assert "row 3, and that loosens" in attnd("check", tmp_path / "file").out
