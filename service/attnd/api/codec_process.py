"""One process of the codec pool: it calls what it is sent, on the arena."""

import importlib
import os
import pickle
import traceback

from attnd.engine.arena import Arena
from attnd.engine.child import Parent
from attnd.errors import ServiceError


def main() -> None:
    parent = Parent()
    os.nice(5)  # when cores are short, health checks and small requests go first
    for module in ("attnd.api.decode", "attnd.api.encode"):
        importlib.import_module(module)  # now, not during the first call
    while True:
        for pickled in parent.receive():
            parent.send(pickle.dumps(_outcome(parent.arena, pickled)))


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
