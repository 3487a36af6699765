"""Health, and what the server and its one model say of themselves."""

from fastapi import APIRouter

from attnd import __version__
from attnd.api import oip, openapi
from attnd.api.oip.regions import allowed_kinds
from attnd.api.oip.schemas import ModelMetadata, ServerMetadata, TensorMetadata
from attnd.api.schemas import Health
from attnd.api.service import Service
from attnd.wire.oip import MODEL, VERSION

PLATFORM = "attnd"

# The protocol can state only one datatype and rank for a tensor, so these are the usual ones.
_INPUTS = {
    "q": ("FP32", 4),
    "k": ("FP32", 4),
    "v": ("FP32", 4),
    "bias_values": ("FP32", 4),
    "alibi_slopes": ("FP32", 1),
    "mask_values": ("BOOL", 4),
    "sink_logits": ("FP32", 1),
    "q_lens": ("INT64", 1),
    "kv_lens": ("INT64", 1),
}
_OUTPUTS = {"out": ("FP32", 4), "lse": ("FP32", 3), "probs": ("FP32", 4)}


def create_router(service: Service) -> APIRouter:
    router = APIRouter(tags=[openapi.OIP_TAG])

    @router.get("/v2")
    async def server_metadata() -> ServerMetadata:
        """The server's name, version and extensions."""
        extensions = ["binary_tensor_data", "model_configuration", "parameters"]
        extensions += [f"{kind}_shared_memory" for kind in allowed_kinds(service.settings)]
        return ServerMetadata(name=PLATFORM, version=__version__, extensions=extensions)

    @router.get(oip.LIVE_PATH)
    async def server_live() -> Health:
        """As /health/live."""
        return Health()

    async def server_ready() -> Health:
        """As /health/ready."""
        service.require_ready()
        return Health()

    @router.post("/v2/repository/index")
    async def repository_index() -> list[dict[str, str]]:
        """The one model, which is never loaded or unloaded."""
        state = "READY" if service.queue.board.takes_new_work() else "UNAVAILABLE"
        return [{"name": MODEL, "version": VERSION, "state": state}]

    for path in oip.READY_PATHS:
        router.add_api_route(path, server_ready, openapi_extra=openapi.errors("unavailable"))
    for path in oip.MODEL_PATHS:
        router.add_api_route(path, model_metadata)
        router.add_api_route(f"{path}/config", model_config)
    return router


async def model_metadata() -> ModelMetadata:
    """Each tensor's usual datatype and rank. All those of /v1/attention work."""
    inputs, outputs = (
        [TensorMetadata(name=name, datatype=kind, shape=[-1] * rank) for name, (kind, rank) in each.items()]
        for each in (_INPUTS, _OUTPUTS)
    )
    return ModelMetadata(name=MODEL, versions=[VERSION], platform=PLATFORM, inputs=inputs, outputs=outputs)


async def model_config() -> openapi.Json:
    """The same as a Triton model's configuration. The server batches by itself, so max_batch_size is 0."""
    inputs, outputs = (
        [
            {"name": name, "data_type": f"TYPE_{kind}", "dims": [-1] * rank}
            for name, (kind, rank) in each.items()
        ]
        for each in (_INPUTS, _OUTPUTS)
    )
    return {
        "name": MODEL,
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": 0,
        "input": [tensor | {"optional": tensor["name"] not in ("q", "k", "v")} for tensor in inputs],
        "output": outputs,
    }
