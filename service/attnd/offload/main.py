"""An offload process: it calls each function that it is sent, with the arena as the first argument."""

import ctypes
import importlib
import os
import pickle
import platform
import select
import traceback

from attnd.errors import ServiceError
from attnd.ipc.arena import Arena
from attnd.ipc.process import ParentLink

KEPT_BYTES = 256 << 20  # of freed memory, since faulting it in again takes as long as parsing
IDLE_SECONDS = 1.0  # after which that memory goes back to the system

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # for glibc's `mallopt`


def main() -> None:
    parent = ParentLink()
    os.nice(5)  # when cores are short, health checks and small requests go first
    importlib.import_module("attnd.parsing.requests")  # now, not during the first call
    glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
    if glibc:
        glibc.mallopt(_M_MMAP_MAX, 0)
        glibc.mallopt(_M_TRIM_THRESHOLD, KEPT_BYTES)
    poll = select.poll()
    poll.register(parent.socket, select.POLLIN)
    while True:
        for pickled in parent.receive():
            parent.send(pickle.dumps(_call(parent.arena, pickled)))
        if not poll.poll(1000 * IDLE_SECONDS) and glibc:
            glibc.malloc_trim(0)


def _call(arena: Arena, pickled: bytes) -> object:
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
