"""Attention over KV caches. It is checked in two halves, since only the engine knows the caches' lengths."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from attnd_kernels.spec.biases import Bias
from attnd_kernels.spec.check import check
from attnd_kernels.spec.errors import InvalidRequest, quoted
from attnd_kernels.spec.extras import check_extras, resolve_bias
from attnd_kernels.spec.forms import check_latent
from attnd_kernels.spec.layouts import MAX_HEAD_DIM, MAX_LATENT_DIM, Sizes, read_sizes, resolve_layouts
from attnd_kernels.spec.lengths import Lens, limit_length
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.masks import Mask
from attnd_kernels.spec.parsing import Spec
from attnd_kernels.spec.problem import Problem, Sparse, TensorInfo
from attnd_kernels.spec.sparse import BlockSize, read_sparse, with_sparse


class CacheShape(NamedTuple):
    """What a cache holds for one token of one layer."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: str  # of requests and answers
    v_from_k: int | None = None  # if set, it is `v_head_dim`, and each value is the start of its key
    storage_dtype: str | None = None  # "float8_e4m3fn"; or None to store `dtype`


@dataclass(frozen=True, slots=True, eq=False)
class CachedProblem:
    """A request that has passed every check that does not need its caches. `check_cached` makes one."""

    # The problem as if the caches were empty: its keys are the new tokens. Its outputs have their true
    # shapes, except for the key axis of `probs`, and the head size of `out` if nothing is appended.
    new: Problem
    appends: bool  # whether new tokens came
    mask: Mask
    bias: Bias
    extras: dict[str, TensorInfo]  # the tensors other than q, k and v
    masks_new_keys: bool  # whether `mask_values` covers only the new keys
    sparse: Sparse | None = None
    v_from_k: int | None = (
        None  # as the request stated it. `new.v_from_k` is a guess wherever v did not come.
    )
    lacks_scale: bool = False  # whether q has rows, and `scale` was left to its default

    def check_cache(self, shape: CacheShape, name: str) -> None:
        """Refuses a cache whose shape does not fit the request. `name` is what the error calls the cache."""
        new = self.new
        if new.dtype != shape.dtype:
            raise InvalidRequest(
                f"q is {new.dtype}, but {name} holds {shape.dtype} (nested lists take theirs from dtype)"
            )
        if new.head_dim != shape.head_dim:
            raise InvalidRequest(f"q has head size {new.head_dim}, but {name} has head_dim {shape.head_dim}")
        if self.appends and new.kv_heads != shape.kv_heads:
            raise InvalidRequest(f"k has {new.kv_heads} heads, but {name} has kv_heads {shape.kv_heads}")
        self._check_latent(shape, name)
        if self.appends and not shape.v_from_k and new.v_head_dim != shape.v_head_dim:
            raise InvalidRequest(
                f"v has head size {new.v_head_dim}, but {name} has v_head_dim {shape.v_head_dim}"
            )
        if new.heads % shape.kv_heads:
            raise InvalidRequest(
                f"q has {new.heads} heads, but must have a whole multiple of the {shape.kv_heads} "
                f"kv_heads of {name}"
            )

    def _check_latent(self, shape: CacheShape, name: str) -> None:
        if self.v_from_k not in (None, shape.v_from_k):
            its_own = f"v_from_k {shape.v_from_k}" if shape.v_from_k else "a v of its own"
            raise InvalidRequest(f"v_from_k is {self.v_from_k}, but {name} has {its_own}")
        if self.appends and self.new.v_from_k and not shape.v_from_k:
            raise InvalidRequest(f"v is missing, but k came, and {name} holds both: append both or neither")
        if self.appends and shape.v_from_k and not self.new.v_from_k:
            raise InvalidRequest(f"v came, but {name} has v_from_k, and so takes only k: drop v")
        if shape.v_from_k:
            check_latent(shape.v_from_k, shape.head_dim, not self.lacks_scale)

    def over(self, shape: CacheShape, lengths: Sequence[int]) -> Problem:
        """The attention over caches that have these lengths once the new tokens are in."""
        new, keys = self.new, max(lengths, default=0)
        limit_length("a cache", keys)
        probs = _scores_shape(new, int(new.ranges.sq.max(initial=0)), keys)
        for name, tensor in self.extras.items():
            check_extras({name: tensor}, self.bias, self._covered(name, tensor, probs), new.batch, new.heads)

        outputs = dict(new.outputs)
        out = list(outputs["out"].shape)
        out[new.layout.index("d")] = shape.v_head_dim
        outputs["out"] = TensorInfo(tuple(out), new.dtype)
        if "probs" in outputs:
            outputs["probs"] = TensorInfo(probs, outputs["probs"].dtype)
        problem = replace(
            new,
            kv_heads=shape.kv_heads,
            v_head_dim=shape.v_head_dim,
            v_from_k=shape.v_from_k or 0,
            keys=keys,
            ranges=self.mask.ranges(new.ranges.sq, np.array(lengths, np.int64), new.batch),
            outputs=outputs,
        )
        if self.sparse:
            return with_sparse(problem, self.sparse, self.extras, [probs[-2], new.rows])
        return problem

    def _covered(self, name: str, tensor: TensorInfo, probs: tuple[int, ...]) -> tuple[int, ...]:
        """The scores that a tensor must broadcast to. It may also cover the padding of q, and of new keys."""
        *leading, rows, keys = probs
        if tensor.shape[-2:-1] == (self.new.rows,):
            rows = self.new.rows
        if name == "mask_values" and self.masks_new_keys:
            padded = tensor.shape[-1:] == (self.new.keys,)
            keys = self.new.keys if padded else int(self.new.ranges.sk.max(initial=0))
        return (*leading, rows, keys)


def check_cached(
    tensors: Mapping[str, TensorInfo],
    caches: int,
    *,
    mask: Spec | None = None,
    bias: Spec | None = None,
    mask_span: str | None = None,
    layout: str | None = None,
    v_layout: str | None = None,
    q_lens: Lens | None = None,
    kv_lens: Lens | None = None,
    block_size: BlockSize | None = None,
    scale: float | None = None,
    v_from_k: int | None = None,
    **options: Any,
) -> CachedProblem:
    """As `check`, whose other options it takes, for a request that lists `caches` caches."""
    if "q" not in tensors:
        raise InvalidRequest("q is missing, but is required: to append only, send it with no rows")
    if "v" in tensors and "k" not in tensors:
        raise InvalidRequest("k is missing, but v came: append both or neither")
    appends = "k" in tensors
    own = {name: tensors[name] for name in "qkv" if name in tensors}
    if not appends:
        for name, value in ("kv_lens", kv_lens), ("v_layout", v_layout), ("mask_span", mask_span):
            if value is not None:
                raise InvalidRequest(f"{name} describes new tokens, but k and v did not come: drop it")
        own["k"] = _no_tokens(own["q"], layout)
        if layout == "thd" and isinstance(q_lens, Sequence | np.ndarray):
            kv_lens = [0] * len(q_lens)
    if v_layout is not None and "v" not in own:
        raise InvalidRequest(
            "v_layout describes v, but v did not come: send it, or for a latent cache drop it"
        )
    if "v" in own:
        options |= {"v_from_k": v_from_k, "scale": scale}
    else:  # only the caches know the head size of v, and so whether the default scale will do
        size = _q_sizes(own["q"], layout).dim
        options["v_from_k"] = min(size, MAX_HEAD_DIM) if v_from_k is None else v_from_k
        options["scale"] = 1 / math.sqrt(size) if scale is None else scale
    try:
        default = q_lens if appends and kv_lens is None else kv_lens
        new = check(own, layout=layout, v_layout=v_layout, q_lens=q_lens, kv_lens=default, **options)
    except InvalidRequest as error:
        if kv_lens is None and str(error).startswith("kv_lens"):
            raise type(error)(f"{error} (with caches, kv_lens defaults to q_lens)") from None
        raise
    if new.batch != caches:
        raise InvalidRequest(f"caches lists {caches} ids, but must list {new.batch}, one for each sequence")

    extras = {name: tensor for name, tensor in tensors.items() if name not in ("q", "k", "v")}
    if mask_span not in (None, "new"):
        raise InvalidRequest(f'mask_span is {quoted(mask_span)}, but must be "new" or absent')
    if mask_span and "mask_values" not in extras:
        raise InvalidRequest("mask_span came, but mask_values, which it describes, did not")
    the_mask, the_bias = parse_mask(mask), resolve_bias(bias, extras)
    if the_mask.align is None:
        the_mask = replace(the_mask, align="bottom_right")
    new = replace(new, bias=the_bias.kind, relative=the_bias.relative)
    sparse = read_sparse(extras, block_size, the_mask, new.batch)
    lacks_scale = scale is None and new.rows > 0
    return CachedProblem(
        new, appends, the_mask, the_bias, extras, mask_span == "new", sparse, v_from_k, lacks_scale
    )


def _q_sizes(q: TensorInfo, layout: str | None) -> Sizes:
    return read_sizes("q", q, resolve_layouts(layout, None, len(q.shape))[0], MAX_LATENT_DIM)


def _no_tokens(q: TensorInfo, layout: str | None) -> TensorInfo:
    """An empty k that agrees with q."""
    axes, _ = resolve_layouts(layout, None, len(q.shape))
    _q_sizes(q, axes)
    return TensorInfo(tuple(0 if a in "st" else n for a, n in zip(axes, q.shape, strict=True)), q.dtype)


def _scores_shape(problem: Problem, rows: int, keys: int) -> tuple[int, ...]:
    return (*(problem.batch if axis == "b" else problem.heads for axis in problem.score_axes), rows, keys)
