"""The routes that register, list and unregister shared memory."""

import base64
from functools import partial

from starlette.types import ASGIApp

from attnd.api import options
from attnd.api.exchange import Exchange, endpoint
from attnd.api.oip.schemas import CudaRegionRequest, SystemRegionRequest
from attnd.api.options import Vocabulary
from attnd.api.service import Service
from attnd.engine.commands import (
    CudaRegion,
    ListRegions,
    Region,
    RegionKind,
    Register,
    SystemRegion,
    Unregister,
)
from attnd.errors import invalid
from attnd.settings import Settings
from attnd.wire.oip import MAX_NAME_LENGTH

KINDS: tuple[RegionKind, ...] = "system", "cuda"

_SYSTEM = Vocabulary((), SystemRegionRequest, '{"key": "/tensors", "offset": 0, "byte_size": 4096}')
_CUDA = Vocabulary((), CudaRegionRequest, '{"raw_handle": {"b64": ...}, "device_id": 0, "byte_size": 4096}')


def allowed_kinds(settings: Settings) -> list[RegionKind]:
    return [kind for kind in KINDS if settings.shared_memory in (kind, "all")]


def routes(service: Service) -> dict[str, dict[str, ASGIApp]]:
    """Only registering needs the flag: Triton's examples begin by unregistering all of both kinds."""
    found = {}
    for kind in KINDS:
        every, one = f"/v2/{kind}sharedmemory", f"/v2/{kind}sharedmemory/region/{{id}}"
        found[f"{one}/register"] = {"POST": endpoint(service, partial(_register, kind))}
        for path in every, one:
            found[f"{path}/status"] = {"GET": endpoint(service, partial(_describe, kind))}
            found[f"{path}/unregister"] = {"POST": endpoint(service, partial(_unregister, kind))}
    return found


async def _register(kind: RegionKind, exchange: Exchange) -> None:
    settings, name = exchange.service.settings, exchange.path_id
    if kind not in allowed_kinds(settings):
        raise invalid(
            f"the region is {kind} memory, but --shared-memory is {settings.shared_memory}: "
            f"start the server with --shared-memory {kind} or all"
        )
    if len(name) > MAX_NAME_LENGTH:
        raise invalid(f"the region's name has {len(name)} characters, but may have {MAX_NAME_LENGTH}")
    region: Region
    if kind == "system":
        system = await exchange.fields(_SYSTEM)
        region = SystemRegion(name, system.key, system.offset or 0, system.byte_size)
    else:
        cuda = await exchange.fields(_CUDA)
        region = CudaRegion(name, base64.b64decode(cuda.raw_handle.b64), cuda.device_id, cuda.byte_size)
    await exchange.ask(Register(region))
    await exchange.answer(200)


async def _describe(kind: RegionKind, exchange: Exchange) -> None:
    await exchange.fields(options.NOTHING)
    regions: list[Region] = await exchange.ask(ListRegions(kind, _name(exchange)))
    await exchange.answer(200, [{n: v for n, v in r._asdict().items() if n != "handle"} for r in regions])


async def _unregister(kind: RegionKind, exchange: Exchange) -> None:
    await exchange.fields(options.NOTHING)
    await exchange.ask(Unregister(kind, _name(exchange)))
    await exchange.answer(200)


def _name(exchange: Exchange) -> str | None:
    return exchange.path_id if "path_params" in exchange.scope else None
