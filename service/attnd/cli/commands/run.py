"""`attnd run`: computes a file, in this process or on a server."""

import signal
import sys
from pathlib import Path
from typing import Any

from attnd.cli.commands.files import OUTPUT_NAMES, SERVER_OPTIONS, FileRequest, pieces, read
from attnd.cli.commands.saving import save
from attnd.cli.invocation import OK, Failure
from attnd.client import AttndError, Client
from attnd.client.tensors import to_numpy, to_torch
from attnd.errors import invalid
from attnd.wire.tensors import Array

_OTHER_FORMATS = (".json", ".npy", ".npz", ".pt", ".pth")
_BAD_INPUT_STATUSES = (400, 404, 409, 413, 421, 422)


def main(
    files: list[str],
    output: Path,
    outputs_only: bool = False,
    device: str | None = None,
    backend: str | None = None,
    url: str | None = None,
    api_key: str | None = None,
    **flags: object,
) -> int:
    if output.suffix.lower() in _OTHER_FORMATS or str(output) == "-":
        raise invalid(f"--output is {output}, but must name a safetensors file, such as out.safetensors")
    if url and (device or backend):
        raise invalid(
            f"--{'device' if device else 'backend'} came, but with --url the server chooses: drop one"
        )
    if api_key and not url:
        raise invalid("--api-key came, but means nothing without --url")
    request = read(files, flags)
    results, where = _on_server(request, url, api_key) if url else _in_process(request, device, backend)

    names = [name for name in OUTPUT_NAMES if name == "out" or request.options.get(f"return_{name}")]
    outputs = dict(zip(names, results, strict=True))
    options = dict.fromkeys(sorted(request.cleared)) | request.options
    options.pop("timeout_ms", None)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to remove the temp file
    save(output, pieces(outputs if outputs_only else request.inputs | outputs, options))
    made = ", ".join(f"{name} {array.dtype.name} {list(array.shape)}" for name, array in outputs.items())
    print(f"{output}: {made}, computed on {where}", file=sys.stderr)
    return OK


def _in_process(request: FileRequest, device: str | None, backend: str | None) -> tuple[list[Array], str]:
    for name in SERVER_OPTIONS:
        if name in request.options:
            raise invalid(f"{name} came, but needs a server: give --url, or drop it")
    request.problem()  # bad input is refused before the seconds that torch takes to load

    import attnd_kernels
    from attnd.device import open_device
    from attnd_kernels.eager import dispatcher_for

    place = open_device(device or "auto")
    tensors: dict[str, Any] = {name: to_torch(array).to(place) for name, array in request.inputs.items()}
    results = attnd_kernels.attention(**tensors, **request.local_options(), backend=backend)
    dispatcher = dispatcher_for(place)
    if dispatcher.fallback:
        print(f"attnd run: {dispatcher.fallback}", file=sys.stderr)
    return [to_numpy(tensor) for tensor in _listed(results)], str(dispatcher.device_for(request.problem()))


def _on_server(request: FileRequest, url: str, api_key: str | None) -> tuple[list[Array], str]:
    arguments: dict[str, Any] = {"q": None} | request.inputs | request.options
    try:
        with Client(url, api_key=api_key) as client:
            if "caches" in arguments:
                arguments["caches"] = [client.cache(cache_id) for cache_id in request.options["caches"]]
            return _listed(client.attention(**arguments)), url
    except AttndError as error:
        if error.status == 401:
            raise invalid(f"{url} needs its API key: give it as --api-key or ATTND_API_KEY") from None
        if isinstance(error, ValueError) or error.status in _BAD_INPUT_STATUSES:
            raise invalid(str(error)) from None
        raise Failure(str(error)) from None


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]
