"""The regions of memory that clients on this host have registered, and the requests that use them."""

import contextlib
import resource
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from functools import partial

import torch

from attnd.engine.client_memory.binding import ClientMemory, RegionBinding
from attnd.engine.client_memory.cuda import CudaMemory
from attnd.engine.client_memory.posix import SystemMemory
from attnd.engine.task import PAUSE, TaskCoroutine, WaitUntil
from attnd.engine.transfers import Transfers
from attnd.errors import ServiceError, invalid, shown
from attnd.ipc.commands import MAX_REGIONS, Region, RegionKind, SystemRegion
from attnd.ipc.messages import RegionRef, RegionTensors

_NO_BINDING = contextlib.nullcontext()
_SPARE_DESCRIPTORS = 256  # for the workers' sockets, the driver and the compiler


class RegionRegistry:
    """Each tenant has one set of names, for system and CUDA regions alike. `quotas` is by tenant."""

    def __init__(self, device: torch.device, transfers: Transfers, quotas: memoryview) -> None:
        self._device, self._transfers, self._quotas = device, transfers, quotas
        self._named: defaultdict[int, dict[str, ClientMemory]] = defaultdict(dict)  # by tenant
        self._closing: defaultdict[int, set[ClientMemory]] = defaultdict(set)
        self._bindings: set[RegionBinding] = set()

    def register(self, tenant: int, region: Region) -> None:
        named = self._named[tenant]
        if region.name in named:
            raise invalid(f"the region {shown(region.name)} is registered already: unregister it first")
        count = sum(map(len, self._named.values()))
        if count >= MAX_REGIONS:
            raise ServiceError("cache_full", f"{MAX_REGIONS} regions are registered: unregister one")
        if len(named) >= self._quotas[tenant]:
            raise ServiceError(
                "cache_full", f"the tenant has its share of {len(named)} regions: unregister one"
            )
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        if 0 <= descriptors <= count + sum(map(len, self._closing.values())) + _SPARE_DESCRIPTORS:
            cause = f"{count} regions are registered, and the server may open only {descriptors} files"
            raise ServiceError("cache_full", f"{cause}: unregister one, or raise its `ulimit -n`")
        if isinstance(region, SystemRegion):
            named[region.name] = SystemMemory(region, self._transfers)
        else:
            named[region.name] = CudaMemory(region, self._device)

    def unregister(self, tenant: int, kind: RegionKind, name: str | None) -> TaskCoroutine[None]:
        """Frees the names at once, then waits for the requests under way, so the client may free it."""
        named, closing = self._named[tenant], self._closing[tenant]
        if name in named and named[name].kind != kind:
            raise invalid(f"the region {shown(name)} is {named[name].kind} memory, not {kind}")
        for memory in _matching(named.values(), kind, name):
            closing.add(named.pop(memory.region.name))
        leaving = set(_matching(closing, kind, name))  # with those of an earlier call that still waits
        for binding in [each for each in self._bindings if not leaving.isdisjoint(each.memories.values())]:
            yield WaitUntil(partial(self._has_ended, binding))
        for memory in leaving:
            yield PAUSE
            if memory in closing:
                closing.remove(memory)
                memory.close()

    def describe(self, tenant: int, kind: RegionKind, name: str | None) -> list[Region]:
        found = _matching(self._named[tenant].values(), kind, name)
        if name is not None and not found:
            raise _unknown(name, f"{kind} region")
        return [memory.region for memory in found]

    def bind(
        self, tenant: int, tensors: RegionTensors | None
    ) -> AbstractContextManager[RegionBinding | None]:
        return self._bind(tenant, tensors) if tensors else _NO_BINDING

    def _has_ended(self, binding: RegionBinding) -> bool:
        return binding not in self._bindings

    @contextlib.contextmanager
    def _bind(self, tenant: int, tensors: RegionTensors) -> Iterator[RegionBinding]:
        refs = *tensors.inputs.items(), *tensors.outputs.items()
        memories = {ref.region: self._find(tenant, name, ref) for name, ref in refs}
        self._bindings.add(binding := RegionBinding(tensors, memories))
        try:
            yield binding
        finally:
            self._bindings.remove(binding)

    def _find(self, tenant: int, name: str, ref: RegionRef) -> ClientMemory:
        if (memory := self._named[tenant].get(ref.region)) is None:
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
