"""The file that holds an exported cache. docs/caches.md defines it.

Only its header and its checksum are handled here: the K and V data is streamed by the routes.
"""

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from attnd.errors import ServiceError, invalid, shown, unreadable
from attnd.wire import foreign, safetensors
from attnd.wire.safetensors import Entry
from attnd.wire.tensors import FLOATS, Shape

FORMAT = "attnd-cache"
VERSION = 1
CHECKSUM = "sha256"  # the name of the tensor that holds it
MAX_HEADER_BYTES = 4 << 20  # a cache of 1,024 layers needs a twentieth of this

Part = Literal["k", "v"]

_SIZES = ("layers", "kv_heads", "head_dim", "v_head_dim")
_FIELDS = ("format", "version", *_SIZES, "dtype", "ttl_seconds")
_COUNT = re.compile(r"[1-9][0-9]{0,17}")
_SECONDS = re.compile(r"[0-9]{1,32}(\.[0-9]{1,32})?(e[+-]?[0-9]{1,3})?")


class Cache(NamedTuple):
    """A cache's shape, dtype, TTL and lengths: everything in the file but the K and V data."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: str
    ttl_seconds: float
    lengths: list[int]  # one for each layer


class Header(NamedTuple):
    cache: Cache
    metadata: dict[str, str]
    entries: dict[str, Entry]  # in the order of their bytes

    @property
    def data_bytes(self) -> int:
        return max(entry.stop for entry in self.entries.values())

    def checksum(self, digests: Mapping[str, str]) -> bytes:
        """`digests` has each K and V tensor's SHA-256 in hex. Their order in the file does not matter."""
        lines = [f"{name}={self.metadata[name]}\n" for name in _FIELDS]
        lines += [f"{name}={shape[0]},{digests[name]}\n" for name, shape in _token_shapes(self.cache)]
        return hashlib.sha256("".join(lines).encode()).digest()


def place_of(name: str) -> tuple[int, Part]:
    """Parses a tensor's name, such as "k.3", into its layer and "k" or "v"."""
    return int(name[2:]), "k" if name[0] == "k" else "v"


def write_header(cache: Cache) -> tuple[bytes, Header]:
    values = FORMAT, VERSION, len(cache.lengths), *cache[:4], float(cache.ttl_seconds)
    metadata = dict(zip(_FIELDS, map(str, values), strict=True))
    text, entries = safetensors.write_header(_tensors(cache), metadata)
    return text, Header(cache, metadata, entries)


def header_size(prefix: bytes) -> int:
    """The header's size in bytes, from the first `safetensors.PREFIX_BYTES` of the file."""
    size = int.from_bytes(prefix, "little")
    if size > MAX_HEADER_BYTES:
        kind = foreign.kind_of(prefix)
        sign = f"it is {kind}" if kind else "it does not start as one's safetensors header does"
        raise unreadable(_not_a_cache(sign))
    return size


def read_header(text: bytes) -> Header:
    fields, metadata = safetensors.parse_header(text)
    if metadata.get("format") != FORMAT:
        came = shown(metadata["format"]) if "format" in metadata else "missing"
        raise invalid(_not_a_cache(f'the format in its metadata is {came}, but must be "{FORMAT}"'))
    # The version is checked first, since a newer file may differ in any other way.
    if (version := int(_field(metadata, "version", _COUNT))) > VERSION:
        raise invalid(
            f"the cache file has version {version}, which is newer than this server reads "
            f"(up to {VERSION}): import it into a newer attnd"
        )
    if unknown := metadata.keys() - _FIELDS:
        raise altered(f"its metadata has {shown(min(unknown))}, which version {version} does not")
    if not text.rstrip(b" ").endswith(b"}"):
        raise altered("its header is padded with something other than spaces")

    layers, kv_heads, head_dim, v_head_dim = (int(_field(metadata, name, _COUNT)) for name in _SIZES)
    dtype = _field(metadata, "dtype", re.compile("|".join(FLOATS)))
    ttl_seconds = float(_field(metadata, "ttl_seconds", _SECONDS))
    if len(fields) != 2 * layers + 1:
        raise altered(f"it has {len(fields)} tensors, but {layers} layers take {2 * layers + 1}")
    entries = safetensors.read_entries(fields)
    lengths = [(*_entry(entries, f"k.{layer}").shape, 0)[0] for layer in range(layers)]
    cache = Cache(kv_heads, head_dim, v_head_dim, dtype, ttl_seconds, lengths)
    for name, (shape, dtype) in _tensors(cache).items():
        if (entry := _entry(entries, name))[:2] != (shape, dtype):
            raise altered(
                f"{name} is {entry.dtype} in shape {shown(list(entry.shape))}, "
                f"but must be {dtype} in shape {list(shape)}"
            )
    return Header(cache, metadata, dict(sorted(entries.items(), key=lambda item: item[1].start)))


def altered(sign: str) -> ServiceError:
    return unreadable(f"the cache file is altered or damaged: {sign}; export it again")


def cut_short(came: int, needed: int) -> ServiceError:
    return unreadable(
        f"the cache file is cut short: it has {came} bytes, but needs at least {needed}; send all of it"
    )


def trailing(size: int) -> ServiceError:
    return unreadable(f"the cache file has trailing bytes: its header describes {size}, but more came")


def _not_a_cache(sign: str) -> str:
    return f"the body is not a cache file: {sign}; send an export as it came (with curl, --data-binary)"


def _token_shapes(cache: Cache) -> Iterator[tuple[str, Shape]]:
    for layer, length in enumerate(cache.lengths):
        yield f"k.{layer}", (length, cache.kv_heads, cache.head_dim)
        yield f"v.{layer}", (length, cache.kv_heads, cache.v_head_dim)


def _tensors(cache: Cache) -> dict[str, tuple[Shape, str]]:
    tokens = {name: (shape, cache.dtype) for name, shape in _token_shapes(cache)}
    return {**tokens, CHECKSUM: ((hashlib.sha256().digest_size,), "uint8")}


def _field(metadata: Mapping[str, str], name: str, spelling: re.Pattern[str]) -> str:
    if name not in metadata:
        raise altered(f"its metadata lacks {name}")
    if not spelling.fullmatch(metadata[name]):
        raise altered(f"{name} in its metadata is {shown(metadata[name])}, which no export writes")
    return metadata[name]


def _entry(entries: Mapping[str, Entry], name: str) -> Entry:
    if name not in entries:
        raise altered(f"it lacks the tensor {name}")
    return entries[name]
