"""Health, and what the server and its one model say of themselves."""

from functools import partial
from typing import get_args

from fastapi import APIRouter

from attnd import __version__
from attnd.api import openapi
from attnd.api.oip.schemas import (
    ModelMetadata,
    ServerMetadata,
    TensorMetadata,
)
from attnd.api.routes.dependencies import State
from attnd.api.routes.health import LIVENESS, READINESS
from attnd.ipc.commands import RegionKind
from attnd.parsing.schemas import Health
from attnd.settings import Settings
from attnd.wire.oip import MODEL, VERSION

PLATFORM = "attnd"
TAG = "Open Inference Protocol"
MODEL_PATHS = f"/v2/models/{MODEL}", f"/v2/models/{MODEL}/versions/{VERSION}"
ONE_MODEL = f"the one model is {MODEL}, in version {VERSION}, and /docs lists its routes"

# The same model, with metadata that lists only q, k, v and out, in one datatype. perf_analyzer needs that:
# it fills every input that is listed, and asks for every output.
_ALIASES = {f"{MODEL}_{datatype.lower()}": datatype for datatype in ("FP16", "BF16", "FP32")}
ALIAS_PATHS = {path.replace(MODEL, alias): alias for alias in _ALIASES for path in MODEL_PATHS}

Tensors = dict[str, tuple[str, int]]  # each one's datatype and rank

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
    "key_ranges": ("INT32", 5),
    "block_mask": ("BOOL", 4),
    "key_indices": ("INT32", 4),
    "token_positions": ("INT32", 2),
}
_OUTPUTS = {"out": ("FP32", 4), "lse": ("FP32", 3), "probs": ("FP32", 4)}


@router.get("/v2")
async def server_metadata(state: State) -> ServerMetadata:
    """The server's name, version and extensions."""
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    extensions += [f"{kind}_shared_memory" for kind in allowed_kinds(state.settings)]
    return ServerMetadata(name=PLATFORM, version=__version__, extensions=extensions)


@router.get("/v2/health/live", **LIVENESS)
async def server_live() -> Health:
    """As /health/live."""
    return Health(live=True)


@router.get("/v2/health/ready", **READINESS)
async def server_ready(state: State) -> Health:
    """As /health/ready."""
    state.require_ready()
    return Health(ready=True)


@router.post("/v2/repository/index")
async def repository_index(state: State) -> list[dict[str, str]]:
    """The one model, which is never loaded or unloaded."""
    readiness = "READY" if state.admission.shared.takes_new_work() else "UNAVAILABLE"
    return [{"name": MODEL, "version": VERSION, "state": readiness}]


def allowed_kinds(settings: Settings) -> list[RegionKind]:
    return [kind for kind in get_args(RegionKind) if settings.shared_memory in (kind, "all")]


def _add_model(path: str, name: str, inputs: Tensors, outputs: Tensors) -> None:
    get = partial(router.get, include_in_schema=name == MODEL)

    @get(f"{path}/ready", name="server_ready", **READINESS)  # the name is part of its operationId
    async def model_ready(state: State) -> Health:
        """As /health/ready."""
        state.require_ready()
        return Health(name=name, ready=True)

    @get(path)
    async def model_metadata() -> ModelMetadata:
        """Each tensor's usual datatype and rank. All those of /v1/attention work."""
        taken, given = (
            [TensorMetadata(name=key, datatype=kind, shape=[-1] * rank) for key, (kind, rank) in each.items()]
            for each in (inputs, outputs)
        )
        return ModelMetadata(name=name, versions=[VERSION], platform=PLATFORM, inputs=taken, outputs=given)

    @get(f"{path}/config")
    async def model_config() -> openapi.Json:
        """The same as a Triton model's configuration. The server batches by itself: max_batch_size is 0."""
        taken, given = (
            [
                {"name": key, "data_type": f"TYPE_{kind}", "dims": [-1] * rank}
                for key, (kind, rank) in each.items()
            ]
            for each in (inputs, outputs)
        )
        return {
            "name": name,
            "platform": PLATFORM,
            "backend": PLATFORM,
            "max_batch_size": 0,
            "input": [tensor | {"optional": tensor["name"] not in ("q", "k", "v")} for tensor in taken],
            "output": given,
        }


for _path in MODEL_PATHS:
    _add_model(_path, MODEL, _INPUTS, _OUTPUTS)
for _path, _alias in ALIAS_PATHS.items():
    _add_model(_path, _alias, dict.fromkeys("qkv", (_ALIASES[_alias], 4)), {"out": (_ALIASES[_alias], 4)})
