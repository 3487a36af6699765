"""The Open Inference Protocol under /v2, as KServe and NVIDIA's Triton clients speak it."""

from attnd.wire.oip import MODEL, VERSION

MODEL_PATHS = f"/v2/models/{MODEL}", f"/v2/models/{MODEL}/versions/{VERSION}"
LIVE_PATH = "/v2/health/live"
READY_PATHS = "/v2/health/ready", *(f"{path}/ready" for path in MODEL_PATHS)
HEALTH_PATHS = LIVE_PATH, *READY_PATHS
INFER_PATHS = tuple(f"{path}/infer" for path in MODEL_PATHS)
ONE_MODEL = f"the one model is {MODEL}, in version {VERSION}, and /docs lists its routes"
