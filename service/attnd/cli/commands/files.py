"""Reads a request from files with the server's own parsers, and writes one as safetensors."""

import contextlib
import json
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnd import client
from attnd.cli.commands import archives
from attnd.client.options import as_text
from attnd.client.tensors import as_array, plain
from attnd.errors import ServiceError, invalid, too_large, unreadable
from attnd.parsing import options as named
from attnd.parsing.body import INDICES, MASKS, as_bool
from attnd.wire import foreign, json_reader, safetensors
from attnd.wire.tensors import DTYPES, INTEGERS, Array, converted, rounded
from attnd_kernels.spec.check import TENSOR_NAMES, check
from attnd_kernels.spec.errors import InvalidRequest
from attnd_kernels.spec.problem import Problem, TensorInfo

OUTPUT_NAMES = ("out", "lse", "probs")
SERVER_OPTIONS = ("refs", "caches", "layer", "positions", "mask_span", "timeout_ms")
_TENSORS = (*TENSOR_NAMES, *OUTPUT_NAMES)
_FORMATS = "safetensors, JSON, .npz or a torch.save file"
_LENGTHS = ("q_lens", "kv_lens")
_REWORDINGS = {
    "the body": "the file",
    ": send all of it": ": it is cut short",
    "; send a safetensors.*": "",
    "the names are q, k, v,": "the names are q, k, v, out, lse, probs,",
}


@dataclass(slots=True)
class FileRequest:
    inputs: dict[str, Array]
    outputs: dict[str, Array]  # any out, lse and probs in the files
    options: dict[str, Any]
    cleared: set[str]  # options set to null, which overrides an earlier file's value

    def problem(self, **changes: Any) -> Problem:
        """Validates the request, or raises InvalidRequest. `SERVER_OPTIONS` are left out."""
        try:
            return self._checked(changes)
        except InvalidRequest as error:
            other = None if "layout" in self.options else self.in_other_layout()
            if other and other.keys > other.kv_heads:  # more keys than heads, so that layout is the likelier
                raise invalid(
                    f"{error} (if the axes are {other.layout}, give --layout {other.layout})"
                ) from None
            raise

    def in_other_layout(self) -> Problem | None:
        """The problem with the head and row axes swapped (PyTorch against FlashAttention), if valid."""
        layout = self.options.get("layout", "bhsd")
        if "h" in layout and "s" in layout:
            with contextlib.suppress(InvalidRequest):
                return self._checked({"layout": layout.translate(str.maketrans("hs", "sh"))})
        return None

    def _checked(self, changes: Mapping[str, Any]) -> Problem:
        tensors = {name: TensorInfo(array.shape, array.dtype.name) for name, array in self.inputs.items()}
        return check(tensors, **{**self.local_options(), **changes})

    def local_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in SERVER_OPTIONS}


@dataclass(slots=True)
class _Parts:
    tensors: dict[str, Array] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    untyped: set[str] = field(default_factory=set)  # the tensors that are nested lists


def read(paths: Sequence[str], flags: Mapping[str, object]) -> FileRequest:
    """A later file wins over an earlier one, and a flag over all."""
    whole = _Parts()
    for path in paths:
        parts = _read_file(path)
        whole.untyped = (whole.untyped - parts.tensors.keys()) | parts.untyped
        whole.tensors |= parts.tensors
        whole.options |= parts.options
    for name, value in {**whole.options, **flags}.items():
        # In a query string this means absent, but here it is more likely an unset shell variable.
        if isinstance(value, str) and not value.strip():
            raise invalid(f"{name} is empty: give it a value, or null to undo it")
    whole.options |= _from_text({name: _as_in_query(name, str(text)) for name, text in flags.items()})
    cleared = {name for name, value in whole.options.items() if value is None}
    whole.options = {name: value for name, value in whole.options.items() if name not in cleared}
    named.validate(whole.options)
    _settle_dtypes(whole)
    inputs = {name: whole.tensors[name] for name in TENSOR_NAMES if name in whole.tensors}
    outputs = {name: whole.tensors[name] for name in OUTPUT_NAMES if name in whole.tensors}
    return FileRequest(inputs, outputs, whole.options, cleared)


def pieces(tensors: Mapping[str, Array], options: Mapping[str, Any]) -> Iterator[bytes | memoryview]:
    """The chunks of a safetensors file that `read` accepts."""
    metadata = {name: text if isinstance(text, str) else json.dumps(text) for name, text in options.items()}
    header, entries = safetensors.write_header(
        {n: (t.shape, t.dtype.name) for n, t in tensors.items()}, metadata
    )
    yield header
    for name in entries:
        yield np.ascontiguousarray(tensors[name]).reshape(-1).view(np.uint8).data


def _from_text(texts: Mapping[str, str]) -> dict[str, Any]:
    """Parses options from text. One that is "null" is kept, as None."""
    return dict.fromkeys(texts.keys() & named.OPTION_NAMES) | named.from_text(texts.items())


def _as_in_query(name: str, text: str) -> str:
    """Lets a list be typed as 3,5, since brackets and quotes are a nuisance in a shell."""
    is_list = name in (*_LENGTHS, "positions", "caches") or (name == "block_size" and "," in text)
    if not is_list or text.strip().startswith(("[", "null")):
        return text
    return json.dumps(text.split(",")) if name == "caches" else f"[{text}]"


