"""The regions of memory that clients on this host have registered, and the requests that use them."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch

from attnd.engine.client_memory.binding import ClientMemory, RegionBinding
from attnd.engine.client_memory.cuda import CudaMemory
from attnd.engine.client_memory.posix import SystemMemory
from attnd.engine.task import TaskCoroutine, WaitUntil
from attnd.engine.transfers import Transfers
from attnd.errors import ServiceError, invalid, shown
from attnd.ipc.commands import MAX_REGIONS, Region, RegionKind, SystemRegion
from attnd.ipc.messages import RegionRef, RegionTensors

_NO_BINDING = contextlib.nullcontext()


class RegionRegistry:
    """System and CUDA regions share one set of names."""

    def __init__(self, device: torch.device, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers
        self._named: dict[str, ClientMemory] = {}
        self._bindings: set[RegionBinding] = set()
        self._closing: set[ClientMemory] = set()

    def register(self, region: Region) -> None:
        if region.name in self._named:
            raise invalid(f"the region {shown(region.name)} is registered already: unregister it first")
        if len(self._named) >= MAX_REGIONS:
            raise ServiceError("cache_full", f"{MAX_REGIONS} regions are registered: unregister one")
        if isinstance(region, SystemRegion):
            self._named[region.name] = SystemMemory(region, self._transfers)
        else:
            self._named[region.name] = CudaMemory(region, self._device)

    def unregister(self, kind: RegionKind, name: str | None) -> TaskCoroutine[None]:
        """Frees the names at once, then waits for the requests under way, so the client may free it."""
        if name in self._named and self._named[name].kind != kind:
            raise invalid(f"the region {shown(name)} is {self._named[name].kind} memory, not {kind}")
        for memory in _matching(self._named.values(), kind, name):
            self._closing.add(self._named.pop(memory.region.name))
        leaving = set(_matching(self._closing, kind, name))  # with those of an earlier call that still waits
        yield WaitUntil(
            lambda: all(leaving.isdisjoint(binding.memories.values()) for binding in self._bindings)
        )
        for memory in self._closing.intersection(leaving):
            self._closing.remove(memory)
            memory.close()

    def describe(self, kind: RegionKind, name: str | None) -> list[Region]:
        found = _matching(self._named.values(), kind, name)
        if name is not None and not found:
            raise _unknown(name, f"{kind} region")
        return [memory.region for memory in found]

    def bind(self, tensors: RegionTensors | None) -> AbstractContextManager[RegionBinding | None]:
        return self._bind(tensors) if tensors else _NO_BINDING

    @contextlib.contextmanager
    def _bind(self, tensors: RegionTensors) -> Iterator[RegionBinding]:
        refs = *tensors.inputs.items(), *tensors.outputs.items()
        memories = {ref.region: self._find(name, ref) for name, ref in refs}
        self._bindings.add(binding := RegionBinding(tensors, memories))
        try:
            yield binding
        finally:
            self._bindings.remove(binding)

    def _find(self, name: str, ref: RegionRef) -> ClientMemory:
        if (memory := self._named.get(ref.region)) is None:
            raise _unknown(ref.region, "region")
        if ref.offset + ref.size > memory.region.byte_size:
            raise invalid(
                f"{name} has shared_memory_offset {ref.offset} and shared_memory_byte_size {ref.size}, "
                f"but the region {shown(ref.region)} has {memory.region.byte_size} bytes"
            )
        return memory


def _matching(memories: Iterable[ClientMemory], kind: RegionKind, name: str | None) -> list[ClientMemory]:
    return [memory for memory in memories if memory.kind == kind and name in (None, memory.region.name)]


def _unknown(name: str, what: str) -> ServiceError:
    return ServiceError("not_found", f"there is no {what} {shown(name)}: register it, also after a restart")
