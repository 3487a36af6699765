"""Finds room in the pool: by dropping resident tensors, and by sliding blocks together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from attnd.engine.commands import MAX_TENSORS
from attnd.engine.pool import Pool
from attnd.engine.residents import Resident, Residents
from attnd.engine.tasks import PAUSE, Steps, Until
from attnd.errors import ServiceError
from attnd_kernels.pages import UNIT, PageTable


class Store:
    """`is_idle` says that no job waits for its launch. `piece_bytes` are copied between two pauses."""

    def __init__(self, pool: Pool, is_idle: Callable[[], bool], piece_bytes: int) -> None:
        self.pool, self.residents, self.piece_bytes = pool, Residents(pool), piece_bytes
        self._is_idle = is_idle
        self._long_readers = self._compactions = 0

    def make_room(self, size: int, what: str, tensors: int = 0) -> None:
        """For `size` bytes, and that many more resident tensors."""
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
    ) -> Steps[list[PageTable]]:
        """As `Pool.take`, with room for `charge` bytes more."""
        units = sum(size * count for size, count in wanted)
        self.make_room(units * UNIT + charge, what, tensors)
        if (taken := self.pool.take(wanted)) is None:
            self._compactions += 1
            try:
                yield Until(lambda: not self._long_readers and self._is_idle())
            finally:
                self._compactions -= 1
            self.make_room(units * UNIT + charge, what, tensors)
            self.pool.compact(units)
            taken = self.pool.take(wanted)
            assert taken is not None
        return taken

    def await_stillness(self) -> Steps[None]:
        """Comes before `held_still`, or a stream of long jobs would put off a compaction for good."""
        if self._compactions:
            yield Until(lambda: not self._compactions)

    @contextlib.contextmanager
    def held_still(self) -> Iterator[None]:
        """For a job that keeps addresses in the pool while others run."""
        self._long_readers += 1
        try:
            yield
        finally:
            self._long_readers -= 1

    def keep(self, tensors: Mapping[str, torch.Tensor]) -> Steps[None]:
        """Makes all of them resident under their ids, or none."""
        residents, pool = self.residents, self.pool
        new = {tensor_id: tensor for tensor_id, tensor in tensors.items() if tensor_id not in residents}
        used = residents.use([tensor_id for tensor_id in tensors if tensor_id not in new])
        try:
            sizes = [-(-tensor.nbytes // UNIT) or 1 for tensor in new.values()]
            tables = yield from self.take([(units, 1) for units in sizes], 0, "the upload", len(new))
            made = [
                Resident(pool.hold(table, units), tensor.shape, tensor.dtype, users=1)
                for table, units, tensor in zip(tables, sizes, new.values(), strict=True)
            ]
            used += made
            for resident, tensor in zip(made, new.values(), strict=True):
                yield from self._fill(resident, tensor)
            for tensor_id, resident in zip(new, made, strict=True):
                residents.add(tensor_id, resident)
        finally:
            residents.finish(used)

    def _fill(self, resident: Resident, tensor: torch.Tensor) -> Steps[None]:
        source = tensor.reshape(-1).view(torch.uint8)
        for first in range(0, len(source), self.piece_bytes):
            if first:
                yield PAUSE
            piece = slice(first, first + self.piece_bytes)
            target = self.residents.tensor(resident).view(-1).view(torch.uint8)[piece].copy_(source[piece])
            if tensor.dtype == torch.bool:  # a bool's byte may be anything, and kernels count on 0 or 1
                target.clamp_(max=1)