def _read_file(path: str) -> _Parts:
    called = "standard input" if path == "-" else path
    try:
        content = _load(path)
    except OSError as error:
        raise unreadable(f"cannot read {called}: {error.strerror}") from None
    try:
        if not content:
            raise unreadable(f"the file is empty, but must be {_FORMATS}")
        if archives.recognises(content):
            return _from_archive(archives.read(content))
        return _from_safetensors(content) if safetensors.recognises(content) else _from_json(content)
    except client.InvalidRequest as error:  # from the client's conversions of tensors and options
        raise invalid(f"{called}: {error}") from None
    except ServiceError as error:
        message = error.message
        if not archives.recognises(content) and (kind := foreign.kind_of(bytes(content[:16]))):
            advice = ": name each array, as in numpy.savez(path, q=q, k=k, v=v)" if ".npy" in kind else ""
            message = f"the file is {kind}, but must be {_FORMATS}{advice}"
        for of_a_body, of_a_file in _REWORDINGS.items():
            message = re.sub(of_a_body, of_a_file, message)
        raise ServiceError(error.code, f"{called}: {message}") from None


def _load(path: str) -> memoryview:
    """Memory-maps a regular file, so that it takes no memory beyond the page cache."""
    if path == "-":
        return memoryview(bytearray(sys.stdin.buffer.read()))
    with open(path, "rb") as file:
        found = os.fstat(file.fileno())
        if stat.S_ISREG(found.st_mode) and found.st_size:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))  # torch wants it writable
        return memoryview(bytearray(file.read()))


def _from_safetensors(content: memoryview) -> _Parts:
    (entries, metadata), offset = safetensors.read_header(content), safetensors.data_offset(content)
    metadata.pop("format", None)
    parts = _Parts(options=_from_text(metadata))
    for name, (shape, dtype, start, stop) in entries.items():
        array = np.frombuffer(content[offset + start : offset + stop], DTYPES[dtype]).reshape(shape)
        if name in _TENSORS:
            parts.tensors[name] = np.require(array, requirements="A")
            continue
        _check_option(name)
        if name not in _LENGTHS:
            raise invalid(f"{name} came as a tensor, but is an option: put it in the metadata or a flag")
        if parts.options.get(name) is not None:
            raise invalid(f"{name} came both as a tensor and in the metadata, but may come once")
        if dtype not in INTEGERS or len(shape) != 1:
            raise invalid(f"{name} is {dtype} in shape {list(shape)}, but must be integers on one axis")
        parts.options[name] = array.tolist()
    return parts


def _from_archive(members: Mapping[str, Any]) -> _Parts:
    """Neither format has metadata, so a member that is not one of the tensors is an option."""
    parts, texts = _Parts(), {}
    for name, value in members.items():
        if name not in _TENSORS:
            _check_option(name)
            texts[name] = _option_text(name, value)
        elif isinstance(value, np.ndarray):
            parts.tensors[name] = np.require(as_array(name, value), requirements=["A", "W"])
        elif value is not None:
            raise invalid(f"{name} is a {type(value).__name__}, but must be a tensor")
    parts.options = _from_text(texts)
    return parts


def _option_text(name: str, value: Any) -> str:
    if isinstance(value, np.ndarray) and value.ndim > 1:
        advice = f": save it as {name}_values" if name in ("mask", "bias") else ""
        raise invalid(f"{name} came as a tensor, but is an option{advice}")
    value = plain(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else as_text(name, value)


def _from_json(content: memoryview) -> _Parts:
    if len(content) > json_reader.MAX_BYTES:
        raise too_large(f"the file is not safetensors, and as JSON it may have {json_reader.MAX_BYTES} bytes")
    integers = {*MASKS, *INDICES}
    document = json_reader.read(
        bytes(content), set(_TENSORS) - integers, integers, _check_option, indices=INDICES
    )
    tensors = {name: np.require(array, requirements=["A", "W"]) for name, array in document.tensors.items()}
    return _Parts(tensors, document.options, {name for name in tensors if document.forms[name] == "nested"})


def _check_option(name: str) -> None:
    if name.lower() in ("o", "output", "attn_output", "result"):
        raise named.unknown_name(name, (), "use out")
    if name.lower() in ("softmax_lse", "logsumexp"):
        raise named.unknown_name(name, (), "use lse")
    named.check_name(name)


def _settle_dtypes(parts: _Parts) -> None:
    """Types the JSON lists as the server does: `dtype` is for q, k and v, and does not narrow a bias."""
    tensors, dtype = parts.tensors, parts.options.pop("dtype", None)
    for name in parts.untyped & set("qkv"):
        tensors[name] = converted(name, tensors[name], dtype or "float32")
    actual = tensors["q"].dtype.name if "q" in tensors else dtype
    if dtype not in (None, actual):
        raise invalid(f"dtype is {dtype}, but q came as {actual}: dtype is for nested lists")
    for name in parts.untyped - {*"qkv", *MASKS, *INDICES}:
        # float32 written as JSON has the shortest digits that round to it, so round it back.
        if actual != "float64" and (narrow := rounded(tensors[name], "float32")) is not None:
            tensors[name] = narrow
    for name in MASKS:
        if name in tensors and tensors[name].dtype.name in (*INTEGERS, "bool"):
            tensors[name] = as_bool(name, tensors[name])
