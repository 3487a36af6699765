"""The definition of attention, in float64: slow, and written to be read.

It shares no code with `spec` or the back ends, so that agreeing with it means something. It takes
valid requests only, on any device, and holds all of a sequence's scores at once.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Spec = str | int | Mapping[str, Any]
Lengths = Sequence[int] | Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    mask: Spec | None = None,
    bias: Spec | None = None,
    bias_values: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask_values: Tensor | None = None,
    sink_logits: Tensor | None = None,
    key_ranges: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int | Sequence[int] | None = None,
    key_indices: Tensor | None = None,
    token_positions: Tensor | None = None,
    v_from_k: int | None = None,
    layout: str | None = None,
    v_layout: str | None = None,
    q_lens: Lengths | None = None,
    kv_lens: Lengths | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    return_probs: bool = False,
    plain: bool = False,
) -> Any:
    """As `attnd_kernels.attention`, with float64 results.

    With `plain`, the matrix products, their results and the probabilities have q's dtype, as in the usual
    three lines of PyTorch. That is the yardstick of `error_bound`.
    """
    layout = layout or {2: "sd", 4: "bhsd"}[q.dim()]
    packed, dtype = layout == "thd", q.dtype if plain else torch.float64
    q, k = _to(q, layout, "bhsd"), _to(k, layout, "bhsd")
    v = k[..., :v_from_k] if v is None else _to(v, v_layout or layout, "bhsd")
    heads = q.shape[1]
    scale = q.shape[3] ** -0.5 if scale is None else scale

    sqs = [q.shape[2]] * len(q) if q_lens is None else [int(n) for n in q_lens]
    sks = (sqs if packed else [k.shape[2]] * len(k)) if kv_lens is None else [int(n) for n in kv_lens]
    longest = (max(sqs, default=0), max(sks, default=0)) if packed else (q.shape[2], k.shape[2])
    scores_shape = (len(sqs), heads, *longest)
    score_axes = "bhqk" if packed else "".join(axis for axis in "bh" if axis in layout) + "qk"

    def of_sequence(tensor: Tensor, n: int) -> Tensor:
        full = _to(tensor, score_axes[len(score_axes) - tensor.dim() :], "bhqk").expand(scores_shape)
        return full[n, :, : sqs[n], : sks[n]]

    def for_each_head(tensor: Tensor, n: int, own: str) -> Tensor:
        """A sparse mask's entries for one sequence. `own` names the axes after its leading ones."""
        full = _to(tensor, (score_axes[:-2] + own)[-tensor.dim() :], "bh" + own)
        return _signed(full[n if len(full) > 1 else 0]).repeat_interleave(heads // full.shape[1], dim=0)

    bias = _bias_object(bias)
    if alibi_slopes is None and bias["type"] == "alibi":
        alibi_slopes = torch.tensor(paper_slopes(heads), dtype=torch.float64, device=q.device)

    out = q.new_zeros((*q.shape[:3], v.shape[3]), dtype=torch.float64)
    lse = out.new_full(q.shape[:3], -math.inf)
    probs = out.new_zeros(scores_shape if return_probs else 0)
    q_end = k_end = 0
    for n, (sq, sk) in enumerate(zip(sqs, sks, strict=True)):
        q_end, k_end = (q_end + sq, k_end + sk) if packed else (sq, sk)
        rows = (0 if packed else n, slice(None), slice(q_end - sq, q_end))
        keys = (0 if packed else n, slice(None), slice(k_end - sk, k_end))
        its_k, its_v = (t[keys].to(dtype).repeat_interleave(heads // t.shape[1], dim=0) for t in (k, v))

        s = (q[rows].to(dtype) @ its_k.mT) * scale
        if softcap:
            s = softcap * torch.tanh(s / softcap)
        s = s.to(torch.promote_types(dtype, torch.float32))  # a bias is not narrowed to q's dtype
        positions = None
        if token_positions is not None:
            entries = _signed(token_positions).expand(len(sqs), -1)[n]
            positions = entries[: len(entries) - (longest[0] - sq)]
        visible, distance = structure(mask, sq, sk, n, q.device, positions)
        if bias_values is not None and bias["type"] == "relative":
            settings = bias.get("max_distance", 128), bias.get("bidirectional", True)
            buckets = t5_buckets(distance, len(bias_values), *settings)
            s = s + _finite_as(bias_values, s.dtype).T[:, buckets]
        elif bias_values is not None:
            s = s + _finite_as(of_sequence(bias_values, n), s.dtype)
        if alibi_slopes is not None:
            s = s - alibi_slopes.to(s.dtype).expand(len(sqs), heads)[n, :, None, None] * distance.abs()
        if mask_values is not None:
            visible = visible & of_sequence(mask_values, n).bool()
        if key_ranges is not None:
            visible = visible & in_ranges(for_each_head(key_ranges, n, "qne")[:, :sq], sk)
        if block_mask is not None and block_size is not None:
            visible = visible & in_blocks(for_each_head(block_mask, n, "qk"), block_size, sq, sk)
        if key_indices is not None:
            times = times_listed(for_each_head(key_indices, n, "qn")[:, :sq], sk)
            visible, s = visible & (times > 0), s + times.clamp(min=1).to(s.dtype).log()
        s = s.masked_fill(~visible, -math.inf)

        sink = s.new_full((heads,), -math.inf) if sink_logits is None else _finite_as(sink_logits, s.dtype)
        s = torch.cat([s, sink[:, None, None].expand(heads, sq, 1)], dim=2)
        p = s.softmax(2).masked_fill((s == -math.inf).all(2, keepdim=True), 0)[:, :, :sk].to(dtype)
        out[rows], lse[rows] = p @ its_v, s.logsumexp(2)
        if return_probs:
            probs[n, :, :sq, :sk] = p

    results = [_to(out, "bhsd", layout)]
    results += [_to(lse, "bhs", layout.replace("d", ""))] if return_lse else []
    results += [_to(probs, "bhqk", score_axes)] if return_probs else []
    return tuple(results) if len(results) > 1 else results[0]


def error_bound(exact: Tensor, plain: Tensor, dtype: torch.dtype, largest: float | None = None) -> float:
    """The promised accuracy: twice plain PyTorch's error, plus epsilon times the largest value.

    That value is the largest in `exact`, unless given.
    """
    if exact.numel() == 0:
        return 0.0
    largest = float(exact.abs().max()) if largest is None else largest
    return 2 * float((plain - exact).abs().max()) + torch.finfo(dtype).eps * largest


def structure(
    mask: Spec | None,
    sq: int,
    sk: int,
    sequence: int = 0,
    device: torch.device | str = "cpu",
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Whether each row sees each key, and how far the key lies to the right of the row: both `[sq, sk]`.

    `positions` are those of the last keys, of which the last `sq` are the rows' own tokens.
    """
    spec = _as_object(mask)
    i, j = torch.arange(sq, device=device)[:, None], torch.arange(sk, device=device)
    p = i + (0 if spec.get("align") == "top_left" else sk - sq)
    if positions is not None:
        j = torch.cat([j[: sk - len(positions)], positions])
        p = j[sk - sq :, None]

    def small(number: int) -> int:
        return max(-(2**40), min(number, 2**40))

    def side(name: str) -> int:
        return 2**40 if spec[name] is None or spec[name] < 0 else small(spec[name])

    match spec["type"]:
        case "causal":
            visible = j <= p
        case "window":
            sinks = small(spec.get("sink_tokens") or 0)
            visible = ((p - side("left") <= j) | (j < sinks)) & (j <= p + side("right"))
        case "generic":
            visible = (i - small(spec["y"]) + 1 <= j) & (j < i + small(spec["x"]))
        case "prefix":
            length = spec["length"]
            visible = (j <= p) | (j < small(length if isinstance(length, int) else length[sequence]))
        case "chunked":
            visible = (j <= p) & (j // small(spec["size"]) == p // small(spec["size"]))
        case other:
            raise ValueError(f"unknown mask type {other!r}")
    return visible, j - p


def in_ranges(key_ranges: Tensor, sk: int) -> Tensor:
    """`[..., ranges, 2]` as whether each key lies in any of the ranges: `[..., sk]`."""
    j = torch.arange(sk, device=key_ranges.device)
    return ((key_ranges[..., :1] <= j) & (j < key_ranges[..., 1:])).any(-2)


def in_blocks(block_mask: Tensor, block_size: int | Sequence[int], sq: int, sk: int) -> Tensor:
    """A block mask with an entry for each pair: `[..., sq, sk]`."""
    rows, keys = block_size if isinstance(block_size, Sequence) else (block_size, block_size)
    i, j = (torch.arange(length, device=block_mask.device) for length in (sq, sk))
    return block_mask[..., i[:, None] // min(rows, 2**40), j // min(keys, 2**40)].bool()


def times_listed(key_indices: Tensor, sk: int) -> Tensor:
    """`[..., n]` as how often each key is listed: `[..., sk]`."""
    places = key_indices.masked_fill((key_indices < 0) | (key_indices >= sk), sk)
    times = places.new_zeros((*places.shape[:-1], sk + 1))
    return times.scatter_add(-1, places, torch.ones_like(places))[..., :sk]


def paper_slopes(heads: int) -> list[float]:
    """ALiBi's slopes, by the paper's recipe for any number of heads."""
    whole = 2 ** math.floor(math.log2(heads))
    slopes = [2 ** (-8 * (h + 1) / whole) for h in range(whole)]
    return slopes if whole == heads else slopes + paper_slopes(2 * whole)[::2][: heads - whole]


def t5_buckets(distance: Tensor, buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    """The row of a relative bias's table for each distance `j - p`.

    Its float32 arithmetic is a part of the definition, and is done on the CPU: a GPU rounds otherwise.
    """
    distinct, place = distance.unique(return_inverse=True)
    d = distinct.long().cpu()
    side = buckets // 2 if bidirectional else buckets
    exact = side // 2
    size = d.abs() if bidirectional else (-d).clamp(min=0)
    share = torch.log(size.clamp(min=exact).float() / exact) / math.log(max_distance / exact)
    bucket = torch.where(size < exact, size, exact + (share * (side - exact)).long()).clamp(max=side - 1)
    if bidirectional:
        bucket += side * (d > 0)
    return bucket.to(distance.device).take(place)


def _as_object(mask: Spec | None) -> Mapping[str, Any]:
    if isinstance(mask, Mapping):
        return mask
    text = str(mask).strip()
    if text.startswith("{"):
        return dict(json.loads(text))
    word, *rest = re.findall(r"[^\s:,()]+", text.lower())
    numbers = [int(part) for part in rest]
    align = "top_left" if word in ("1", "t", "xt") else "bottom_right"
    if word in ("0", "n", "none"):
        return {"type": "window", "left": None, "right": None}
    if word == "g":
        return {"type": "generic", "y": numbers[0], "x": numbers[1]}
    if word in ("xt", "xb"):
        (width,) = numbers
        numbers = [width // 2, width - 1 - width // 2] if width > 0 else []
    if not numbers:
        return {"type": "causal", "align": align}
    return {"type": "window", "align": align} | dict(
        zip(("left", "right", "sink_tokens"), numbers, strict=False)
    )


def _bias_object(bias: Spec | None) -> Mapping[str, Any]:
    if isinstance(bias, str) and bias.lstrip().startswith("{"):
        bias = json.loads(bias)
    if isinstance(bias, Mapping):
        return {name: value for name, value in bias.items() if value is not None}
    return {"type": "alibi" if str(bias).strip().lower().startswith(("2", "a")) else "as its tensors imply"}


def _signed(integers: Tensor) -> Tensor:
    """As int64. A uint64 too large for that stays larger than any key's index."""
    signed = integers.long()
    return signed.masked_fill(signed < 0, 2**62) if integers.dtype == torch.uint64 else signed


def _finite_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    limit = torch.finfo(dtype).max
    return torch.where(tensor.isinf(), tensor.to(dtype), tensor.to(dtype).clamp(-limit, limit))


def _to(tensor: Tensor, axes: str, wanted: str) -> Tensor:
    """Reorders named axes, adding or dropping those of size 1. Packed tokens are one long sequence."""
    axes, wanted = axes.replace("t", "s"), wanted.replace("t", "s")
    for axis in wanted:
        if axis not in axes:
            tensor, axes = tensor[None], axis + axes
    dropped = [axis for axis in axes if axis not in wanted]
    return tensor.permute([axes.index(axis) for axis in [*dropped, *wanted]])[(0,) * len(dropped)]
