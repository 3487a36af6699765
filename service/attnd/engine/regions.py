"""The regions of memory that callers on this host have registered, and the orders that use them."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager

import torch

from attnd.engine.commands import MAX_REGIONS, Region, RegionKind, SystemRegion
from attnd.engine.cuda_memory import CudaMemory
from attnd.engine.loans import Loan, Memory, Repeat
from attnd.engine.messages import RegionSlot, Shared
from attnd.engine.system_memory import SystemMemory
from attnd.engine.tasks import Steps, Until
from attnd.engine.transfers import Transfers
from attnd.errors import ServiceError, invalid, shown

_NO_LOAN = contextlib.nullcontext()


class Regions:
    """Both kinds share one set of names."""

    def __init__(self, device: torch.device, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers
        self._named: dict[str, Memory] = {}
        self._users: set[Loan] = set()
        self._closing: set[Memory] = set()
        self._repeats: dict[Hashable, Repeat] = {}

    def register(self, region: Region) -> None:
        if region.name in self._named:
            raise invalid(f"the region {shown(region.name)} is registered already: unregister it first")
        if len(self._named) >= MAX_REGIONS:
            raise ServiceError("cache_full", f"{MAX_REGIONS} regions are registered: unregister one")
        if isinstance(region, SystemRegion):
            self._named[region.name] = SystemMemory(region, self._transfers)
        else:
            self._named[region.name] = CudaMemory(region, self._device)

    def unregister(self, kind: RegionKind, name: str | None) -> Steps[None]:
        """The names go at once. The answer waits for the orders under way, so the caller may then free it."""
        if name in self._named and self._named[name].kind != kind:
            raise invalid(f"the region {shown(name)} is {self._named[name].kind} memory, not {kind}")
        for memory in _matching(self._named.values(), kind, name):
            self._closing.add(self._named.pop(memory.region.name))
        leaving = set(_matching(self._closing, kind, name))  # with those of an earlier call that still waits
        yield Until(lambda: all(leaving.isdisjoint(loan.memories.values()) for loan in self._users))
        for memory in self._closing.intersection(leaving):
            self._closing.remove(memory)
            self._repeats.clear()
            memory.close()

    def describe(self, kind: RegionKind, name: str | None) -> list[Region]:
        found = _matching(self._named.values(), kind, name)
        if name is not None and not found:
            raise _unknown(name, f"{kind} region")
        return [memory.region for memory in found]

    def borrow(self, shared: Shared | None) -> AbstractContextManager[Loan | None]:
        return self._borrow(shared) if shared else _NO_LOAN

    @contextlib.contextmanager
    def _borrow(self, shared: Shared) -> Iterator[Loan]:
        slots = *shared.inputs.items(), *shared.outputs.items()
        memories = {slot.region: self._holder(name, slot) for name, slot in slots}
        self._users.add(loan := Loan(shared, memories, self._repeats))
        try:
            yield loan
        finally:
            self._users.remove(loan)

    def _holder(self, name: str, slot: RegionSlot) -> Memory:
        if (memory := self._named.get(slot.region)) is None:
            raise _unknown(slot.region, "region")
        if slot.offset + slot.size > memory.region.byte_size:
            raise invalid(
                f"{name} has shared_memory_offset {slot.offset} and shared_memory_byte_size {slot.size}, "
                f"but the region {shown(slot.region)} has {memory.region.byte_size} bytes"
            )
        return memory


def _matching(memories: Iterable[Memory], kind: RegionKind, name: str | None) -> list[Memory]:
    return [memory for memory in memories if memory.kind == kind and name in (None, memory.region.name)]


def _unknown(name: str, what: str) -> ServiceError:
    return ServiceError("not_found", f"there is no {what} {shown(name)}: register it, also after a restart")
