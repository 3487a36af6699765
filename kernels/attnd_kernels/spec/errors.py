"""The errors for bad requests. A message names the field, what came and what would be right."""

import json
from collections.abc import Mapping, Sequence
from numbers import Real


class InvalidRequest(ValueError):
    """The tensors and options do not describe an attention."""


class TooLarge(InvalidRequest):
    """The request is past a limit, and can never run."""


def shown(value: object, limit: int = 80) -> str:
    """A client's value as text for an error message: short and printable, however large or odd it is."""
    if isinstance(value, str):
        text = value if len(value) <= limit else value[:limit] + "..."
        return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    if isinstance(value, int) and value.bit_length() > 3 * limit:
        return "a huge negative integer" if value < 0 else "a huge integer"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, Real):
        return str(value)
    return "an object" if isinstance(value, Mapping) else f"a {type(value).__name__}"


def shape_text(shape: Sequence[int]) -> str:
    return shown(f"[{', '.join(map(shown, shape[:32]))}]")


def quoted(value: object) -> str:
    """As `shown`, but text stands in quotes, so that "1" is not taken for 1."""
    return f'"{shown(value)}"' if isinstance(value, str) else shown(value)
