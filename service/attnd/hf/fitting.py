"""Converts a `MaskPattern` to attnd's options: a structured mask over the keys that are not padding.

Padding rows of q are kept, since `generate` reads the last row of a right-padded prompt.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from attnd.hf import sparse
from attnd.hf.masks import MaskPattern
from attnd.hf.rules import MaskRule
from attnd.wire.tensors import Array

T = TypeVar("T")


class FittedMask(NamedTuple):
    keys: Array | None  # bool [b, sk]: the keys to send, or that the server's cache has. None is all.
    mask: str | dict[str, Any] | None
    mask_values: torch.Tensor | None = None  # the fallback when nothing else fits; covers all sk keys
    key_ranges: torch.Tensor | None = None  # where no structured mask fits; counts only the keys in `keys`


def fit(pattern: MaskPattern, batch: int, sq: int, sk: int, stored: Array | None = None) -> FittedMask:
    """`stored`, bool [b, sk], marks the keys in a server's cache, all of which take part in the call."""
    rule, shift = pattern.rule, pattern.shift
    seen = np.ones((batch, sk), bool) if pattern.keys is None else pattern.keys
    if rule and rule.documents is None:
        keys = _reached(rule, shift, sq, seen) if stored is None else stored
        if stored is None or np.array_equal(stored, seen):
            if rule.is_full:
                return FittedMask(_unless_all(keys), None)
            if mask := _structured(rule, shift, sq, keys):
                return FittedMask(_unless_all(keys), mask)
        if rule.chunk is None and (stored is None or stored.all()):
            mask = None if rule.is_full else _band(rule, np.array([shift]), sq, np.array([sk]))
            return FittedMask(None, mask, torch.tensor(seen)[:, None, None])
    visible = pattern.visible or partial(_evaluated, pattern, seen)
    kept = None if stored is None else _unless_all(stored)
    ranges = _once(pattern, ("ranges", batch, sq, sk), lambda: sparse.as_ranges(visible, batch, sq, sk))
    if ranges is not None and kept is not None:
        ranges = sparse.among(ranges, kept)
    if ranges is not None:
        return FittedMask(kept, None, key_ranges=ranges)
    return FittedMask(kept, None, _once(pattern, ("values", batch, sq, sk), lambda: visible(slice(0, sq))))


def fit_once(pattern: MaskPattern, batch: int, sq: int, sk: int, all_keys: bool = False) -> FittedMask:
    """As `fit`. All the layers of a forward pass share a pattern, and only the first of them works it out.

    With `all_keys`, padding is masked and not removed.
    """
    stored = np.ones((batch, sk), bool) if all_keys else None
    return _once(pattern, (batch, sq, sk, all_keys), lambda: fit(pattern, batch, sq, sk, stored))


def _once(pattern: MaskPattern, key: Hashable, work: Callable[[], T]) -> T:
    if key not in pattern.fitted:
        pattern.fitted[key] = work()
    found: T = pattern.fitted[key]
    return found


def fit_documents(pattern: MaskPattern, sq: int, sk: int) -> tuple[str | None, list[int]] | None:
    """For packed sequences: the mask within a document, and all documents' lengths. None if it is not so."""
    rule = pattern.rule
    if not rule or rule.documents is None or rule.chunk or pattern.keys is not None or pattern.shift:
        return None
    steps = np.diff(rule.documents, prepend=rule.documents[:, :1] - 1)
    if rule.documents.shape[1] != sq or sq != sk or (steps < 0).any():
        return None
    lengths = np.diff(np.flatnonzero(steps), append=steps.size).tolist()
    return window("b", rule), lengths


def _reached(rule: MaskRule, shift: int, sq: int, seen: Array) -> Array:
    """Drops the keys that no row can reach: a static cache's unused tail, or those of earlier chunks."""
    places = np.arange(seen.shape[1])
    if rule.right is not None and shift + sq + rule.right < len(places):
        seen = seen & (places < shift + sq + rule.right)
    return seen & (places >= _chunk_starts(rule, shift)[:, None]) if rule.chunk else seen


def _chunk_starts(rule: MaskRule, shift: int) -> Array:
    """For each sequence, where the chunk of its first non-padding row begins."""
    assert rule.chunk and rule.origins is not None
    return rule.origins + np.maximum(shift - rule.origins, 0) // rule.chunk * rule.chunk  # type: ignore[no-any-return]


def _structured(rule: MaskRule, shift: int, sq: int, keys: Array) -> str | dict[str, Any] | None:
    batch, sk = keys.shape
    if rule.chunk is None and keys.all():
        return _band(rule, np.array([shift]), sq, np.array([sk]))
    if not sk or (rule.chunk and (rule.left, rule.right) != (None, 0)):
        return None
    # From `edge` on, visibility depends on a key's position, so padding there must lead or trail.
    edge = _chunk_starts(rule, shift) if rule.chunk else np.full(batch, max(shift - (rule.left or 0), 0))
    near = keys & (np.arange(sk) >= edge[:, None])
    counts, near_counts = keys.sum(1), near.sum(1)
    first = np.where(near_counts, near.argmax(1), edge)
    stop = np.where(near_counts, sk - near[:, ::-1].argmax(1), edge)
    earlier = counts - near_counts
    if (stop - first != near_counts).any() or ((first > edge) & (earlier > 0)).any():
        return None
    shifts = shift - first + earlier  # the first row's position once the padding is removed
    if not rule.chunk:
        return _band(rule, shifts, sq, counts)
    if ((earlier + edge - first) % rule.chunk).any() or not (align := alignment(shifts, sq, counts)):
        return None
    return {"type": "chunked", "size": rule.chunk, "align": "top_left" if align == "t" else "bottom_right"}


def _band(rule: MaskRule, shifts: Array, sq: int, counts: Array) -> str | None:
    if align := alignment(shifts, sq, counts):
        return window(align, rule)
    if (shifts != (shift := int(shifts[0]))).any():
        return None
    y = sq if rule.left is None else rule.left - shift + 1
    x = counts.max() if rule.right is None else rule.right + shift + 1
    return f"g:{y},{x}"


def alignment(shifts: Array, sq: int, counts: Array) -> str | None:
    return "b" if (shifts == counts - sq).all() else None if shifts.any() else "t"


def window(align: str, rule: MaskRule) -> str | None:
    if rule.left is None and rule.right is None:
        return None
    left, right = (-1 if side is None else side for side in (rule.left, rule.right))
    return align if (left, right) == (-1, 0) else f"{align}:{left},{right}"


def _evaluated(pattern: MaskPattern, seen: Array, rows: slice) -> torch.Tensor:
    """Builds the boolean mask of a band rule, for a model that passed no mask tensor."""
    assert pattern.rule
    left, right = pattern.rule[:2]
    distance = np.arange(seen.shape[1]) - pattern.shift - np.arange(rows.start, rows.stop)[:, None]
    band = (distance >= (-np.inf if left is None else -left)) & (
        distance <= (np.inf if right is None else right)
    )
    return torch.from_numpy(band & seen[:, None, None])


def _unless_all(keys: Array) -> Array | None:
    return None if keys.all() else keys
