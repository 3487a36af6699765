"""Recognises Transformers' mask functions from their closures, without evaluating them."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from transformers import masking_utils

from attnd.wire.tensors import Array


class MaskRule(NamedTuple):
    """The row at position `p` sees key `j` if `p - left <= j <= p + right`. None is unbounded."""

    left: int | None = None
    right: int | None = None
    chunk: int | None = None  # if set, `p` and `j` must also lie in the same chunk of this size
    origins: Array | None = None  # [b]: where each sequence's first chunk begins
    documents: Array | None = None  # [b, s] document ids: if set, `p` and `j` must have the same one

    @property
    def is_full(self) -> bool:
        return all(part is None for part in self)


CAUSAL = MaskRule(right=0)


def read(function: Callable[..., Any], rows: slice) -> MaskRule | None:
    """The rule of a mask function for those rows, or None if it has none that `MaskRule` can state."""
    match _origin(function):
        case "causal_mask_function", _:
            return CAUSAL
        case "bidirectional_mask_function", _:
            return MaskRule()
        case "sliding_window_overlay", {"sliding_window": int(width)} if width > 0:
            return MaskRule(left=width - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(reach)} if reach >= 0:
            return MaskRule(reach, reach)
        case "chunked_overlay", {"chunk_size": int(size), "left_padding": origins} if size > 0:
            return MaskRule(chunk=size, origins=origins.cpu().numpy())
        case "packed_sequence_mask_function", {"packed_sequence_mask": documents}:
            return MaskRule(documents=documents.cpu().numpy())
        case "and_masks", {"mask_functions": functions}:
            return _all_of(functions, rows)
        case "or_masks", {"mask_functions": (inner, overlay)} if _has_no_block(overlay, rows):
            return read(inner, rows)
    return None


def _has_no_block(function: Any, rows: slice) -> bool:
    """Whether it lets an image's tokens see each other, and those rows are all text."""
    match _origin(function):
        case "blockwise_overlay", {"block_sequence_ids": blocks}:
            return bool((blocks[:, rows] < 0).all())
    return False


def _all_of(functions: tuple[Callable[..., Any], ...], rows: slice) -> MaskRule | None:
    rules = [read(function, rows) for function in functions]
    if len(rules) == 2 and rules[1] and rules[1].documents is not None and rules[0] is None:
        rules[0] = _within_documents(functions[0], rules[1].documents, rows)
    parts: list[Any] = [None] * len(MaskRule._fields)
    for rule in rules:
        if rule is None:
            return None
        for index, part in enumerate(rule):
            if part is not None:
                if parts[index] is not None:
                    return None
                parts[index] = part
    return MaskRule(*parts)


def _within_documents(function: Any, documents: Array, rows: slice) -> MaskRule | None:
    """Remapping by `position_ids` leaves a band unchanged if they rise by one within each document."""
    match _origin(function):
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": positions}:
            rule = read(inner, rows)
            rises = (np.diff(positions.cpu().numpy()) == 1) | (np.diff(documents) != 0)
            return rule if rule and rule.chunk is None and rises.all() else None
    return None


def _origin(function: object) -> tuple[str, dict[str, Any]] | None:
    """The name of the `masking_utils` function that is or made `function`, and its closure's values."""
    if not isinstance(function, FunctionType) or function.__globals__ is not vars(masking_utils):
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return function.__code__.co_qualname.partition(".")[0], {name: cell.cell_contents for name, cell in cells}
