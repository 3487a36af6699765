"""Content negotiation between two media types."""

from functools import lru_cache

_READ_BYTES = 4096  # many times what any client sends


def choose(accept: bytes, default: str, other: str) -> str:
    """`other` if the Accept header names it, and above `default`. Wildcards name neither."""
    return _choose(accept[:_READ_BYTES], default, other)


@lru_cache(maxsize=64)
def _choose(accept: bytes, default: str, other: str) -> str:
    weights = {}
    for entry in accept.decode("latin-1").lower().split(","):
        media_type, *parameters = (part.strip() for part in entry.split(";"))
        try:
            weights[media_type] = next((float(p[2:]) for p in parameters if p.startswith("q=")), 1.0)
        except ValueError:
            weights[media_type] = 1.0
    return other if weights.get(other, 0) > weights.get(default, 0) else default
