"""Finds room in the block pool, by evicting resident tensors and by compacting it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.kv_cache.resident_tensors import ResidentTensor, ResidentTensors
from attnd.engine.task import PAUSE, TaskCoroutine, WaitUntil
from attnd.errors import ServiceError
from attnd.ipc.commands import MAX_TENSORS
from attnd_kernels.pages import UNIT, PageTable


class PoolManager:
    """`is_idle` says that no job waits for its launch. `piece_bytes` are copied between two pauses."""

    def __init__(self, pool: BlockPool, is_idle: Callable[[], bool], piece_bytes: int) -> None:
        self.pool, self.residents, self.piece_bytes = pool, ResidentTensors(pool), piece_bytes
        self._is_idle = is_idle
        self._long_readers = self._compactions = 0

    def make_room(self, size: int, what: str, tensors: int = 0) -> None:
        """Evicts until `size` more bytes and `tensors` more resident tensors fit, or raises `cache_full`."""
        pool, surplus = self.pool, len(self.residents) + tensors - MAX_TENSORS
        lacking = pool.used + size - pool.capacity
        if (lacking > 0 or surplus > 0) and not self.residents.evict(lacking, surplus):
            raise ServiceError(
                "cache_full",
                f"{what} needs {size} bytes, but {pool.used} of --cache-bytes ({pool.capacity}) are in use: "
                "delete or truncate a cache",
            )

    def take(
        self, wanted: Sequence[tuple[int, int]], charge: int, what: str, tensors: int = 0
    ) -> TaskCoroutine[list[PageTable]]:
        """As `BlockPool.take`, but it evicts and compacts as needed, and keeps `charge` more bytes free."""
        units = sum(size * count for size, count in wanted)
        self.make_room(units * UNIT + charge, what, tensors)
        if (taken := self.pool.take(wanted)) is None:
            self._compactions += 1
            try:
                yield WaitUntil(lambda: not self._long_readers and self._is_idle())
            finally:
                self._compactions -= 1
            self.make_room(units * UNIT + charge, what, tensors)
            self.pool.compact(units)
            taken = self.pool.take(wanted)
            assert taken is not None
        return taken

    def wait_for_compaction(self) -> TaskCoroutine[None]:
        """Call it before `block_compaction`, or a stream of long jobs would put a compaction off for good."""
        if self._compactions:
            yield WaitUntil(lambda: not self._compactions)

    @contextlib.contextmanager
    def block_compaction(self) -> Iterator[None]:
        """For a job that keeps addresses in the pool while other requests run."""
        self._long_readers += 1
        try:
            yield
        finally:
            self._long_readers -= 1

    def keep(self, tensors: Mapping[str, torch.Tensor]) -> TaskCoroutine[None]:
        """Makes all of the tensors resident under their ids, or none."""
        residents, pool = self.residents, self.pool
        new = {tensor_id: tensor for tensor_id, tensor in tensors.items() if tensor_id not in residents}
        pinned = residents.pin([tensor_id for tensor_id in tensors if tensor_id not in new])
        try:
            sizes = [-(-tensor.nbytes // UNIT) or 1 for tensor in new.values()]
            tables = yield from self.take([(units, 1) for units in sizes], 0, "the upload", len(new))
            made = [
                ResidentTensor(pool.add_table(table, units), tensor.shape, tensor.dtype, pins=1)
                for table, units, tensor in zip(tables, sizes, new.values(), strict=True)
            ]
            pinned += made
            for resident, tensor in zip(made, new.values(), strict=True):
                yield from self._fill(resident, tensor)
            for tensor_id, resident in zip(new, made, strict=True):
                residents.add(tensor_id, resident)
        finally:
            residents.unpin(pinned)

    def _fill(self, resident: ResidentTensor, tensor: torch.Tensor) -> TaskCoroutine[None]:
        source = tensor.reshape(-1).view(torch.uint8)
        for first in range(0, len(source), self.piece_bytes):
            if first:
                yield PAUSE
            piece = slice(first, first + self.piece_bytes)
            target = self.residents.tensor(resident).view(-1).view(torch.uint8)[piece].copy_(source[piece])
            if tensor.dtype == torch.bool:  # a bool's byte may be anything, and kernels count on 0 or 1
                target.clamp_(max=1)
