"""The relative (T5) bias: which settings and tables make sense together."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from attnd_kernels.spec.errors import InvalidRequest, quoted, shown
from attnd_kernels.spec.parsing import as_integer

# The buckets depend on `max_distance` however large it is, so it cannot saturate as a window's side does.
FARTHEST = 2**63 - 1


class Relative(NamedTuple):
    """The defaults are those of T5's encoder."""

    max_distance: int = 128
    bidirectional: bool = True

    def side(self, buckets: int) -> int:
        """The buckets for one direction. Half hold one distance each; the rest grow geometrically."""
        return buckets // 2 if self.bidirectional else buckets

    def check_buckets(self, buckets: int) -> None:
        """Refuses the settings for which T5's formula divides by zero or runs backwards."""
        exact = self.side(buckets) // 2
        if exact == 0:
            kind, least = ("a bidirectional", 4) if self.bidirectional else ("a", 2)
            raise InvalidRequest(
                f"bias_values has {buckets} buckets, but {kind} relative bias needs at least {least}"
            )
        if self.max_distance <= exact:
            raise InvalidRequest(
                f"bias.max_distance is {self.max_distance}, but with {buckets} buckets it must be above "
                f"{exact}, as each smaller distance has a bucket of its own"
            )


def read_relative(fields: Mapping[str, Any]) -> Relative:
    given = Relative(**{name: fields[name] for name in Relative._fields if fields.get(name) is not None})
    max_distance = as_integer("bias.max_distance", given.max_distance, least=2)
    if max_distance > FARTHEST:
        raise InvalidRequest(f"bias.max_distance is {shown(max_distance)}, but must be below 2^63")
    if not isinstance(given.bidirectional, bool | np.bool_):
        raise InvalidRequest(
            f"bias.bidirectional is {quoted(given.bidirectional)}, but must be true or false"
        )
    return Relative(max_distance, bool(given.bidirectional))
