"""Registering, listing and unregistering shared memory."""

import base64
from functools import partial

from fastapi import Request, Response
from pydantic import BaseModel

from attnd.api import openapi
from attnd.api.oip.metadata import TAG, allowed_kinds
from attnd.api.oip.schemas import CudaRegionRequest, RegionList, SystemRegionRequest
from attnd.api.routes.dependencies import Engine, EngineSession, engine_router, read_fields
from attnd.errors import invalid
from attnd.ipc.commands import CudaRegion, ListRegions, Region, RegionKind, Register, SystemRegion, Unregister
from attnd.parsing import options
from attnd.parsing.options import RouteSchema
from attnd.wire.oip import MAX_NAME_LENGTH

_SYSTEM = RouteSchema((), SystemRegionRequest, '{"key": "/tensors", "offset": 0, "byte_size": 4096}')
_CUDA = RouteSchema((), CudaRegionRequest, '{"raw_handle": {"b64": ...}, "device_id": 0, "byte_size": 4096}')

router = engine_router(tags=[TAG])


def _add_routes(kind: RegionKind, model: type[BaseModel]) -> None:
    """Only registering needs the flag: Triton's examples begin by unregistering all of both kinds."""
    every, one = f"/v2/{kind}sharedmemory", f"/v2/{kind}sharedmemory/region/{{id}}"
    missing = openapi.errors("not_found")
    get = partial(router.get, responses=missing, response_model_exclude_none=True)
    post = partial(router.post, responses=missing, response_class=Response)

    @post(
        f"{one}/register",
        name=f"register_a_{kind}_region",
        description=f"Needs --shared-memory {kind} or all.",
        responses=missing | openapi.errors("cache_full"),
        openapi_extra=openapi.request(model),
    )
    async def register(request: Request, engine: Engine, id: str) -> None:
        await engine.ask(Register(await _read_region(request, engine, kind, id)))

    @get(f"{one}/status", name=f"describe_a_{kind}_region")
    async def describe(request: Request, engine: Engine, id: str) -> RegionList:
        """A list, even of one. An engine restart loses the regions."""
        await read_fields(request, engine, options.NOTHING)
        regions: list[Region] = await engine.ask(ListRegions(kind, id or None))
        return RegionList.model_validate([region._asdict() for region in regions])

    @post(f"{one}/unregister", name=f"unregister_a_{kind}_region")
    async def unregister(request: Request, engine: Engine, id: str) -> None:
        """Responds once no request uses the memory."""
        await read_fields(request, engine, options.NOTHING)
        await engine.ask(Unregister(kind, id or None))

    @get(f"{every}/status", name=f"describe_all_{kind}_regions", description=describe.__doc__)
    async def describe_all(request: Request, engine: Engine) -> RegionList:
        return await describe(request, engine, "")

    @post(f"{every}/unregister", name=f"unregister_all_{kind}_regions", description=unregister.__doc__)
    async def unregister_all(request: Request, engine: Engine) -> None:
        await unregister(request, engine, "")


async def _read_region(request: Request, engine: EngineSession, kind: RegionKind, name: str) -> Region:
    settings = engine.state.settings
    if kind not in allowed_kinds(settings):
        raise invalid(
            f"the region is {kind} memory, but --shared-memory is {settings.shared_memory}: "
            f"start the server with --shared-memory {kind} or all"
        )
    if not (tenant := engine.lease.tenant).shared_memory:
        raise invalid(f"the tenant {tenant.name} may not register regions: it needs shared_memory = true")
    if len(name) > MAX_NAME_LENGTH:
        raise invalid(f"the region's name has {len(name)} characters, but may have {MAX_NAME_LENGTH}")
    if kind == "system":
        system = await read_fields(request, engine, _SYSTEM)
        return SystemRegion(name, system.key, system.offset or 0, system.byte_size)
    cuda = await read_fields(request, engine, _CUDA)
    return CudaRegion(name, base64.b64decode(cuda.raw_handle.b64), cuda.device_id, cuda.byte_size)


_add_routes("system", SystemRegionRequest)
_add_routes("cuda", CudaRegionRequest)
