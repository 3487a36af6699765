"""Attention over one block. q is `[n, h, rows, d]`; k and v are `[n, key heads, keys, d]`."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default

# Over fewer keys than a vector holds, and with no mask, the flash operator answers 0 for a row of NaN scores.
VECTOR_KEYS = 16

# MKL sums a float32 product of fewer than 4 rows one key after another, with several times the error.
# The flash operator makes one of whatever its runs of 32 rows leave over.
_FEWEST_ROWS, _FLASH_ROWS = 4, 32
_MANY_KEYS = 128  # with fewer keys, that error does not show


class Result(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor  # [n, h, rows, 1]
    probs: torch.Tensor | None = None


def fused(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    scale: float,
    added: torch.Tensor | None = None,
    causal: bool = False,
) -> Result:
    """PyTorch's flash operator, which never holds the scores.

    It writes its causal -inf before it scales, so `causal` needs a positive scale. For a row that `added`
    hides, its `lse` is 0.
    """
    n, heads, rows, _ = q.shape
    dim, v_dim = max(q.shape[3], v.shape[3]), v.shape[3]
    q, k, v = _widened(q, dim).contiguous(), _widened(k, dim), _widened(v, dim)
    if added is None and not causal:
        q = q.view(n, k.shape[1], -1, dim)  # a key head's query heads share each read of its keys
    live = q.shape[2]
    if spare := _spare_rows(live % _FLASH_ROWS, v):
        q, added = pad(q, (0, 0, 0, spare)), None if added is None else pad(added, (0, 0, 0, spare))
    out, lse = _flash(q, k, v, is_causal=causal, attn_mask=added, scale=scale)
    out, lse = out[:, :, :live, :v_dim], lse[:, :, :live]
    return Result(out.reshape(n, heads, rows, v_dim), lse.reshape(n, heads, rows, 1))


def sliding(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, added: torch.Tensor) -> Result:
    """One sequence's blocks under a sliding window, as a batch: `added` is the mask of each.

    One call instead of many matters on a busy machine, where each waits for its slowest thread.
    """
    height, width = added.shape[2:]

    def stacked(tensor: torch.Tensor, length: int) -> torch.Tensor:
        return tensor[0].unfold(1, length, height).permute(1, 0, 3, 2)

    # Pad the head size before unfolding: a copy of the overlapping windows would not be linear in the length.
    dim, v_dim = max(q.shape[3], v.shape[3]), v.shape[3]
    q, k, v = (_widened(tensor, dim) for tensor in (q, k, v))
    out, lse, _ = fused(stacked(q, height), stacked(k, width), stacked(v, width), scale, added)
    return Result(*(part.transpose(0, 1).flatten(1, 2)[None] for part in (out[..., :v_dim], lse)))


def scores_of(q: torch.Tensor, k: torch.Tensor, scale: float, softcap: float) -> torch.Tensor:
    n, heads, rows, dim = q.shape
    scores = (q.reshape(n, k.shape[1], -1, dim) @ k.mT).view(n, heads, rows, -1).mul_(scale)
    return scores.div_(softcap).tanh_().mul_(softcap) if softcap else scores


def weigh(scores: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None) -> Result:
    """Softmax and the second product. `sinks` is `[h, 1, 1]`."""
    n, heads, rows, keys = scores.shape
    peak = scores.amax(-1, keepdim=True)
    empty = peak == -math.inf
    probs = scores.softmax(-1)
    # The peak's weight is 1 / sum. Going back from lse instead would lose the sum under a huge peak.
    log_sum = probs.amax(-1, keepdim=True).log_().neg_()
    if empty.any():
        probs.masked_fill_(empty, 0)
        log_sum.masked_fill_(empty, 0)
    lse = peak + log_sum
    if sinks is not None:
        probs.mul_((peak - sinks + log_sum).sigmoid_().masked_fill_(empty, 0))
        lse = torch.logaddexp(lse, sinks)
    weights = probs.view(n, v.shape[1], -1, keys)
    live = weights.shape[2]
    if spare := _spare_rows(live, v):
        weights = pad(weights, (0, 0, 0, spare))
    return Result((weights @ v)[:, :, :live].reshape(n, heads, rows, -1), lse, probs)


class OnlineSoftmax:
    """Joins `weigh`'s results over parts of the same rows' keys, in float64.

    It keeps each row's maximum and sum apart, since their `lse` would lose the sum under a huge maximum.
    """

    def __init__(self, sinks: torch.Tensor | None) -> None:
        self._sinks = sinks
        self._peak = torch.tensor(-math.inf, dtype=torch.float64, device="cpu")
        self._sum, self._out = torch.zeros_like(self._peak), torch.zeros_like(self._peak)

    def add(self, scores: torch.Tensor, v: torch.Tensor) -> None:
        out, _, probs = weigh(scores, v, None)
        assert probs is not None
        peak, earlier_peak = scores.amax(-1, keepdim=True).double(), self._peak
        its_sum = probs.amax(-1, keepdim=True).double().reciprocal_().masked_fill_(peak == -math.inf, 0)
        self._peak = torch.maximum(earlier_peak, peak)
        earlier, new = self._sum * self._weights(earlier_peak), its_sum * self._weights(peak)
        self._sum = earlier + new
        self._out = (self._out * earlier + out * new) / self._sum.clamp(min=1)  # only an empty row has less

    def result(self) -> Result:
        lse = self._peak + self._sum.log()
        return Result(self._out * self._kept(), lse if self._sinks is None else lse.logaddexp(self._sinks))

    def probs(self, scores: torch.Tensor) -> torch.Tensor:
        """Of one part, once all have been added."""
        return self._weights(scores) * (self._kept() / self._sum.clamp(min=1))

    def _weights(self, scores: torch.Tensor) -> torch.Tensor:
        return (scores - self._peak.masked_fill(self._peak == -math.inf, 0)).exp_()

    def _kept(self) -> torch.Tensor | float:
        """The part of each row's weight that its sink logit leaves to the keys."""
        if self._sinks is None:
            return 1.0
        return (self._peak - self._sinks + self._sum.log()).sigmoid_().masked_fill_(self._sum == 0, 0)


def _spare_rows(rows: int, v: torch.Tensor) -> int:
    """The rows of zeros to add to a product of `rows` rows with `v`, for accuracy."""
    thin = 0 < rows < _FEWEST_ROWS and v.dtype == torch.float32 and v.shape[2] >= _MANY_KEYS
    return _FEWEST_ROWS - rows if thin else 0


def _widened(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    """The flash operator takes one head size, and assumes without checking that rows are contiguous."""
    if tensor.shape[3] < dim:
        tensor = pad(tensor, (0, dim - tensor.shape[3]))
    if tensor.stride(3) != 1 or tensor.stride(2) < dim:
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor
