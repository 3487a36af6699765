"""The one entry to every shape, dtype and option rule, for the service and the in-process call alike."""

from collections.abc import Mapping

from attnd_kernels.spec.errors import InvalidRequest, quoted
from attnd_kernels.spec.extras import check_extras, resolve_bias
from attnd_kernels.spec.forms import check_form, check_options, read_v_from_k
from attnd_kernels.spec.layouts import Sizes, check_agreement, resolve_layouts
from attnd_kernels.spec.lengths import MAX_SEQUENCE_HEADS, Lens, packed_lengths, padded_lengths
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.parsing import Spec
from attnd_kernels.spec.problem import Problem, TensorInfo
from attnd_kernels.spec.ranges import LENGTH_LIMIT
from attnd_kernels.spec.sparse import SPARSE_NAMES, BlockSize, read_sparse, with_sparse

TENSOR_NAMES = ("q", "k", "v", "bias_values", "alibi_slopes", "mask_values", "sink_logits", *SPARSE_NAMES)


def check(
    tensors: Mapping[str, TensorInfo],
    *,
    mask: Spec | None = None,
    bias: Spec | None = None,
    layout: str | None = None,
    v_layout: str | None = None,
    q_lens: Lens | None = None,
    kv_lens: Lens | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    return_probs: bool = False,
    block_size: BlockSize | None = None,
    v_from_k: int | None = None,
) -> Problem:
    """Says what a request asks for, or raises `InvalidRequest` or `TooLarge`. Options may be of any type."""
    if v_from_k is not None:
        v_from_k = read_v_from_k(v_from_k)
        tensors = _with_v(tensors, v_from_k, layout, v_layout)
    if len(tensors) != 3 or "q" not in tensors or "k" not in tensors or "v" not in tensors:
        _check_names(tensors)
    (q, q_dtype), (k, k_dtype), (v, v_dtype) = tensors["q"], tensors["k"], tensors["v"]
    dtypes, axes = (q_dtype, k_dtype, v_dtype), (len(q), len(k), len(v))
    given = dtypes, axes, layout, v_layout, scale, softcap, return_lse, return_probs
    try:
        options = check_options(*given)
    except (
        TypeError
    ):  # an option, such as a list, cannot be a cache's key: the check itself says what is wrong
        options = check_options.__wrapped__(*given)

    batch, heads, rows, dim = q_sizes = options.qk_sizes((*q, 1))
    k_batch, k_heads, keys, k_dim = k_sizes = options.qk_sizes((*k, 1))
    v_batch, v_heads, v_keys, v_dim = v_sizes = options.v_sizes((*v, 1))
    the_bias = resolve_bias(bias, tensors)
    form = check_form(options, (heads, k_heads, v_heads), (dim, k_dim, v_dim), the_bias, v_from_k or 0)
    if not batch == k_batch == v_batch or keys != v_keys:
        check_agreement(Sizes(*q_sizes), Sizes(*k_sizes), Sizes(*v_sizes))

    packed = form.layout == "thd"
    fits = (batch or 1) * heads <= MAX_SEQUENCE_HEADS and rows < LENGTH_LIMIT and keys < LENGTH_LIMIT
    if q_lens is None and kv_lens is None and fits and not packed:  # the shapes give the lengths
        ranges = parse_mask(mask).over_equal_lengths(rows, keys, batch)
    else:
        read_lengths = packed_lengths if packed else padded_lengths
        batch, sq, sk, rows, keys = read_lengths(Sizes(*q_sizes), Sizes(*k_sizes), q_lens, kv_lens)
        ranges = parse_mask(mask).ranges(sq, sk, batch)
    problem = Problem.of(form, batch, rows, keys, ranges, form.outputs(q, batch, rows, keys))
    if len(tensors) > 3 or block_size is not None:
        check_extras(tensors, the_bias, form.scores_shape(batch, rows, keys), batch, heads)
        if sparse := read_sparse(tensors, block_size, parse_mask(mask), batch):
            return with_sparse(problem, sparse, tensors, [rows])
    return problem


def _with_v(
    tensors: Mapping[str, TensorInfo], v_from_k: int, layout: str | None, v_layout: str | None
) -> dict[str, TensorInfo]:
    """The tensors, with the v that is a part of k."""
    for name, came in ("v", "v" in tensors), ("v_layout", v_layout is not None):
        if came:
            raise InvalidRequest(f"{name} came, but v_from_k says that v is a part of k: drop one")
    for name in "qk":
        if name not in tensors:
            raise InvalidRequest(f"{name} is missing, but q and k are both required")
    (shape, dtype), (axes, _) = tensors["k"], resolve_layouts(layout, None, len(tensors["q"].shape))
    sizes = tuple(v_from_k if axis == axes.index("d") else size for axis, size in enumerate(shape))
    return {**tensors, "v": TensorInfo(sizes, dtype)}


def _check_names(tensors: Mapping[str, TensorInfo]) -> None:
    for name in tensors:
        if name not in TENSOR_NAMES:
            raise InvalidRequest(f"{quoted(name)} is not one of the tensors {', '.join(TENSOR_NAMES)}")
    for name in "qkv":
        if name not in tensors:
            raise InvalidRequest(f"{name} is missing, but q, k and v are all required")
