"""The peers. Masks, block masks and dense biases are made before the timing.

A maker returns a call whose result has the axes of `q`, or None if the peer has no way to state the case.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch._inductor.lowering import make_pointwise, register_lowering
from torch._inductor.virtualized import ops
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.nn.functional import pad, scaled_dot_product_attention

from attnd_kernels import reference
from benchmarks.cases import Tensors

Call = Callable[[], Tensor]


def flash_attention_3() -> Any:
    """Its module, from the authors' build or from the forward-only wheel `fa3-fwd`."""
    names = "flash_attn_interface", "fa3_fwd_interface"
    return next((import_module(name) for name in names if find_spec(name)), None)


def has_flash_attention_4() -> bool:
    return bool(find_spec("flash_attn") and find_spec("flash_attn.cute"))


def fa4(t: Tensors) -> Call | None:
    case = t.case
    if not has_flash_attention_4() or case.dtype == torch.float32:
        return None
    from flash_attn import cute

    options: dict[str, Any] = {"causal": case.causal, "softcap": float(case.softcap)}
    options |= _fa4_bias(t) | _fa4_mask(t)
    if case.sink_logits:
        options["learnable_sink"] = t.options["sink_logits"].to(case.dtype)
    if not case.ragged:
        return lambda: cute.flash_attn_func(t.q, t.k, t.v, **options)[0]
    starts = torch.tensor(t.starts, dtype=torch.int32).cuda()
    for side in "qk":
        options |= {f"cu_seqlens_{side}": starts, f"max_seqlen_{side}": t.keys}
    return lambda: cute.flash_attn_varlen_func(t.q, t.k, t.v, **options)[0]


def _fa4_bias(t: Tensors) -> dict[str, Any]:
    from benchmarks import fa4_mods

    match t.case.bias:
        case None:
            return {}
        case "alibi":
            add, tensor = fa4_mods.add_alibi, t.options["alibi_slopes"].float()
        case "relative":
            add, tensor = fa4_mods.add_by_distance, _by_distance(t).float()
        case _:
            add, tensor = fa4_mods.add_dense, t.options["bias_values"].expand(t.batch, -1, -1, -1)
    return {"score_mod": add, "aux_tensors": [tensor]}


def _fa4_mask(t: Tensors) -> dict[str, Any]:
    """Any mask but a window is lists of partial and full blocks, so that hidden blocks are skipped."""
    from flash_attn.cute.block_sparsity import BlockSparseTensorsTorch

    from benchmarks import fa4_mods

    case = t.case
    if case.window:
        return {"window_size": (case.window - 1, 0)}
    if case.blocks:
        lists = _block_lists(torch.zeros_like(t.block_mask), t.block_mask)
        return {"block_sparse_tensors": BlockSparseTensorsTorch(*lists, block_size=(case.blocks[0],) * 2)}
    if not (case.prefix or case.chunk or case.documents):
        return {}
    visible, size = t.visible(t.keys), 128
    blocks = pad(visible, (0, -t.keys % size) * 2).unfold(0, size, size).unfold(1, size, size)[None, None]
    shown = blocks.sum((-2, -1))
    lists = _block_lists((shown > 0) & (shown < size**2), shown == size**2)
    starts = visible.byte().argmax(1)  # under these masks, each row sees one run of keys
    return {
        "causal": False,
        "mask_mod": fa4_mods.in_range,
        "aux_tensors": [starts.int(), (starts + visible.sum(1)).int()],
        "block_sparse_tensors": BlockSparseTensorsTorch(*lists, block_size=(size, size)),
    }


def _block_lists(partial_blocks: Tensor, full_blocks: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As FA4 and Flex take them: for each kind, each row's count, and its blocks in the order of the keys."""

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(3).int(), (~blocks).byte().argsort(dim=3, stable=True).int()

    return *listed(partial_blocks), *listed(full_blocks)


def fa3(t: Tensors) -> Call | None:
    case, module = t.case, flash_attention_3()
    if not module or case.bias or case.prefix or case.documents or case.blocks or case.dtype == torch.float32:
        return None
    options: dict[str, Any] = {
        "causal": case.causal,
        "softcap": float(case.softcap),
        "attention_chunk": case.chunk or 0,
    }
    if case.window:
        options["window_size"] = case.window - 1, 0
    if case.ragged:
        starts = torch.tensor(t.starts, dtype=torch.int32).cuda()
        return lambda: module.flash_attn_varlen_func(t.q, t.k, t.v, starts, starts, t.keys, t.keys, **options)
    if case.sink_logits:
        add_sinks: Any = torch.compile(_add_sinks, dynamic=False)
        sinks = t.options["sink_logits"]
        return lambda: add_sinks(
            *module.flash_attn_func(t.q, t.k, t.v, return_attn_probs=True, **options), sinks
        )
    if case.rows:  # this entry chooses its own splits
        return lambda: module.flash_attn_with_kvcache(t.q, t.k, t.v, **options)
    return lambda: module.flash_attn_func(t.q, t.k, t.v, **options)


def fa2(t: Tensors) -> Call | None:
    case = t.case
    if case.bias or case.prefix or case.chunk or case.documents or case.blocks or case.softcap:
        return None
    if case.dtype == torch.float32 or case.v_head_dim:
        return None
    starts = torch.tensor(t.starts, dtype=torch.int32).cuda() if case.ragged else None
    window = {"window_size_left": case.window - 1, "window_size_right": 0} if case.window else {}
    arguments = t.q, t.k, t.v, starts, starts, t.rows, t.keys, 0.0, case.causal, False
    forward = partial(torch.ops.aten._flash_attention_forward, *arguments, **window)
    if case.sink_logits:
        add_sinks: Any = torch.compile(_add_sinks, dynamic=False)
        sinks = t.options["sink_logits"]
        return lambda: add_sinks(*forward()[:2], sinks)
    return lambda: forward()[0]


def cudnn(t: Tensors) -> Call | None:
    return None if t.case.dtype == torch.float32 else _sdpa(t, SDPBackend.CUDNN_ATTENTION)


def efficient(t: Tensors) -> Call | None:
    """What SDPA itself picks for float32."""
    return _sdpa(t, SDPBackend.EFFICIENT_ATTENTION) if t.case.dtype == torch.float32 else None


def _sdpa(t: Tensors, backend: SDPBackend) -> Call | None:
    case = t.case
    if case.ragged or case.softcap or case.sink_logits or case.blocks:
        return None
    q, k, v = (x.transpose(1, 2) for x in (t.q, t.k, t.v))
    plain = not (case.bias or case.window or case.prefix or case.chunk or case.documents)
    options: dict[str, Any] = {"enable_gqa": case.heads != case.kv_heads}
    if plain and not case.rows:
        options["is_causal"] = case.causal
    elif not (plain and case.rows == 1):
        options["attn_mask"] = _dense_bias(t)

    def call() -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)

    return call


