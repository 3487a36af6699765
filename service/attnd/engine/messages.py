"""What an HTTP worker and the engine say to each other. Tensors are named by their place in the arena.

The engine answers each order with exactly one `Finished`, `Done` or `Failed`.
"""

from collections.abc import Mapping
from typing import NamedTuple

from attnd.engine.arena import Slot
from attnd.engine.commands import Command, Outcome
from attnd.errors import ServiceError
from attnd_kernels.spec.problem import Problem, TensorInfo

# A ticket is some flags in the arena, so that they can be read while the other side is busy or dead.
ABANDONED = 0  # set by the worker: nobody waits for the answer
LAUNCHED = 1  # set by the engine just before the launch
COMMITTING = 2  # set by the engine just before it changes a cache; see `tickets`
REQUEST_ID = 3  # after the flags, and ended by a 0: for the engine's log
TICKET_BYTES = 256

# Resident tensors' ids, by the name that each stands in for. One that is among the inputs too is kept.
Refs = Mapping[str, str]


class RegionSlot(NamedTuple):
    """A row-major tensor in memory that a caller has registered."""

    region: str
    offset: int
    size: int  # bytes; an output may fill fewer
    shape: tuple[int, ...]
    dtype: str


class Shared(NamedTuple):
    """The tensors of an order that are not in the arena."""

    inputs: dict[str, RegionSlot]
    outputs: dict[str, RegionSlot]
    key: bytes | None = None  # if the order has no other tensor and no cache: its problem and these, pickled


class Order(NamedTuple):
    """Attention over the keys that came with it."""

    ticket: int  # its offset in the arena, which also identifies the order
    problem: Problem
    inputs: dict[str, Slot]  # all in one block, so that one copy takes them to the device
    outputs: dict[str, Slot]
    work: int
    refs: Refs | None = None
    shared: Shared | None = None


class SharedOrder(NamedTuple):
    """An `Order` as it travels if `Shared.key` holds all of it: like ones are then read only once."""

    ticket: int
    key: bytes


class CacheCall(NamedTuple):
    problem: bytes  # a pickled `CachedProblem`: like steps send the same bytes, which are read only once
    caches: list[str]  # all different
    layer: int
    positions: list[int] | None  # one for each cache
    max_work: int


class CacheOrder(NamedTuple):
    """Attention over caches. If the outputs turn out to have other shapes, the engine sends `NeedsRoom`."""

    ticket: int
    call: CacheCall
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    refs: Refs
    shared: Shared | None = None


class MergeOrder(NamedTuple):
    ticket: int
    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    refs: Refs


class CommandOrder(NamedTuple):
    ticket: int
    command: Command


AnyOrder = Order | CacheOrder | MergeOrder | CommandOrder


class NeedsRoom(NamedTuple):
    ticket: int
    outputs: dict[str, TensorInfo]


class Room(NamedTuple):
    """The answer to `NeedsRoom`."""

    ticket: int
    outputs: dict[str, Slot] | ServiceError


class Finished(NamedTuple):
    """One batch ran, and these orders' outputs are in the arena."""

    transfer_seconds: dict[int, float]  # by ticket
    kernel_seconds: float


class Done(NamedTuple):
    """The answer to a command."""

    ticket: int
    description: Outcome


class Failed(NamedTuple):
    ticket: int
    error: ServiceError


class Status(NamedTuple):
    """Sent when the device is open, when the kernels are warm, and after each later compile."""

    device: str
    device_name: str
    backend: str
    fallback: str | None
    compiles: int
    warm: bool
    cache_bytes: int = 0  # the pool's capacity


class Forgotten(NamedTuple):
    """To the supervisor: the process at that seat has gone, and all its orders have ended."""

    seat: int


class Refused(NamedTuple):
    """The engine cannot start, and trying again would not help."""

    reason: str
