"""Checks the sparse masks and `token_positions`: the integer tensors that say which keys a row sees."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from attnd_kernels.spec.errors import InvalidRequest, quoted, shape_text, shown
from attnd_kernels.spec.masks import NO_MASK, Generic, Mask
from attnd_kernels.spec.parsing import as_integer
from attnd_kernels.spec.problem import INTEGERS, Problem, Sparse, TensorInfo
from attnd_kernels.spec.ranges import LENGTH_LIMIT, KeyRanges

SPARSE_NAMES = ("key_ranges", "block_mask", "key_indices", "token_positions")
MAX_RANGES = 4  # for each row

BlockSize = int | Sequence[int]

# A relative bias is looked up in a table with an entry for each distance that it tells apart.
_LONGEST_BUCKET_TABLE = 2**16


def read_sparse(
    tensors: Mapping[str, TensorInfo], block_size: object, mask: Mask, batch: int
) -> Sparse | None:
    """Checks all about those tensors that does not depend on the lengths. `with_sparse` checks the rest."""
    came = frozenset(name for name in SPARSE_NAMES if name in tensors)
    if block_size is not None and "block_mask" not in came:
        raise InvalidRequest("block_size came, but block_mask, which it describes, did not")
    if not came:
        return None
    for name in SPARSE_NAMES:
        allowed = ("bool", *INTEGERS) if name == "block_mask" else INTEGERS
        if name in came and tensors[name].dtype not in allowed:
            wanted = "bool or integers 0 and 1" if name == "block_mask" else "integers"
            raise InvalidRequest(f"{name} is {shown(tensors[name].dtype)}, but must be {wanted}")
    return Sparse(
        came,
        _read_block_size(block_size) if "block_mask" in came else None,
        _over_positions(mask, batch) if "token_positions" in came else None,
    )


def with_sparse(
    problem: Problem, sparse: Sparse, tensors: Mapping[str, TensorInfo], rows: Sequence[int]
) -> Problem:
    """Checks those tensors' shapes. `rows` are the lengths that their row axes may stand for."""
    if ranges := tensors.get("key_ranges"):
        *leading, its_rows, count, ends = _at_least(3, ranges.shape)
        if its_rows not in (1, *rows) or not 1 <= count <= MAX_RANGES or ends != 2:
            raise InvalidRequest(
                f"key_ranges has shape {shape_text(ranges.shape)}, but must end in [{rows[0]} or 1, n, 2]: "
                f"for each row, 1 to {MAX_RANGES} pairs of a start and a stop"
            )
        _check_leading("key_ranges", ranges.shape, leading, problem)
    if sparse.block_size:
        shape, (height, width) = tensors["block_mask"].shape, sparse.block_size
        *leading, down, across = _at_least(2, shape)
        wanted = [(-(-length // height), -(-problem.keys // width)) for length in rows]
        if (down, across) not in wanted:
            raise InvalidRequest(
                f"block_mask has shape {shape_text(shape)}, but must end in {shape_text(wanted[0])}: "
                f"{rows[0]} rows and {problem.keys} keys, in blocks of {height} by {width}"
            )
        _check_leading("block_mask", shape, leading, problem)
    if indices := tensors.get("key_indices"):
        _check_key_indices(indices.shape, problem, rows)
    if positions := tensors.get("token_positions"):
        _check_token_positions(positions.shape, problem)
        problem = replace(problem, ranges=_unmasked(problem))
    problem.sparse = sparse
    return problem


def position_limit(problem: Problem) -> int:
    """The bound that `token_positions` must lie below."""
    if problem.relative and problem.relative.max_distance > _LONGEST_BUCKET_TABLE:
        return min(max(2 * problem.keys, _LONGEST_BUCKET_TABLE), LENGTH_LIMIT)
    return LENGTH_LIMIT


def _read_block_size(size: object) -> tuple[int, int]:
    wanted = "a positive integer, or [rows, keys]"
    if size is None:
        raise InvalidRequest(f"block_size is missing, but block_mask needs it: {wanted}")
    sides = size if isinstance(size, list | tuple) else (size, size)
    if len(sides) != 2:
        raise InvalidRequest(f"block_size is {quoted(size)} of {len(sides)}, but must be {wanted}")
    rows, keys = (min(as_integer("block_size", side, least=1), LENGTH_LIMIT) for side in sides)
    return rows, keys


def _over_positions(mask: Mask, batch: int) -> KeyRanges:
    """The mask over the longest square, where a row's or a key's index is its position."""
    if isinstance(mask, Generic) or mask.align == "top_left":
        raise InvalidRequest(
            f"token_positions came, but mask {shown(mask.canonical())} counts from the first row and would "
            'not use them: use a bottom-right mask, such as "b"'
        )
    return mask.ranges(LENGTH_LIMIT, LENGTH_LIMIT, batch)


def _unmasked(problem: Problem) -> KeyRanges:
    if problem.shared_range:
        return NO_MASK.ranges(problem.rows, problem.keys, problem.batch)
    ranges = problem.ranges
    zeros = np.zeros_like(ranges.sq)
    return ranges._replace(low=-ranges.sq, high=ranges.sk, chunk=zeros + 1, prefix=zeros, sinks=zeros)


def _at_least(axes: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape, with an impossible size for each axis that it lacks."""
    return (-1,) * (axes - len(shape)) + tuple(shape)


def _check_leading(name: str, shape: tuple[int, ...], leading: Sequence[int], problem: Problem) -> None:
    sizes = {"b": (1, problem.batch), "h": (1, problem.kv_heads, problem.heads)}
    axes = problem.score_axes
    if len(leading) > len(axes) or any(
        size not in sizes[axis] for size, axis in zip(leading[::-1], axes[::-1], strict=False)
    ):
        full = tuple(sizes[axis][-1] for axis in axes)
        grouped = "h" in axes and problem.kv_heads not in (1, problem.heads)
        also = f", or have an entry for each of the {problem.kv_heads} key heads" if grouped else ""
        raise InvalidRequest(
            f"{name} has shape {shape_text(shape)}, but its leading axes must broadcast to the scores' "
            f"{shape_text(full)}{also}"
        )


def _check_key_indices(shape: tuple[int, ...], problem: Problem, rows: Sequence[int]) -> None:
    *leading, its_rows, count = _at_least(2, shape)
    if len(leading) == 1 and len(problem.score_axes) == 2:
        raise InvalidRequest(
            f"key_indices has shape {shape_text(shape)}, whose first axis could be sequences or heads: "
            "give it four axes, such as [b, 1, sq, n] for lists that all heads share"
        )
    if its_rows not in rows or count >= LENGTH_LIMIT:
        raise InvalidRequest(
            f"key_indices has shape {shape_text(shape)}, but must end in [{rows[0]}, n]: n keys for each row"
        )
    _check_leading("key_indices", shape, leading, problem)


def _check_token_positions(shape: tuple[int, ...], problem: Problem) -> None:
    if not shape or tuple(shape[:-1]) not in ((), (1,), (problem.batch,)):
        raise InvalidRequest(
            f"token_positions has shape {shape_text(shape)}, but must have [n], or [{problem.batch}, n] "
            "for each sequence's own"
        )
    count, ranges = shape[-1], problem.ranges
    most = problem.rows + int(ranges.shift.min()) if problem.batch else count
    if most < problem.rows:
        raise InvalidRequest(
            "token_positions came, but a sequence has more rows than keys: its rows must be its last keys"
        )
    if not problem.rows <= count <= most:
        raise InvalidRequest(
            f"token_positions has {shown(count)} entries for each sequence, but must have {problem.rows} to "
            f"{most}: one for each row of q, after those of any earlier keys"
        )
