"""Health, and what the server and its one model say of themselves."""

from typing import get_args

from fastapi import APIRouter

from attnd import __version__
from attnd.api import openapi
from attnd.api.oip.schemas import ModelMetadata, ServerMetadata, TensorMetadata
from attnd.api.routes.dependencies import State
from attnd.ipc.commands import RegionKind
from attnd.parsing.schemas import Health
from attnd.settings import Settings
from attnd.wire.oip import MODEL, VERSION

PLATFORM = "attnd"
TAG = "Open Inference Protocol"
MODEL_PATHS = f"/v2/models/{MODEL}", f"/v2/models/{MODEL}/versions/{VERSION}"
ONE_MODEL = f"the one model is {MODEL}, in version {VERSION}, and /docs lists its routes"

router = APIRouter(tags=[TAG])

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


@router.get("/v2")
async def server_metadata(state: State) -> ServerMetadata:
    """The server's name, version and extensions."""
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    extensions += [f"{kind}_shared_memory" for kind in allowed_kinds(state.settings)]
    return ServerMetadata(name=PLATFORM, version=__version__, extensions=extensions)


@router.get("/v2/health/live", openapi_extra=openapi.NO_KEY)
async def server_live() -> Health:
    """As /health/live."""
    return Health()


async def server_ready(state: State) -> Health:
    """As /health/ready."""
    state.require_ready()
    return Health()


@router.post("/v2/repository/index")
async def repository_index(state: State) -> list[dict[str, str]]:
    """The one model, which is never loaded or unloaded."""
    readiness = "READY" if state.admission.shared.takes_new_work() else "UNAVAILABLE"
    return [{"name": MODEL, "version": VERSION, "state": readiness}]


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


def allowed_kinds(settings: Settings) -> list[RegionKind]:
    return [kind for kind in get_args(RegionKind) if settings.shared_memory in (kind, "all")]


for _path in "/v2/health", *MODEL_PATHS:
    router.get(f"{_path}/ready", responses=openapi.errors("unavailable"), openapi_extra=openapi.NO_KEY)(
        server_ready
    )
for _path in MODEL_PATHS:
    router.get(_path)(model_metadata)
    router.get(f"{_path}/config")(model_config)
