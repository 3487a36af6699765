"""What `check` makes of a request, and what it refuses."""

import math
import pickle
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

from attnd_kernels import InvalidRequest, TooLarge
from attnd_kernels.spec.check import TENSOR_NAMES, check
from attnd_kernels.spec.problem import TensorInfo


def info(*shape, dtype="float16"):
    return TensorInfo(shape, dtype)


def each(tensor):
    return dict.fromkeys("qkv", tensor)


PADDED = {"q": info(2, 4, 3, 8), "k": info(2, 2, 5, 8), "v": info(2, 2, 5, 6)}
PACKED = {"q": info(7, 4, 8), "k": info(9, 2, 8), "v": info(9, 2, 6)}
PACKED |= {"layout": "thd", "q_lens": [3, 0, 4], "kv_lens": [1, 2, 6]}
RELATIVE = {"type": "relative"}
WINDOW = {"type": "window", "left": 1, "right": 0, "align": "top_left"}


def checked(changes):
    request = PADDED | changes
    tensors = {name: x for name, x in request.items() if isinstance(x, TensorInfo)}
    options = {name: x for name, x in request.items() if name not in (*tensors, *TENSOR_NAMES)}
    return check(tensors, **options)


def test_a_padded_request():
    problem = checked({"mask": "b", "kv_lens": [5, 2], "return_lse": True, "return_probs": True})
    assert (problem.batch, problem.heads, problem.kv_heads, problem.rows, problem.keys) == (2, 4, 2, 3, 5)
    assert (problem.scale, problem.softcap, problem.bias) == (1 / math.sqrt(8), 0, "none")
    assert problem.outputs == {
        "out": info(2, 4, 3, 6),
        "lse": info(2, 4, 3, dtype="float32"),
        "probs": info(2, 4, 3, 5, dtype="float32"),
    }
    assert problem.area == (3 + 4 + 5) + (0 + 1 + 2)
    assert problem.flops == 2 * 15 * 4 * (8 + 6)
    assert problem.work == 4 * 15 * 4 * 64


def test_a_packed_request():
    problem = checked(
        PACKED | {"return_lse": True, "return_probs": True, "q_lens": np.array([3, 0, 4], np.uint8)}
    )
    assert [tensor.shape for tensor in problem.outputs.values()] == [(7, 4, 6), (7, 4), (3, 4, 4, 6)]
    assert problem.ranges.shift.tolist() == [-2, 2, 2]
    assert {field.dtype for field in problem.ranges} == {np.dtype(np.int64)}


def test_a_problem_pickles():
    problem = checked(PACKED | {"mask": "b:1,0,1", "bias": "alibi"})
    copy = pickle.loads(pickle.dumps(problem))
    assert np.array_equal(copy.ranges, problem.ranges)
    assert (copy.flops, copy.outputs, copy.bias) == (problem.flops, problem.outputs, "alibi")


def test_work_does_not_overflow():
    longest = 2**30 - 1
    assert checked(each(info(2**10, 2**12, longest, 512))).work == 4 * 2**22 * longest**2 * 512


