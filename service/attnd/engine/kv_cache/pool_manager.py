"""Finds room in the block pool, by evicting resident tensors and by compacting it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.kv_cache.resident_tensors import ResidentTensor, ResidentTensors
from attnd.engine.task import PAUSE, TaskCoroutine, WaitUntil
from attnd.errors import ServiceError
from attnd.ipc.commands import MAX_TENSORS
from attnd_kernels.pages import UNIT, PageTable

PIECE_TABLES = 256  # that catch up with a compaction between two pauses
REFRESH_PIECES = 8  # of compaction, after which all tables catch up


class PinningJob(NamedTuple):
    """A job that keeps addresses in the pool while other requests run."""

    tables: Sequence[PageTable]
    seconds: float  # estimated


class PoolManager:
    """`is_idle` says that no job waits for its launch. `piece_bytes` are copied between two pauses.

    `quotas` has each tenant's `cache_bytes`.
    """

    def __init__(
        self, pool: BlockPool, is_idle: Callable[[], bool], piece_bytes: int, quotas: memoryview
    ) -> None:
        self.pool, self.residents, self.piece_bytes = pool, ResidentTensors(pool), piece_bytes
        self._is_idle, self._quotas = is_idle, quotas
        self._readers: dict[object, PinningJob] = {}
        self._pieces = itertools.count(1)
        self._ended_readers = self._blocked_compactions = 0

    def make_room(self, tenant: int, size: int, what: str, tensors: int = 0) -> None:
        """Evicts until `size` more bytes and `tensors` more resident tensors fit, or raises `cache_full`."""
        pool, quota = self.pool, self._quotas[tenant]
        lacking = pool.used_by[tenant] + size - quota
        if size and lacking > 0 and not self.residents.evict(lacking, 0, tenant):
            raise _full(what, size, f"{pool.used_by[tenant]} of the tenant's cache_bytes ({quota})")
        lacking, surplus = pool.used + size - pool.capacity, len(self.residents) + tensors - MAX_TENSORS
        if (lacking > 0 or surplus > 0) and not self.residents.evict(lacking, surplus):
            raise _full(what, size, f"{pool.used} of --cache-bytes ({pool.capacity})")

    def take(
        self, tenant: int, wanted: Sequence[tuple[int, int]], charge: int, what: str, tensors: int = 0
    ) -> TaskCoroutine[list[PageTable]]:
        """As `BlockPool.take`, but it evicts and compacts as needed, and keeps `charge` more bytes free."""
        units, is_blocked = sum(size * count for size, count in wanted), False
        self.make_room(tenant, units * UNIT + charge, what, tensors)
        try:
            while (taken := self.pool.take(wanted, tenant)) is None:
                if not next(self._pieces) % REFRESH_PIECES:
                    yield from self._refresh_tables()
                yield WaitUntil(self._is_idle)
                self.make_room(tenant, units * UNIT + charge, what, tensors)
                pinned = [table for reader in self._readers.values() for table in reader.tables]
                if not self.pool.compact(units, max(self.piece_bytes // UNIT, 1), pinned):
                    self._blocked_compactions += not is_blocked
                    is_blocked = True
                    yield WaitUntil(partial(self._has_a_reader_ended, self._ended_readers))
                    self.make_room(tenant, units * UNIT + charge, what, tensors)
        finally:
            self._blocked_compactions -= is_blocked
        return taken

    def wait_for_compaction(self, seconds: float) -> TaskCoroutine[None]:
        """Call it before `immovable`, or a stream of long jobs could keep a compaction waiting for good.

        A job goes ahead if it should end well before those that the compaction waits for.
        """
        longest = max([reader.seconds for reader in self._readers.values()], default=0)
        if self._blocked_compactions and seconds >= longest / 2:
            yield WaitUntil(lambda: not self._blocked_compactions)

    @contextlib.contextmanager
    def immovable(
        self, tables: Sequence[PageTable], residents: Iterable[ResidentTensor], seconds: float
    ) -> Iterator[None]:
        """No compaction moves those blocks inside, which is to take about `seconds`."""
        key = object()
        if tables := [*tables, *(resident.blocks.table for resident in residents)]:
            self._readers[key] = PinningJob(tables, seconds)
        try:
            yield
        finally:
            self._ended_readers += bool(self._readers.pop(key, None))

    def _has_a_reader_ended(self, ended_before: int) -> bool:
        return self._ended_readers > ended_before

    def _refresh_tables(self) -> TaskCoroutine[None]:
        """Lets every table catch up with the compactions, so that no history of them builds up."""
        for index, blocks in enumerate(list(self.pool.tables)):
            if not index % PIECE_TABLES:
                yield PAUSE
            _ = blocks.table

    def make_resident(self, tenant: int, tensors: Mapping[str, torch.Tensor]) -> TaskCoroutine[None]:
        """Makes all of the tensors resident under their ids, or none."""
        residents, pool = self.residents, self.pool
        new = {each: tensor for each, tensor in tensors.items() if (tenant, each) not in residents}
        pinned = residents.pin(tenant, [tensor_id for tensor_id in tensors if tensor_id not in new])
        try:
            sizes = [-(-tensor.nbytes // UNIT) or 1 for tensor in new.values()]
            tables = yield from self.take(tenant, [(units, 1) for units in sizes], 0, "the upload", len(new))
            made = [
                ResidentTensor(pool.add_table(table, units, tenant), tensor.shape, tensor.dtype, pins=1)
                for table, units, tensor in zip(tables, sizes, new.values(), strict=True)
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


def _full(what: str, size: int, used: str) -> ServiceError:
    message = f"{what} needs {size} bytes, but {used} are in use: delete or truncate a cache"
    return ServiceError("cache_full", message)
