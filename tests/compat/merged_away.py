"""Released classes and functions that were never public, and whose work is now done elsewhere.

Every other released class and function is still found under its old name. Nothing public may stand here.
"""

# A released module's name, and the names that it no longer has. The module itself still imports.
MERGED_AWAY: dict[str, list[str]] = {
    "attnd_kernels.backends.gpu.job": ["Packed"],
    # Into the one pipeline, and FastAPI's routers.
    "attnd.api.computing": ["result_for"],
    "attnd.api.exchange": ["endpoint"],
    "attnd.api.gateway": ["internal_error"],
    "attnd.api.oip.metadata": ["create_router", "model_config", "model_metadata"],
    "attnd.api.oip.paths": ["describe"],
    "attnd.api.oip.regions": ["routes"],
    "attnd.api.openapi": ["operation"],
    "attnd.api.pages": ["create_router"],
    "attnd.api.tiles": ["create_router"],
    # Into `open_body`, which inflates such a body.
    "attnd.api.body": ["refuse_compressed"],
    # Into the one message, `InvokeTemplate`.
    "attnd.api.decode": ["Step"],
    "attnd.engine.flat": ["caches_of", "flatten", "unflatten"],
    "attnd.engine.messages": ["CacheOrder", "MergeOrder", "Order", "SharedOrder"],
    # Into the one place that used each.
    "attnd.api.codecs": ["unpack"],
    "attnd.api.warm_heap": ["WarmHeap"],
    "attnd.engine.frames": ["take_messages"],
    "attnd.engine.probe": ["build", "verify"],
}

# The one exception among the members of a public class. Its argument was a tuple that only `flatten` made.
MERGED_AWAY_MEMBERS = ["attnd.engine.supervisor:Engine.submit_flat"]
