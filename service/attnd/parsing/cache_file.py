"""The file that holds an exported cache. docs/caches.md defines it.

Only its header and its checksum are handled here: the K and V data is streamed by the routes.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, cast

from attnd.errors import ServiceError, invalid, shown, unreadable
from attnd.wire import foreign, safetensors
from attnd.wire.safetensors import Entry
from attnd.wire.tensors import FLOATS, Shape
from attnd_kernels.spec.cached import CacheShape
from attnd_kernels.spec.kv_layout import FP8, KVLayout, PartName

FORMAT = "attnd-cache"
VERSION = 2  # the newest. A cache that version 1 can describe is written as that.
CHECKSUM = "sha256"  # the name of the tensor that holds it
MAX_HEADER_BYTES = 4 << 20  # a cache of 1,024 layers needs a twentieth of this

_SIZES = ("layers", "kv_heads", "head_dim", "v_head_dim")
_FIELDS: dict[int, tuple[str, ...]] = {1: ("format", "version", *_SIZES, "dtype", "ttl_seconds")}
_FIELDS[2] = (*_FIELDS[1], "storage_dtype", "v_from_k", "window", "sink_tokens", "lengths", "starts")
_COUNT = re.compile(r"[1-9][0-9]{0,17}")
_NUMBER = "(0|[1-9][0-9]{0,17})"
_NUMBER_OR_NULL = f"({_NUMBER}|null)"
_JSON_FIELDS = {
    "v_from_k": re.compile(_NUMBER_OR_NULL),
    "window": re.compile(rf"{_NUMBER_OR_NULL}|\[{_NUMBER_OR_NULL}(,{_NUMBER_OR_NULL}){{0,4096}}]"),
    "sink_tokens": re.compile(_NUMBER),
    **dict.fromkeys(["lengths", "starts"], re.compile(rf"\[{_NUMBER}(,{_NUMBER}){{0,4096}}]")),
}
_SECONDS = re.compile(r"[0-9]{1,32}(\.[0-9]{1,32})?(e[+-]?[0-9]{1,3})?")


class Cache(NamedTuple):
    """A cache's shape, dtype, TTL and lengths: everything in the file but the K and V data."""

    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: str
    ttl_seconds: float
    lengths: list[int]  # one for each layer
    storage_dtype: str | None = None  # None for `dtype`
    v_from_k: int | None = None
    window: int | list[int | None] | None = None
    sink_tokens: int = 0
    starts: list[int] | None = None  # None for zeros

    @property
    def version(self) -> int:
        return 1 if (self.storage_dtype, self.v_from_k, self.window) == (None, None, None) else 2


class Header(NamedTuple):
    cache: Cache
    metadata: dict[str, str]
    entries: dict[str, Entry]  # in the order of their bytes

    @property
    def data_bytes(self) -> int:
        return max(entry.stop for entry in self.entries.values())

    def checksum(self, digests: Mapping[str, str]) -> bytes:
        """`digests` has each other tensor's SHA-256 in hex. Their order in the file does not matter."""
        lines = [f"{name}={self.metadata[name]}\n" for name in _FIELDS[int(self.metadata["version"])]]
        lines += [f"{name}={shape[0]},{digests[name]}\n" for name, (shape, _) in _token_tensors(self.cache)]
        return hashlib.sha256("".join(lines).encode()).digest()


def place_of(name: str) -> tuple[int, PartName]:
    """Parses a tensor's name, such as "k.3", into its layer and its stored part."""
    part, _, layer = name.partition(".")
    return int(layer), cast(PartName, part)


def write_header(cache: Cache) -> tuple[bytes, Header]:
    layers = len(cache.lengths)
    fields = cache._asdict() | {
        "format": FORMAT,
        "version": cache.version,
        "layers": layers,
        "ttl_seconds": float(cache.ttl_seconds),
        "storage_dtype": cache.storage_dtype or cache.dtype,
        "starts": cache.starts or [0] * layers,
    }
    metadata = {
        name: json.dumps(fields[name], separators=(",", ":")) if name in _JSON_FIELDS else str(fields[name])
        for name in _FIELDS[cache.version]
    }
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
    if unknown := metadata.keys() - _FIELDS[version]:
        raise altered(f"its metadata has {shown(min(unknown))}, which version {version} does not")
    if not text.rstrip(b" ").endswith(b"}"):
        raise altered("its header is padded with something other than spaces")

    layers, kv_heads, head_dim, v_head_dim = (int(_field(metadata, name, _COUNT)) for name in _SIZES)
    dtype = _field(metadata, "dtype", re.compile("|".join(FLOATS)))
    ttl_seconds = float(_field(metadata, "ttl_seconds", _SECONDS))
    cache = Cache(kv_heads, head_dim, v_head_dim, dtype, ttl_seconds, [])
    if version > 1:
        cache = cache._replace(**_version_2_fields(metadata, layers, dtype))
    if len(fields) != (wanted := len(_layout(cache).parts) * layers + 1):
        raise altered(f"it has {len(fields)} tensors, but {layers} layers take {wanted}")
    entries = safetensors.read_entries(fields)
    if version == 1:
        cache = cache._replace(lengths=[(*_entry(entries, f"k.{n}").shape, 0)[0] for n in range(layers)])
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


def _version_2_fields(metadata: Mapping[str, str], layers: int, dtype: str) -> dict[str, Any]:
    fields = {name: json.loads(_field(metadata, name, spelling)) for name, spelling in _JSON_FIELDS.items()}
    for name, value in fields.items():
        if isinstance(value, list) and len(value) != layers:
            raise altered(f"{name} in its metadata has {len(value)} entries, but it has {layers} layers")
    windows = fields["window"] if isinstance(fields["window"], list) else [fields["window"]] * layers
    for layer, (window, start, length) in enumerate(
        zip(windows, fields["starts"], fields["lengths"], strict=True)
    ):
        if start > (0 if window is None else length):
            raise altered(f"the window of layer {layer} starts at {start}, which no export writes")
    storage_dtype = _field(metadata, "storage_dtype", re.compile(f"{dtype}|{FP8}"))
    return fields | {"storage_dtype": None if storage_dtype == dtype else storage_dtype}


def _layout(cache: Cache) -> KVLayout:
    return KVLayout.of(CacheShape(*cache[:4], cache.v_from_k, cache.storage_dtype))


def _token_tensors(cache: Cache) -> Iterator[tuple[str, tuple[Shape, str]]]:
    """Each holds one stored part of a layer's kept tokens. fp8 goes as bytes, which every library opens."""
    parts = _layout(cache).parts.values()
    for layer, length in enumerate(cache.lengths):
        kept = length - max((cache.starts[layer] if cache.starts else 0) - cache.sink_tokens, 0)
        for part in parts:
            dtype = "uint8" if part.dtype == FP8 else part.dtype
            yield f"{part.name}.{layer}", ((kept, cache.kv_heads, part.width), dtype)


def _tensors(cache: Cache) -> dict[str, tuple[Shape, str]]:
    return {**dict(_token_tensors(cache)), CHECKSUM: ((hashlib.sha256().digest_size,), "uint8")}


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
