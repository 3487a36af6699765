"""One process of the codec pool: it calls what it is sent, on the arena."""

import importlib
import traceback

from attnd.engine.child import Parent
from attnd.errors import ServiceError


def main() -> None:
    parent = Parent()
    for module in ("attnd.api.decode", "attnd.api.encode"):
        importlib.import_module(module)  # now, not during the first call
    while True:
        for function, args, kwargs in parent.receive():
            try:
                parent.send(function(parent.arena, *args, **kwargs))
            except ServiceError as error:
                parent.send(error)
            except MemoryError:
                parent.send(ServiceError("overloaded", "no memory is left for this JSON: try safetensors"))
            except Exception:
                parent.send(RuntimeError(traceback.format_exc()))


if __name__ == "__main__":
    main()
