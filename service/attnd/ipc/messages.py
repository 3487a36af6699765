"""The messages between an HTTP worker and the engine. Tensors stay in the arena, and only offsets travel.

A request is identified by `flags`, the offset of its `request_flags`. The engine replies to each with exactly
one `BatchFinished`, `CommandDone` or `RequestFailed`. A worker sends lists of `(time, tenant's id, message)`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from attnd.errors import ServiceError
from attnd.ipc.arena import TensorRef
from attnd.ipc.commands import CacheCommand, Command, Outcome
from attnd_kernels.spec.cached import CachedProblem
from attnd_kernels.spec.problem import Problem, TensorInfo

# The ids of resident tensors, by the name of the input that each stands for. If that input was sent too, the
# engine makes it resident under that id.
Refs = Mapping[str, str]

MAX_TEMPLATE_BYTES = 64 << 10  # neither side keeps a template that is larger when pickled


class RegionRef(NamedTuple):
    """A row-major tensor in a region of shared memory that a client has registered."""

    region: str
    offset: int
    size: int  # bytes; an output may fill fewer
    shape: tuple[int, ...]
    dtype: str


class RegionTensors(NamedTuple):
    """A request's tensors that are in the client's memory, and not in the arena."""

    inputs: dict[str, RegionRef]
    outputs: dict[str, RegionRef]


class Template(NamedTuple):
    """What to compute, less all that changes from one decode step to the next. Like a prepared statement."""

    problem: Problem | CachedProblem | None  # None for a merge
    inputs: dict[str, TensorInfo]  # in one block of the arena, so that one copy takes them to the device
    outputs: dict[str, TensorInfo]  # in the arena. Over caches, the engine may find that a shape differs.
    refs: Refs
    regions: RegionTensors | None

    @property
    def is_reusable(self) -> bool:
        """Whether it is worth keeping. Decode steps repeat, and so do requests wholly in shared memory."""
        in_regions = self.regions is not None and not (self.inputs or self.outputs or self.refs)
        return in_regions or isinstance(self.problem, CachedProblem)


class InvokeTemplate(NamedTuple):
    """Asks for attention or a merge. It travels as a bare tuple, which pickles several times as fast."""

    flags: int
    template: bytes  # a pickled `Template`, and its key in the engine's cache
    offsets: list[int]  # in the arena: of the template's inputs, then of its outputs
    caches: Sequence[str] = ()  # all different
    layer: int = 0
    positions: list[int] | None = None  # the length that the client expects each cache to have
    max_work: int = 0  # --max-flops, for caches and sparse masks, whose work only the engine can count


class RunCommand(NamedTuple):
    flags: int
    command: Command

    @property
    def caches(self) -> Sequence[str]:
        """The ids of the caches that this request must queue on."""
        return [self.command.id] if isinstance(self.command, CacheCommand) else ()


EngineRequest = InvokeTemplate | RunCommand


class ResizeOutputs(NamedTuple):
    """From the engine: the caches give the outputs other shapes than the template has."""

    flags: int
    outputs: dict[str, TensorInfo]


class OutputsResized(NamedTuple):
    flags: int
    outputs: dict[str, TensorRef] | ServiceError


class BatchFinished(NamedTuple):
    """One batch has run, and these requests' outputs are in the arena. It too travels as a bare tuple."""

    transfer_seconds: dict[int, float]  # by `flags`
    kernel_seconds: float


class CommandDone(NamedTuple):
    flags: int
    outcome: Outcome


class RequestFailed(NamedTuple):
    flags: int
    error: ServiceError


Reply = BatchFinished | CommandDone | RequestFailed | ResizeOutputs
