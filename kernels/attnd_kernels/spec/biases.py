"""Bias specs, and ALiBi's slopes."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd_kernels.spec.errors import InvalidRequest, shown
from attnd_kernels.spec.parsing import INTEGER, Parser, object_type, parse_integer
from attnd_kernels.spec.problem import BiasKind
from attnd_kernels.spec.relative import Relative, read_relative


class Bias(NamedTuple):
    kind: BiasKind
    rank: int | None = None  # as written: how many of the head and batch axes its tensor has in full
    relative: Relative | None = None

    def canonical(self) -> str:
        if self.relative:
            return json.dumps({"type": self.kind, **self.relative._asdict()}, separators=(",", ":"))
        name = {"none": "n", "elementwise": "e", "alibi": "alibi"}[self.kind]
        return f"{name}[{self.rank}]" if self.rank else name


NO_BIAS, ELEMENTWISE, ALIBI = Bias("none"), Bias("elementwise"), Bias("alibi")

_WORDS = {
    **dict.fromkeys(("0", "n", "none"), NO_BIAS),
    **dict.fromkeys(("1", "e", "elementwise"), ELEMENTWISE),
    **dict.fromkeys(("2", "a", "alibi"), ALIBI),
}
_RANKED = re.compile(rf"(e|elementwise|a|alibi)\s*(?::{INTEGER}|\[{INTEGER}\])")
_FIELDS = {"elementwise": (), "alibi": (), "relative": Relative._fields}


def default_slopes(heads: int) -> NDArray[np.float64]:
    """The ALiBi paper's: a geometric run for the largest power of two, then every other of the next."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    slopes: NDArray[np.float64] = np.exp2(-8 * steps / whole)
    return slopes


def _from_string(text: str) -> Bias:
    plain = text.strip().lower()
    if plain in _WORDS:
        return _WORDS[plain]
    found = _RANKED.fullmatch(plain)
    if not found:
        raise InvalidRequest(
            f"invalid bias value: {shown(text)} (the forms are n, e, e:rank, alibi and alibi:rank; "
            'a relative bias is the object {"type":"relative"})'
        )
    kind, rank = _WORDS[found[1]].kind, parse_integer(found[2] or found[3])
    highest = 2 if kind == "elementwise" else 1
    if not 0 <= rank <= highest:
        raise InvalidRequest(f"invalid bias rank: {shown(text)} ({kind} has ranks 0 to {highest})")
    return Bias(kind, rank)


def _from_object(fields: Mapping[str, Any]) -> Bias:
    kind = object_type("bias", fields, _FIELDS)
    return Bias("relative", relative=read_relative(fields)) if kind == "relative" else _WORDS[kind]


parse_bias = Parser("bias", _from_string, _from_object)
