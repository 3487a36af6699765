"""The calls that send tensors: attention, merge, and the upload of resident tensors."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

import numpy as np

from attnd.client.errors import InvalidRequest, RefNotFound
from attnd.client.io_drivers import IoCall
from attnd.client.options import Options, as_text, dtype_name, require_flag
from attnd.client.positions import AppendLock
from attnd.client.response import HttpResponse
from attnd.client.tensors import Resident, Tensor, as_array, decode, deliver, device_of, dtype_of, encode
from attnd.client.transport import HttpRequest, Transport
from attnd.wire.safetensors import MEDIA_TYPE
from attnd.wire.tensor_ids import describe
from attnd.wire.tensors import FLOATS, Array

BINARY = f"content-type: {MEDIA_TYPE}\r\n"

_NOT_FLOATS = ("mask_values", "key_ranges", "block_mask", "key_indices", "token_positions")
_EXTRAS = ("bias_values", "alibi_slopes", "sink_logits", *_NOT_FLOATS)
_KNOWN = {*Options.__annotations__, "return_lse", "return_probs"}


def attention(transport: Transport, q: Tensor, k: Tensor, v: Tensor, given: Mapping[str, Any]) -> IoCall[Any]:
    options = {name: value for name, value in given.items() if value is not None}
    _refuse_common_mistakes(options)
    tensors = {"q": q, "k": k, "v": v} | {name: options.pop(name) for name in _EXTRAS if name in options}
    body, replica = _Body(tensors, options), options.pop("replica", None)
    if "caches" in options:
        new = body.shape_of("k")
        with AppendLock(options, replica, new is not None) as lock:
            response = yield from body.post(transport, "/v1/attention", lock.replica, lock.waits_for_restart)
            results = decode(response, *_outputs(options))
            lock.advance(new)
    else:
        results = decode((yield from body.post(transport, "/v1/attention", replica)), *_outputs(options))
    device = device_of(q)
    return deliver(results[0], device) if len(results) == 1 else tuple(deliver(r, device) for r in results)


def merge(
    transport: Transport, out: Tensor, lse: Tensor, timeout_ms: float | None
) -> IoCall[tuple[Tensor, Tensor]]:
    device = device_of(out[0] if isinstance(out, list | tuple) and out else out)
    options = {} if timeout_ms is None else {"timeout_ms": timeout_ms}
    body = _Body({"out": _stacked("out", out), "lse": _stacked("lse", lse)}, options)
    out, lse = decode((yield from body.post(transport, "/v1/merge", None)), "out", "lse")
    return deliver(out, device), deliver(lse, device)


def upload(transport: Transport, tensor: Tensor, replica: str | None) -> IoCall[Resident]:
    array = as_array("tensor", tensor).copy()  # the user may change the original
    array.flags.writeable = False
    request = HttpRequest("POST", "/v1/tensors", encode({"tensor": array}, {}), replica, BINARY)
    refs = (yield from transport.call(request)).json()["refs"]
    return Resident(refs["tensor"], array.shape, dtype_of(array), array, device_of(tensor))


class _Body:
    """A request's tensors and options. It keeps `options` by reference: `post` sees later changes."""

    def __init__(self, tensors: Mapping[str, Tensor], options: dict[str, Any]) -> None:
        self._options = options
        self._arrays: dict[str, Array] = {}
        self._residents: dict[str, Resident] = {}
        lists = "float32"
        if "dtype" in options:
            lists = options["dtype"] = dtype_name(options["dtype"])
            if lists not in FLOATS:
                raise InvalidRequest(f"dtype is {lists}, but must be one of {', '.join(FLOATS)}")
        scores = "float32"  # of lists added to the scores: as on the server, float64 only if q is
        for name, tensor in tensors.items():
            if isinstance(tensor, Resident):
                self._residents[name] = tensor
            elif tensor is not None:
                dtype = lists if name in ("q", "k", "v", "out") else scores
                self._arrays[name] = array = as_array(name, tensor, None if name in _NOT_FLOATS else dtype)
                if name in ("q", "out") and array.itemsize == 8:
                    scores = "float64"
        if self._residents:
            refs = options.get("refs", {})
            if not isinstance(refs, Mapping):
                raise InvalidRequest(f"refs is a {type(refs).__name__}, but must be a dict of ids by name")
            if both := refs.keys() & self._residents.keys():
                raise InvalidRequest(f"{min(both)} is a resident tensor and is in refs, but may come once")
            options["refs"] = {**refs, **{name: resident.id for name, resident in self._residents.items()}}

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        if name in self._arrays:
            return self._arrays[name].shape
        described = describe(self._options.get("refs", {}).get(name) or "")
        return described[0] if described else None

    def post(
        self, transport: Transport, path: str, replica: str | None, waits_for_restart: bool = False
    ) -> IoCall[HttpResponse]:
        if unknown := self._options.keys() - _KNOWN:
            # Let the server word the error: it knows other libraries' names, and which of ours to suggest.
            query = urlencode(dict.fromkeys(unknown, 1))
            yield from transport.call(HttpRequest("POST", f"{path}?{query}", [b"{}"]))
            raise InvalidRequest(f"{min(unknown)} is not an option that this client knows")
        metadata = {name: as_text(name, value) for name, value in self._options.items()}
        parts = encode(self._arrays, metadata)
        request = HttpRequest("POST", path, parts, replica, BINARY, None, waits_for_restart)
        try:
            return (yield from transport.call(request))
        except RefNotFound as error:
            missing = {
                name: held.array for name, held in self._residents.items() if held.id in (error.ids or ())
            }
            if not missing:
                raise
            if len(missing) < len(self._residents):  # resend to this replica, which has the other residents
                replica = replica or error.replica
        parts = encode(self._arrays | missing, metadata)
        return (yield from transport.call(request._replace(body=parts, replica=replica)))


def _refuse_common_mistakes(options: Mapping[str, Any]) -> None:
    """Mistakes that the server would misread, or could not explain once they are encoded as text."""
    for name in "mask", "bias":
        if getattr(options.get(name), "shape", ()):
            raise InvalidRequest(f"{name} is a tensor, but must be text or a dict: pass it as {name}_values")
    for name in "return_lse", "return_probs":
        if name in options:
            require_flag(name, options[name])


def _outputs(options: Mapping[str, Any]) -> list[str]:
    return ["out", *(name for name in ("lse", "probs") if options.get(f"return_{name}"))]


def _stacked(name: str, parts: Tensor) -> Tensor:
    """Stacks a list of tensors into one. Any other value is taken to be stacked already."""
    if not (isinstance(parts, list | tuple) and parts and hasattr(parts[0], "shape")):
        return parts
    arrays = [as_array(f"{name}[{index}]", part) for index, part in enumerate(parts)]
    for index, array in enumerate(arrays):
        if (array.shape, array.dtype) != (arrays[0].shape, arrays[0].dtype):
            raise InvalidRequest(
                f"{name}[{index}] is {array.dtype} in shape {list(array.shape)}, but must be like {name}[0]: "
                f"{arrays[0].dtype} in shape {list(arrays[0].shape)}"
            )
    return np.stack(arrays)
