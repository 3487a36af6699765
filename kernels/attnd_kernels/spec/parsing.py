"""What mask and bias specs have in common: three spellings, and integers of any size."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from numbers import Integral
from typing import Any, Generic, TypeVar

from attnd_kernels.spec.errors import InvalidRequest, quoted, shown

Spec = str | int | Mapping[str, Any]
T = TypeVar("T")

INTEGER = r"\s*([+-]?[0-9]+)\s*"

# Python converts no more than a few thousand digits to or from text. Long before that, all sizes
# mean the same, so integers saturate.
_DIGITS = 100
_HUGE: int = 10**_DIGITS
_LONGEST_CACHED = 256  # characters


def parse_integer(text: str) -> int:
    digits = text.lstrip("+-").lstrip("0")
    size = _HUGE if len(digits) > _DIGITS else int(digits or "0")
    return -size if text.startswith("-") else size


def parse_number(text: str) -> int | float:
    """A JSON number with a point or an exponent. To JSON, 3.0 is the integer 3."""
    number = float(text)
    return int(number) if number.is_integer() else number


def as_integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InvalidRequest(f"{name} is {quoted(value)}, but must be an integer")
    number = int(value)
    if least is not None and number < least:
        raise InvalidRequest(f"{name} is {shown(number)}, but must be at least {least}")
    return max(-_HUGE, min(number, _HUGE))


def object_type(name: str, fields: Mapping[str, Any], types: Mapping[str, tuple[str, ...]]) -> str:
    """Checks a spec object's `type`, and that it has no field but that type's."""
    kind = fields.get("type")
    if not isinstance(kind, str) or kind not in types:
        came = "missing" if kind is None else quoted(kind)
        raise InvalidRequest(f"{name}.type is {came}, but must be one of {', '.join(types)}")
    for key in fields:
        if key != "type" and key not in types[kind]:
            known = ", ".join(("type", *types[kind]))
            raise InvalidRequest(f"{name} has the field {quoted(key)}, but type {kind} takes only {known}")
    return kind


class Parser(Generic[T]):
    """Reads a spec given as a string, as a number, as an object, or as an object's JSON text."""

    def __init__(
        self, name: str, from_string: Callable[[str], T], from_object: Callable[[Mapping[str, Any]], T]
    ) -> None:
        self._name = name
        self._from_string = from_string
        self._from_object = from_object
        self._from_short_text = lru_cache(maxsize=1024)(self._from_text)

    def __call__(self, spec: object) -> T:
        if isinstance(spec, str):
            return self._from_short_text(spec) if len(spec) <= _LONGEST_CACHED else self._from_text(spec)
        if _is_tensor(spec):
            raise InvalidRequest(
                f"invalid {self._name} value: {shown(spec)} of values, which belongs in {self._name}_values; "
                f"{self._name} is a string or an object with a type"
            )
        if isinstance(spec, Mapping):
            return self._from_object(spec)
        if isinstance(spec, Integral) and not isinstance(spec, bool):
            return self._from_short_text(shown(spec))
        raise InvalidRequest(
            f"invalid {self._name} value: {shown(spec)} is not a string, an object, or the integer 0, 1 or 2"
        )

    def _from_text(self, text: str) -> T:
        if not text.lstrip().startswith("{"):
            return self._from_string(text)
        try:
            fields = json.loads(
                text,
                parse_int=parse_integer,
                parse_float=parse_number,
                object_pairs_hook=self._without_repeats,
            )
        except InvalidRequest:
            raise
        except (ValueError, RecursionError):
            raise InvalidRequest(f"invalid {self._name} value: {shown(text)} is not a JSON object") from None
        return self._from_object(fields)

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {}
        for key, value in pairs:
            if key in fields:
                raise InvalidRequest(f"{quoted(key)} appears twice in {self._name}, but may appear once")
            fields[key] = value
        return fields


def _is_tensor(spec: object) -> bool:
    """Other libraries take the values themselves as their mask or bias."""
    if isinstance(spec, Mapping):
        return "data" in spec and "type" not in spec
    return isinstance(spec, list) or bool(getattr(spec, "ndim", 0))
