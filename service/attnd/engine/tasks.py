"""An order under way. Its work is a generator, which yields what it must wait for and so never blocks."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from mmap import mmap
from typing import Any, NamedTuple, TypeVar

from attnd.engine import tickets
from attnd.engine.arena import Slot
from attnd.engine.messages import AnyOrder
from attnd.engine.peers import Peer
from attnd.errors import ServiceError
from attnd_kernels.appends import Append
from attnd_kernels.backends.base import Job

T = TypeVar("T")


class Launch(NamedTuple):
    """Runs a short job in a batch, after its appends. The task goes on with `Ran`."""

    job: Job
    appends: Sequence[Append]
    seconds: float  # an estimate, with the transfers
    then: Callable[[], None] | None  # starts the copies of its outputs, which the batch waits for too


class Ran(NamedTuple):
    kernel_seconds: float
    copy_seconds: float  # of the whole batch


class Until(NamedTuple):
    is_true: Callable[[], bool]


PAUSE = None  # ends a piece of long work: the short orders go first

# A task that yields a future goes on with its result.
Steps = Generator[Launch | Until | Future[Any] | None, Any, T]


class Computed(NamedTuple):
    transfer_seconds: float
    kernel_seconds: float
    backend: str
    flops: int


@dataclass(slots=True, eq=False)
class Task:
    order: AnyOrder
    peer: Peer  # that it came from
    caches: Sequence[str]
    steps: Steps[Any] | None = None
    ahead: int = 0  # its caches for which an earlier task waits or runs
    alone: bool = False  # it failed in company, and has started again
    room: Future[dict[str, Slot]] | None = None


def dropped() -> ServiceError:
    return ServiceError("timed_out", "the request was dropped, since nobody waited for it")


def commit(memory: mmap, ticket: int) -> None:
    """Before a cache or a caller's memory changes: neither may, once the caller has had an error."""
    if not tickets.commit(memory, ticket):
        raise dropped()