def _dense_bias(t: Tensors) -> Tensor:
    bias = torch.zeros((1, 1, t.rows, t.keys), device="cuda", dtype=t.case.dtype)
    distance = reference.structure(None, t.rows, t.keys, device="cuda")[1]
    if t.case.bias == "alibi":
        bias = (-t.options["alibi_slopes"][None, :, None, None] * distance.abs()).to(bias.dtype)
    elif t.case.bias == "relative":
        bias = _by_distance(t)[None, :, distance + t.keys]
    elif t.case.bias:
        bias = t.options["bias_values"]
    return bias.masked_fill(~t.visible(t.keys), -torch.inf)


def _by_distance(t: Tensors) -> Tensor:
    """T5's bias as `[heads, distance + keys]`."""
    spec, table = t.options["bias"], t.options["bias_values"]
    distance = torch.arange(-t.keys, t.keys, device="cuda")
    buckets = reference.t5_buckets(distance, len(table), spec["max_distance"], spec["bidirectional"])
    by_distance: Tensor = table[buckets].T.contiguous()
    return by_distance


def flex(t: Tensors) -> Call:
    case, shift = t.case, t.keys - t.rows
    q, k, v = ((x[None] if case.ragged else x).transpose(1, 2) for x in (t.q, t.k, t.v))
    document = t.document_of if case.ragged or case.documents else None
    # It reads a dense bias many times faster than it looks distances up in T5's table.
    values = _dense_bias(t) if case.bias == "relative" else t.options.get("bias_values")
    slopes, sinks = t.options.get("alibi_slopes"), t.options.get("sink_logits")

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        visible = j <= i + shift if case.causal else j >= 0
        if case.window:
            visible = visible & (i - j < case.window)
        if case.prefix:
            visible = visible | (j < case.prefix)
        if case.chunk:
            visible = visible & (i // case.chunk == j // case.chunk)
        return visible if document is None else visible & (document[i] == document[j])

    def change(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if case.softcap:
            score = case.softcap * _tanh(score / case.softcap)
        if slopes is not None:
            score = score + slopes[h] * (j - i)
        return score if values is None else score + values[b * (case.bias == "bh"), h, i, j]

    mask = None
    settings: dict[str, Any] = {"enable_gqa": True, "return_lse": sinks is not None}
    if case.blocks:
        lists = _block_lists(torch.zeros_like(t.block_mask), t.block_mask)
        mask = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=case.blocks[0])
        if case.blocks[0] < 128:  # its default tiles must divide the blocks
            settings["kernel_options"] = {"BLOCK_M": case.blocks[0], "BLOCK_N": case.blocks[0]}
    elif (case.causal or case.ragged) and case.rows != 1:
        mask = create_block_mask(sees, None, None, q.shape[2], k.shape[2])

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result = flex_attention(q, k, v, change, mask, **settings)
        out: Tensor = (
            result.transpose(1, 2)
            if sinks is None
            else _add_sinks(result[0].transpose(1, 2), result[1], sinks)
        )
        return out[0] if case.ragged else out

    torch._dynamo.config.recompile_limit = 256
    compiled = torch.compile(attend, dynamic=False)
    return lambda: compiled(q, k, v)


@torch.library.custom_op("benchmarks::tanh", mutates_args=())
def _tanh(x: Tensor) -> Tensor:
    """Compiles to the hardware's approximate tanh, which FA3 and our kernel use too."""
    return torch.tanh(x)


_tanh.register_fake(lambda x: torch.empty_like(x))
_tanh.register_vmap(lambda _, axes, x: (torch.tanh(x), axes[0]))


@register_lowering(torch.ops.benchmarks.tanh)
def _lower_tanh(x: Any) -> Any:
    return make_pointwise(partial(ops.inline_asm_elementwise, asm="tanh.approx.f32 $0, $1;"))(x)


def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """`out` is `bshd` and `lse` is `bhs`."""
    return (out * torch.sigmoid(lse.transpose(1, 2) - sinks)[..., None]).to(out.dtype)


PEERS: dict[str, Callable[[Tensors], Call | None]] = {
    "FA4": fa4,
    "FA3": fa3,
    "cuDNN": cudnn,
    "FA2": fa2,
    "Flex": flex,
    "SDPA": efficient,
}
