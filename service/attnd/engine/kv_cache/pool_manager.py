"""Finds room in the device's pool, within every budget: by evicting, by moving caches down, by compacting."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import torch

from attnd.engine.kv_cache.columns import NO_IDS, Ids
from attnd.engine.kv_cache.compaction import Compactor
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd.engine.kv_cache.resident_tensors import ResidentTensor, ResidentTensors
from attnd.engine.task import PAUSE, TaskCoroutine
from attnd.errors import ServiceError
from attnd.ipc.commands import MAX_TENSORS
from attnd_kernels.pages import UNIT, PageTable


class LowerTiers(Protocol):
    def check_total(self, size: int, is_cache: bool, what: str) -> None:
        """Raises `cache_full` unless the tiers together can keep `size` more bytes."""

    def move_down(self, lacking: int, what: str) -> TaskCoroutine[None]:
        """Takes one step towards that much more room on the device, or raises `cache_full`."""


class PoolManager:
    """`is_idle` says that no job waits for its launch. `piece_bytes` are copied between two pauses.

    `quotas` has each tenant's `cache_bytes`.
    """

    def __init__(
        self, registry: PageRegistry, is_idle: Callable[[], bool], piece_bytes: int, quotas: memoryview
    ) -> None:
        self.registry, self.pool, self.piece_bytes = registry, registry.device, piece_bytes
        self.residents, self.compactor = ResidentTensors(registry), Compactor(self.pool, is_idle, piece_bytes)
        self.wait_for_compaction = self.compactor.wait_for_compaction
        self.lower_tiers: LowerTiers | None = None
        self._quotas = quotas

    def make_room(self, tenant: int, size: int, what: str, tensors: int = 0) -> TaskCoroutine[None]:
        """Returns once `size` more bytes and `tensors` more resident tensors fit, or raises `cache_full`."""
        pool, residents, used_by = self.pool, self.residents, self.registry.used_by
        while size or tensors:
            lacking = used_by[tenant] + size - (quota := self._quotas[tenant])
            if lacking > 0 and not residents.evict(lacking, 0, tenant):
                raise full(what, size, f"{used_by[tenant]} of the tenant's cache_bytes ({quota})")
            lacking, surplus = size - pool.room, len(residents) + tensors - MAX_TENSORS
            if self.lower_tiers and size <= pool.capacity:
                self.lower_tiers.check_total(size, not tensors, what)
                if (lacking := size - pool.room) > 0:
                    yield from self.lower_tiers.move_down(lacking, what)
                    continue
            if (lacking > 0 or surplus > 0) and not residents.evict(lacking, surplus):
                raise full(what, size, f"{pool.used} of --cache-bytes ({pool.capacity})")
            return

    def take(
        self, tenant: int, wanted: Sequence[tuple[int, int]], charge: int, what: str, tensors: int = 0
    ) -> TaskCoroutine[list[Ids]]:
        """Makes `count` pages for each `(units, count)`, for `add_table`, and keeps `charge` bytes free."""
        size = sum(units * count for units, count in wanted) * UNIT
        sizes, counts = zip(*wanted, strict=True) if wanted else ((), ())

        def create() -> Ids | None:
            return self.registry.create_on_device(np.array(sizes, np.int64).repeat(counts), tenant)

        make_room = partial(self.make_room, tenant, size + charge, what, tensors)
        if not size:
            yield from make_room()
            return [NO_IDS] * len(wanted)
        ids = yield from self.compactor.allocate(size, create, make_room)
        assert ids is not None
        return [ids[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]

    def immovable(
        self, tables: Sequence[PageTable], residents: Iterable[ResidentTensor], seconds: float
    ) -> contextlib.AbstractContextManager[None]:
        """No compaction moves those blocks inside, which is to take about `seconds`."""
        return self.compactor.immovable([*tables, *(each.blocks.table for each in residents)], seconds)

    def make_resident(self, tenant: int, tensors: Mapping[str, torch.Tensor]) -> TaskCoroutine[None]:
        """Makes all of the tensors resident under their ids, or none."""
        residents = self.residents
        new = {each: tensor for each, tensor in tensors.items() if (tenant, each) not in residents}
        pinned = residents.pin(tenant, [tensor_id for tensor_id in tensors if tensor_id not in new])
        try:
            sizes = [-(-tensor.nbytes // UNIT) or 1 for tensor in new.values()]
            blocks = yield from self.take(tenant, [(units, 1) for units in sizes], 0, "the upload", len(new))
            made = [
                residents.wrap(self.registry.add_table(ids, units, tenant), tensor)
                for ids, units, tensor in zip(blocks, sizes, new.values(), strict=True)
            ]
            pinned += made
            for resident, tensor in zip(made, new.values(), strict=True):
                yield from self._fill(resident, tensor)
            for tensor_id, resident in zip(new, made, strict=True):
                residents.add((tenant, tensor_id), resident)
        finally:
            residents.unpin(pinned)

    def _fill(self, resident: ResidentTensor, tensor: torch.Tensor) -> TaskCoroutine[None]:
        source = tensor.reshape(-1).view(torch.uint8)
        for first in range(0, len(source), self.piece_bytes):
            yield PAUSE
            piece = slice(first, first + self.piece_bytes)
            target = self.residents.tensor(resident).view(-1).view(torch.uint8)[piece].copy_(source[piece])
            if tensor.dtype == torch.bool:  # a bool's byte may be anything, and kernels count on 0 or 1
                target.clamp_(max=1)


def full(what: str, size: int, used: str) -> ServiceError:
    message = f"{what} needs {size} bytes, but {used} are in use: delete or truncate a cache"
    return ServiceError("cache_full", message)
