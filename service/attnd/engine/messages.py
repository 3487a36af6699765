"""What the HTTP process and the engine say to each other. Tensors are named by their place in the arena."""

from typing import NamedTuple

from attnd.engine.arena import Slot
from attnd.errors import ServiceError
from attnd_kernels.spec.problem import Problem

# A ticket is two flags in the arena, so that they can be read while the other side is busy or dead.
ABANDONED = 0  # set by the HTTP process: nobody waits for the answer
LAUNCHED = 1  # set by the engine just before the launch
TICKET_BYTES = 2


class Order(NamedTuple):
    """A job for the engine, which answers each with exactly one `Finished` or `Failed`."""

    ticket: int  # its offset in the arena, which also identifies the order
    problem: Problem
    inputs: dict[str, Slot]  # all in one block, so that one copy takes them to the device
    outputs: dict[str, Slot]
    work: int


class Finished(NamedTuple):
    """One batch ran, and its outputs are in the arena."""

    transfer_seconds: dict[int, float]  # by ticket
    kernel_seconds: float
    backend: str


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


class Refused(NamedTuple):
    """The engine cannot start, and trying again would not help."""

    reason: str
