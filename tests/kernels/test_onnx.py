"""The ONNX rows of docs/porting.md, against ONNX's own reference implementation of `Attention`."""

import numpy as np
import pytest
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator

import attnd_kernels

INPUTS = "Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"
_rng = np.random.default_rng(0)
Q, K, V = (_rng.standard_normal((2, heads, n, 8), np.float32) for heads, n in ((4, 5), (2, 9), (2, 9)))
SCORES, LENGTHS = _rng.standard_normal((5, 9), np.float32), np.array([9, 3])


def past(count):
    parts = {"past_key": K[:, :, :count], "past_value": V[:, :, :count]}
    return parts | {"K": K[:, :, count:], "V": V[:, :, count:]}


def onnx_attention(**given):
    """Y, and the probabilities."""
    inputs = {name: given.pop(name) for name in INPUTS if name in given}
    names = [name if name in inputs else "" for name in INPUTS]
    outputs = ["Y", "present_key", "present_value", "probs"]
    node = helper.make_node("Attention", names, outputs, qk_matmul_output_mode=3, **given)
    described = ([helper.make_empty_tensor_value_info(name) for name in side] for side in (inputs, outputs))
    graph = helper.make_graph([node], "attention", *described)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 25)])
    return ReferenceEvaluator(model).run(["Y", "probs"], inputs)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"is_causal": 1}, {"mask": "t"}),
        ({"is_causal": 1, "nonpad_kv_seqlen": LENGTHS}, {"mask": "b", "kv_lens": [9, 3]}),
        ({"is_causal": 1, **past(4)}, {"mask": "b"}),
        ({"is_causal": 1, **past(2)}, {"mask": "t:-1,2"}),
        ({"left_window_size": 2, "right_window_size": 1}, {"mask": "t:2,1"}),
        ({"left_window_size": 2, "is_causal": 1, **past(4)}, {"mask": "b:2,0"}),
        ({"right_window_size": 1, "nonpad_kv_seqlen": LENGTHS}, {"mask": "b:-1,1", "kv_lens": [9, 3]}),
        ({"attn_mask": SCORES > 0}, {"mask_values": torch.tensor(SCORES > 0)}),
        ({"attn_mask": SCORES[:, :6] > 0}, {"mask_values": torch.tensor((SCORES > 0) & (np.arange(9) < 6))}),
        ({"attn_mask": SCORES, "softcap": 1.5}, {"bias_values": torch.tensor(SCORES), "softcap": 1.5}),
        ({"scale": 0.25}, {"scale": 0.25}),
    ],
)
def test_an_onnx_call_has_the_result_of_ours(theirs, ours):
    wanted = onnx_attention(**{"Q": Q, "K": K, "V": V} | theirs)
    came = attnd_kernels.attention(*map(torch.tensor, (Q, K, V)), **ours, return_probs=True)
    torch.testing.assert_close(list(came), list(map(torch.tensor, wanted)))


def test_three_axes_are_bshd():
    q, k, v = (torch.tensor(array).transpose(1, 2) for array in (Q, K, V))
    joined = {name: tensor.flatten(2).numpy() for name, tensor in zip("QKV", (q, k, v), strict=True)}
    wanted, _ = onnx_attention(**joined, q_num_heads=4, kv_num_heads=2)
    torch.testing.assert_close(
        attnd_kernels.attention(q, k, v, layout="bshd").flatten(2), torch.tensor(wanted)
    )
