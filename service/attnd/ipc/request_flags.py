"""A request's flags: bytes in the arena that either side can read while the other is busy or dead.

They settle the race between a timeout and an append, with no wait. Each side sets its own flag and then reads
the other's, so at least one sees both. If the engine does, it aborts the change. If the worker does, it waits
for the engine's result. So a client never gets an error for a change that was made.
"""

from collections.abc import Sequence
from mmap import mmap
from threading import Lock

CANCELLED = 0  # set by the worker: the client has left or timed out
LAUNCHED = 1  # set by the engine before the launch: if it then dies, the response is a 500 and not a 503
COMMITTING = 2  # set by the engine before it changes a cache or a client's memory
_REQUEST_ID = 3  # text up to a zero byte, for the engine's log
FLAGS_BYTES = 256

_lock = Lock()


def reset(memory: mmap, flags: int, request_id: bytes) -> None:
    content = bytes(_REQUEST_ID) + request_id + b"\0"
    memory[flags : flags + len(content)] = content


def request_id(memory: mmap, flags: int) -> bytes:
    return memory[flags + _REQUEST_ID : memory.find(b"\0", flags + _REQUEST_ID)]


def try_cancel(memory: mmap, flags: int) -> bool:
    """The worker's side. True means that the request will change nothing."""
    memory[flags + CANCELLED] = 1
    fence()
    return not memory[flags + COMMITTING]


def try_commit(memory: mmap, flags: int) -> bool:
    """The engine's side. True means that the request may make its change."""
    memory[flags + COMMITTING] = 1
    fence()
    return not memory[flags + CANCELLED]


def try_commit_each(memory: mmap, all_flags: Sequence[int]) -> list[bool]:
    """As `try_commit`, with one fence for a whole batch."""
    for flags in all_flags:
        memory[flags + COMMITTING] = 1
    fence()
    return [not memory[flags + CANCELLED] for flags in all_flags]


def fence() -> None:
    """A store-load memory fence, which Python lacks: no read passes a lock's release and next acquire."""
    with _lock:
        pass
    with _lock:
        pass