@pytest.mark.parametrize(
    ("changes", "bias"),
    [
        ({"bias_values": info(5)}, "elementwise"),
        ({"bias": "e:0", "bias_values": info(3, 5)}, "elementwise"),
        (
            {**each(info(4, 3, 8)), "layout": "hsd", "bias": "e:1", "bias_values": info(4, 3, 3)},
            "elementwise",
        ),
        (
            {**each(info(4, 3, 8)), "layout": "bsd", "bias": "e:1", "bias_values": info(1, 3, 3)},
            "elementwise",
        ),
        ({"alibi_slopes": info(2, 4)}, "alibi"),
        ({"bias": "a:1"}, "alibi"),
        ({"mask": "causal", "q_lens": [3, 1], "kv_lens": (np.int32(3), 1)}, "none"),
        ({**each(info(3, 8, dtype="float64")), "scale": 1e300, "softcap": 1e-300}, "none"),
        ({"scale": 0, "softcap": 0, "return_lse": None}, "none"),
    ],
)
def test_accepted(changes, bias):
    assert checked(changes).bias == bias


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"v": None}, "v is missing"),
        ({"query": info(1)}, '"query" is not one of the tensors'),
        ({"k": info(2, 2, 5, 8, dtype="float32")}, "k is float32, but must have q's dtype, float16"),
        (each(info(3, 8, dtype="int64")), "q is int64"),
        ({"q": info(8)}, "q has 1 axes"),
        ({"k": info(5, 8)}, 'k has 2 axes, but layout "bhsd" needs 4'),
        ({"layout": "bhsx"}, 'layout is "bhsx"'),
        ({"layout": "htd"}, 'layout is "htd"'),
        ({"layout": ["b"]}, "layout is a list"),
        ({"v_layout": "hsd"}, 'v_layout is "hsd"'),
        ({"v_layout": "bbhsd"}, 'v_layout is "bbhsd"'),
        (each(info(3, 0)), "q has head size 0"),
        ({"v": info(2, 2, 5, 513)}, "v has head size 513"),
        ({"k": info(2, 0, 5, 8)}, "k has no heads"),
        ({"k": info(1, 2, 5, 8)}, "k has batch size 1"),
        ({"k": info(2, 2, 5, 7)}, "k has head size 7"),
        ({"q": info(2, 1, 3, 8)}, "q has 1 heads"),
        ({"v": info(2, 1, 5, 6)}, "v has head count 1"),
        ({"v": info(2, 2, 4, 6)}, "v has length 4"),
        ({"q_lens": 3}, "q_lens is 3"),
        ({"q_lens": "33"}, 'q_lens is "33"'),
        ({"q_lens": [3]}, "q_lens lists 1 lengths, but must list 2"),
        ({"q_lens": [3, -1]}, "q_lens holds -1"),
        ({"q_lens": [3, True]}, "q_lens[1] is true"),
        ({"q_lens": [2.0, 3]}, "q_lens[0] is 2.0"),
        ({"q_lens": [[3], [3]]}, "q_lens[0] is a list"),
        ({"kv_lens": [1, 10**9000]}, "kv_lens holds a huge integer"),
        ({"kv_lens": np.array([1, 2**64 - 1], np.uint64)}, f"kv_lens holds {2**64 - 1}"),
        ({"kv_lens": np.ones(2)}, "kv_lens is float64"),
        ({"kv_lens": np.ones((2, 1), np.int32)}, "with 2 axes"),
        (PACKED | {"q_lens": None}, "q_lens is missing"),
        (PACKED | {"kv_lens": None}, "kv_lens is missing"),
        (PACKED | {"q_lens": [3, 0, 3]}, "q_lens sums to 6, but must sum to 7"),
        (PACKED | {"kv_lens": [9]}, "kv_lens lists 1 lengths"),
        (PACKED | {"mask": "causal"}, "3 rows and 1 keys"),
        ({"mask": "causal", "kv_lens": [3, 2]}, "3 rows and 2 keys"),
        ({"mask": {"type": "chunked", "size": 2}}, "top_left"),
        ({"mask": True}, "invalid mask value: true"),
        ({"mask": 1.0}, "invalid mask value: 1.0"),
        ({"mask": 10**9000}, "invalid mask value: a huge integer"),
        ({"mask": [[1]]}, "invalid mask value: a list"),
        ({"mask": "x" * 10**6}, "invalid mask value: xxx"),
        ({"mask": "a\nb\ud800"}, r"invalid mask value: a\nb\ud800"),
        ({"mask": '{"type":' * 10**5}, "is not a JSON object"),
        ({"mask": {}}, "mask.type is missing"),
        ({"mask": {"type": ["causal"]}}, "mask.type is a list"),
        ({"mask": WINDOW | {"size": 1}}, 'mask has the field "size"'),
        ({"mask": WINDOW | {"align": "left"}}, 'mask.align is "left"'),
        ({"mask": WINDOW | {"left": True}}, "mask.left is true"),
        ({"mask": WINDOW | {"right": 1.0}}, "mask.right is 1.0"),
        ({"mask": WINDOW | {"right": "1"}}, 'mask.right is "1"'),
        ({"mask": WINDOW | {"sink_tokens": -1}}, "mask.sink_tokens is -1"),
        ({"mask": {"type": "window", "left": 1}}, "mask.right is missing"),
        ({"mask": {"type": "generic", "y": 1, "x": None}}, "mask.x is null"),
        ({"mask": {"type": "generic", "y": 1, "x": 1, "align": "top_left"}}, 'the field "align"'),
        ({"mask": {"type": "chunked", "size": 0}}, "mask.size is 0"),
        ({"mask": {"type": "prefix"}}, "mask.length is missing"),
        ({"mask": {"type": "prefix", "length": [1, -1]}}, "mask.length[1] is -1"),
        ({"mask": {"type": "prefix", "length": [1], "align": "top_left"}}, "mask.length lists 1 lengths"),
        ({"bias": False}, "invalid bias value: false"),
        ({"bias": {"type": "alibi", "slopes": [1]}}, 'bias has the field "slopes"'),
        ({"bias": RELATIVE}, "bias_values is missing, but a relative bias"),
        ({"bias": RELATIVE, "alibi_slopes": info(4)}, "alibi_slopes came, but bias relative"),
        ({"bias": RELATIVE, "bias_values": info(4, 32)}, "[4, 32], but a relative bias needs [buckets, 4]"),
        ({"bias": RELATIVE, "bias_values": info(32, 1)}, "needs [buckets, 4]"),
        ({"bias": RELATIVE, "bias_values": info(1, 32, 4)}, "needs [buckets, 4]"),
        ({"bias": RELATIVE, "bias_values": info(32, 4, dtype="int64")}, "bias_values is int64"),
        ({"bias": RELATIVE, "bias_values": info(3, 4)}, "a bidirectional relative bias needs at least 4"),
        ({"bias": RELATIVE | {"bidirectional": False}, "bias_values": info(1, 4)}, "needs at least 2"),
        ({"bias": RELATIVE | {"max_distance": 8}, "bias_values": info(32, 4)}, "must be above 8"),
        ({"bias": RELATIVE | {"max_distance": -128}}, "bias.max_distance is -128"),
        ({"bias": RELATIVE | {"max_distance": 128.0}}, "bias.max_distance is 128.0"),
        ({"bias": RELATIVE | {"max_distance": 10**400}}, "must be below 2^63"),
        ({"bias": RELATIVE | {"bidirectional": "false"}}, 'bias.bidirectional is "false"'),
        ({"bias": RELATIVE | {"num_buckets": 32}}, 'bias has the field "num_buckets"'),
        ({"bias": "n", "alibi_slopes": info(4)}, "alibi_slopes came, but bias none"),
        ({"bias_values": info(5), "alibi_slopes": info(4)}, "one bias"),
        ({"bias_values": info(5, dtype="bool")}, "bias_values is bool"),
        ({"bias_values": info(2, 3, 5)}, "must broadcast to the scores' [2, 4, 3, 5]"),
        ({"bias_values": info(*[1] * 999)}, "must broadcast"),
        ({"bias": "e:0", "bias_values": info(1, 4, 3, 5)}, "bias rank 0 needs [1, 1, 3, 5]"),
        ({"bias": "e:2", "bias_values": info(1, 4, 3, 5)}, "bias rank 2 needs [2, 4, 3, 5]"),
        ({"alibi_slopes": info(2)}, "alibi_slopes has shape [2]"),
        ({"bias": "a:0", "alibi_slopes": info(2, 4)}, "bias rank 0 needs [1, 4]"),
        ({"bias": "a:1", "alibi_slopes": info(4)}, "bias rank 1 needs [2, 4]"),
        ({"mask_values": info(3, 4, dtype="bool")}, "mask_values has shape [3, 4]"),
        ({"sink_logits": info(1, 4)}, "sink_logits has shape [1, 4]"),
        ({"sink_logits": info(4, dtype="int64")}, "sink_logits is int64"),
        ({"scale": math.nan}, "scale is nan"),
        ({"scale": "1"}, 'scale is "1"'),
        ({"scale": True}, "scale is true"),
        ({"scale": 10**400}, "scale is a huge integer"),
        ({"scale": -1e39}, "must fit float32"),
        ({"softcap": 1e-46}, "must fit float32"),
        ({"softcap": math.inf}, "softcap is inf"),
        ({"softcap": -1}, "must not be negative"),
        ({"return_probs": "false"}, 'return_probs is "false"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(changes, words):
    with pytest.raises(InvalidRequest) as refusal:
        checked(changes)
    message = str(refusal.value)
    assert refusal.type is InvalidRequest
    assert words in message
    assert len(message) < 250
    assert message.isprintable()


@pytest.mark.parametrize(
    "changes",
    [
        each(info(2**21 + 1, 2, 0, 8)),
        each(info(2**60, 1, 0, 8)),
        each(info(0, 2**40, 0, 8)),
        each(info(0, 1, 2**30, 8)),
        {**each(info(0, 4, 8)), "layout": "thd", "q_lens": np.broadcast_to(np.int8(0), 2**20 + 1)},
        {**each(info(2**30, 1, 8)), "layout": "thd", "q_lens": [2**30]},
    ],
)
def test_too_large_is_found_before_allocating(changes):
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            checked(changes)
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


def test_specs_import_neither_torch_nor_pydantic():
    code = "import sys, attnd_kernels.spec.check, attnd_kernels.spec.explain; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "numpy" in modules
    assert not {"torch", "pydantic"} & set(modules)
