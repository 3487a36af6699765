"""One process of the codec pool: it calls what it is sent, on the arena."""

import importlib
import os
import pickle
import select
import traceback

from attnd.api.warm_heap import IDLE_SECONDS, WarmHeap
from attnd.engine.arena import Arena
from attnd.engine.child import Parent
from attnd.errors import ServiceError


def main() -> None:
    parent = Parent()
    os.nice(5)  # when cores are short, health checks and small requests go first
    for module in ("attnd.api.decode", "attnd.api.encode"):
        importlib.import_module(module)  # now, not during the first call
    heap = WarmHeap()
    while True:
        for pickled in parent.receive():
            parent.send(pickle.dumps(_outcome(parent.arena, pickled)))
        if not select.select([parent.socket], [], [], IDLE_SECONDS)[0]:
            heap.cool()


def _outcome(arena: Arena, pickled: bytes) -> object:
    function, args, kwargs = pickle.loads(pickled)
    try:
        return function(arena, *args, **kwargs)
    except ServiceError as error:
        return error
    except MemoryError:
        return ServiceError("overloaded", "no memory is left for this JSON: try safetensors")
    except Exception:
        return RuntimeError(traceback.format_exc())


if __name__ == "__main__":
    main()
