"""Compacts a block pool a piece at a time, around the blocks whose addresses are in use."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.task import TaskCoroutine, WaitUntil
from attnd_kernels.pages import UNIT, PageTable

T = TypeVar("T")


class PinningJob(NamedTuple):
    """A job or a copy that keeps addresses in the pool while other requests run."""

    tables: Sequence[PageTable]
    seconds: float  # estimated


class Compactor:
    """`is_idle` says that no job waits for its launch. `piece_bytes` are moved between two pauses."""

    def __init__(self, pool: BlockPool, is_idle: Callable[[], bool], piece_bytes: int) -> None:
        self.pool, self._is_idle, self._piece_units = pool, is_idle, max(piece_bytes // UNIT, 1)
        self._readers: dict[object, PinningJob] = {}
        self._ended_readers = self._blocked_compactions = 0

    def allocate(
        self,
        size: int,
        try_allocate: Callable[[], T | None],
        make_room: Callable[[], TaskCoroutine[None]] | None = None,
    ) -> TaskCoroutine[T | None]:
        """Compacts until `try_allocate` gives a result. None means that the pool lacks `size` free bytes.

        `make_room` runs again after every wait, since other requests may have taken the room.
        """
        is_blocked = has_waited = False
        try:
            while True:
                if make_room:
                    yield from make_room()
                if self.pool.room < size:
                    return None
                if (result := try_allocate()) is not None:
                    return result
                if not (has_waited and self._is_idle()):
                    has_waited = True
                    yield WaitUntil(self._is_idle)
                    continue
                has_waited = False
                pinned = [table for reader in self._readers.values() for table in reader.tables]
                if not self.pool.compact(size // UNIT, self._piece_units, pinned):
                    self._blocked_compactions += not is_blocked
                    is_blocked = True
                    yield WaitUntil(partial(self._has_a_reader_ended, self._ended_readers))
        finally:
            self._blocked_compactions -= is_blocked

    def wait_for_compaction(self, seconds: float) -> TaskCoroutine[None]:
        """Call it before `immovable`, or a stream of long jobs could keep a compaction waiting for good.

        A job goes ahead if it should end well before those that the compaction waits for.
        """
        longest = max([reader.seconds for reader in self._readers.values()], default=0)
        if self._blocked_compactions and seconds >= longest / 2:
            yield WaitUntil(lambda: not self._blocked_compactions)

    @contextlib.contextmanager
    def immovable(self, tables: Sequence[PageTable], seconds: float = 0) -> Iterator[None]:
        """No compaction moves the blocks at those units inside, which is to take about `seconds`."""
        key = object()
        if tables:
            self._readers[key] = PinningJob(tables, seconds)
        try:
            yield
        finally:
            self._ended_readers += bool(self._readers.pop(key, None))

    def _has_a_reader_ended(self, ended_before: int) -> bool:
        return self._ended_readers > ended_before
