"""A request inside the engine. Its work is a coroutine that yields what it waits for, and so never blocks."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from mmap import mmap
from time import monotonic
from typing import Any, Literal, NamedTuple, TypeVar

from attnd.errors import ServiceError
from attnd.ipc import request_flags
from attnd.ipc.arena import TensorRef
from attnd.ipc.channel import WorkerConnection
from attnd.ipc.messages import EngineRequest
from attnd_kernels.appends import Append
from attnd_kernels.backends.base import Job

T = TypeVar("T")


class Arrival(NamedTuple):
    sent_at: int  # on the clock that the workers share, so that requests on one cache keep their order
    request: EngineRequest
    worker: WorkerConnection
    tenant: int


class Launch(NamedTuple):
    """Yield it to run a short job in a batch, after its appends.

    The task resumes with `LaunchTimes`, or with None if the round ran out of time before the job's launch.
    """

    job: Job
    appends: Sequence[Append]
    seconds: float  # an estimate, with the transfers
    copy_out: Callable[[], None] | None  # starts the copies of its outputs, which the batch waits for too


class LaunchTimes(NamedTuple):
    """Of a whole batch."""

    kernel_seconds: float
    copy_seconds: float


class WaitUntil(NamedTuple):
    is_true: Callable[[], bool]


class Enqueue(NamedTuple):
    """Yield it before costly work, to wait for a turn. Shorter work tends to go first."""

    seconds: float  # an estimate


PAUSE = None  # yield it often during long work: the scheduler may run other requests here

# A task that yields a future resumes with its result.
TaskCoroutine = Generator[Launch | Enqueue | WaitUntil | Future[Any] | None, Any, T]


class Computed(NamedTuple):
    """What the coroutine of an attention or a merge returns."""

    transfer_seconds: float
    kernel_seconds: float
    backend: str  # empty for a merge
    flops: int
    path: Literal["general", "replay"] = "general"


@dataclass(slots=True, eq=False)
class Task:
    request: EngineRequest
    worker: WorkerConnection
    tenant: int
    number: int  # in the order of arrival
    coroutine: TaskCoroutine[Any] | None = None
    estimated_seconds: float = 0
    spent_seconds: float = 0
    blockers: int = 0  # how many of its caches an earlier task is queued on
    is_retry: bool = False  # it failed in a batch, and has started again alone
    resize: Future[dict[str, TensorRef]] | None = None  # the worker's reply to `ResizeOutputs`


def sleep(seconds: float) -> WaitUntil:
    until = monotonic() + seconds
    return WaitUntil(lambda: monotonic() >= until)


def cancelled() -> ServiceError:
    return ServiceError("timed_out", "the request was dropped, since nobody waited for it")


def commit_or_raise(memory: mmap, flags: int) -> None:
    """Call it before a cache or a client's memory changes: neither may once the client has had an error."""
    if not (memory[flags + request_flags.COMMITTING] or request_flags.try_commit(memory, flags)):
        raise cancelled()
