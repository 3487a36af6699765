"""What the index says of one cache. docs/tiers.md defines the format, which must keep opening."""

import json
import zlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnd.ipc.commands import Windows
from attnd_kernels.spec.cached import CacheShape

NO_APPEND = -1

LAYER = np.dtype([(name, "<i4") for name in ("index", "length", "window_start", "last_append", "pages")])
PAGE = np.dtype([("start", "<i8"), ("checksum", "<u4")])


class Header(NamedTuple):
    """A mark rewrites this alone."""

    tenant: str
    name: str | None
    layers: int
    shape: CacheShape
    windows: Windows
    ttl_seconds: float
    is_whole: bool  # no change has been answered since the tables were taken
    truncated_to: int | None  # the least length of any truncate since then
    tables_checksum: int

    def encode(self) -> bytes:
        fields = self._asdict()
        fields |= fields.pop("shape")._asdict() | fields.pop("windows")._asdict()
        return json.dumps(fields).encode()

    @classmethod
    def decode(cls, text: bytes) -> "Header":
        fields: dict[str, Any] = json.loads(text)
        shape = CacheShape(*map(fields.pop, CacheShape._fields))
        return cls(shape=shape, windows=Windows(*map(fields.pop, Windows._fields)), **fields)


class Tables(NamedTuple):
    layers: NDArray[np.void]  # of LAYER, for those that hold tokens
    pages: NDArray[np.void]  # of PAGE, one layer after another

    def encode(self) -> bytes:
        return len(self.layers).to_bytes(4, "little") + self.layers.tobytes() + self.pages.tobytes()

    @classmethod
    def decode(cls, content: bytes) -> "Tables":
        layers = np.frombuffer(content, LAYER, int.from_bytes(content[:4], "little"), 4)
        return cls(layers, np.frombuffer(content, PAGE, offset=4 + layers.nbytes))


def header_checksum(cache_id: bytes, text: bytes) -> int:
    return zlib.crc32(text, zlib.crc32(cache_id))
