"""Settles, across processes and with no wait, whether a caller gives up or its change to a cache stands.

Each side sets its own flag and then reads the other's, so at least one sees both. If the engine does, it
undoes the change. If the worker does, it waits for the engine's answer. An error is thus never the
answer to a change that was made.
"""

from mmap import mmap
from threading import Lock

from attnd.engine.messages import ABANDONED, COMMITTING, REQUEST_ID

_lock = Lock()


def issue(memory: mmap, ticket: int, request_id: bytes) -> None:
    content = bytes(REQUEST_ID) + request_id + b"\0"
    memory[ticket : ticket + len(content)] = content


def request_id(memory: mmap, ticket: int) -> bytes:
    return memory[ticket + REQUEST_ID : memory.find(b"\0", ticket + REQUEST_ID)]


def abandon(memory: mmap, ticket: int) -> bool:
    """Whether the order is sure to change nothing."""
    memory[ticket + ABANDONED] = 1
    fence()
    return not memory[ticket + COMMITTING]


def commit(memory: mmap, ticket: int) -> bool:
    """Whether the order may make its change."""
    memory[ticket + COMMITTING] = 1
    fence()
    return not memory[ticket + ABANDONED]


def fence() -> None:
    """A processor may let a read pass a write, but not a lock's release and its next taking."""
    with _lock:
        pass
    with _lock:
        pass
