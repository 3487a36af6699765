"""The threads that copy pages between the tiers, beside the kernels. They see only addresses.

On a GPU each has a stream of its own. The disk's threads have no heartbeat: a disk that hangs must not get
the engine killed, with every cache that is in memory. A read or a write that stalls is given up instead, and
until its thread has come back, no other starts. So its blocks on the disk cannot be used again too early.
"""

import ctypes
import errno
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch

from attnd.device import bind_thread
from attnd.engine import heartbeat
from attnd.engine.tiers.disk import PageFiles
from attnd_kernels.backends.gpu import driver

T = TypeVar("T")

BUFFER_BYTES = 8 << 20  # of each disk thread, and the longest single copy
READERS, WRITERS = 8, 2
STALL_SECONDS = 30.0  # for one bufferful, or one flush


class Copy(NamedTuple):
    """Each end is an address, or an offset in the page files."""

    source: int
    target: int
    size: int


class Part(NamedTuple):
    """A page, or a part of one, in a thread's buffer."""

    page: int  # its index among the copies that the thread was given
    at: int
    copy: Copy


@dataclass(slots=True)
class Claim:
    """A read's right to its target in the pool, which ends when the read is given up."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    has_ended: bool = False


class Copier:
    """Each copy starts once all that has been launched so far has run."""

    def __init__(self, device: torch.device, files: PageFiles | None) -> None:
        self._device, self._files, self._local = device, files, threading.local()
        self._is_gpu = device.type == "cuda"
        self._down, self._up, self._writers, self._readers = (
            ThreadPoolExecutor(threads, name, bind_thread, (device,))
            for name, threads in (("to-host", 1), ("from-host", 1), ("write", WRITERS), ("read", READERS))
        )
        self._waiters = ThreadPoolExecutor(thread_name_prefix="wait")
        self._stalled: list[Future[list[int]]] = []

    def between_memories(self, copies: list[Copy], is_upward: bool) -> Future[None]:
        def copy() -> None:
            with heartbeat.watched():
                self._copy(copies, True)

        return self._submit(self._up if is_upward else self._down, copy)

    def write(self, from_device: list[Copy], from_host: list[Copy]) -> Future[list[int]]:
        """Gives each page's checksum, in order. `flush` must follow."""
        shares = [partial(self._write, some, True) for some in _shares(from_device)]
        shares += [partial(self._write, some, False) for some in _shares(from_host)]
        return self._on_disk(self._writers, shares, Claim())

    def flush(self, copies: list[Copy]) -> Future[list[int]]:
        def flush() -> list[int]:
            assert self._files
            self._files.flush([(target, size) for _, target, size in copies])
            return []

        return self._on_disk(self._writers, [flush], Claim())

    def read(self, copies: list[Copy]) -> Future[list[int]]:
        """To the device. Gives each page's checksum, in order."""
        claim = Claim()
        return self._on_disk(
            self._readers, [partial(self._read, some, claim) for some in _shares(copies)], claim
        )

    def _on_disk(
        self, threads: ThreadPoolExecutor, shares: Sequence[Callable[[], list[int]]], claim: Claim
    ) -> Future[list[int]]:
        """The shares' results, end to end. If one fails it waits for the rest, which use the same blocks."""
        stall = TimeoutError(errno.ETIMEDOUT, f"the disk has not answered in {STALL_SECONDS:g} s")
        if not all(future.done() for future in self._stalled):
            raise stall
        futures = [self._submit(threads, share) for share in shares]

        def gather() -> list[int]:
            if any(wait([future], STALL_SECONDS).not_done for future in futures):
                with claim.lock:
                    claim.has_ended = True
                self._stalled.extend([future for future in futures if not future.cancel()])
                raise stall
            return [item for future in futures for item in future.result()]

        return self._waiters.submit(gather)

    def _submit(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
        launched = torch.cuda.current_stream().record_event() if self._is_gpu else None

        def run() -> T:
            if launched:
                launched.synchronize()
            return work()

        return threads.submit(run)

    def _write(self, copies: Sequence[Copy], from_device: bool) -> list[int]:
        assert self._files
        (address, buffer), checksums = self._buffer(), [0] * len(copies)
        for parts in _bufferfuls(copies):
            self._copy([Copy(each.source, address + at, each.size) for _, at, each in parts], from_device)
            _add_up(checksums, parts, buffer)
            for at, offset, size in _joined(Copy(at, each.target, each.size) for _, at, each in parts):
                self._files.write(offset, buffer[at : at + size])
        return checksums

    def _read(self, copies: Sequence[Copy], claim: Claim) -> list[int]:
        assert self._files
        (address, buffer), checksums = self._buffer(), [0] * len(copies)
        for parts in _bufferfuls(copies):
            for offset, at, size in _joined(Copy(each.source, at, each.size) for _, at, each in parts):
                self._files.read(offset, buffer[at : at + size])
            _add_up(checksums, parts, buffer)
            with claim.lock:
                if not claim.has_ended:
                    self._copy([Copy(address + at, each.target, each.size) for _, at, each in parts], True)
        return checksums

    def _copy(self, copies: Iterable[Copy], involves_device: bool) -> None:
        if not (self._is_gpu and involves_device):
            for source, target, size in _joined(copies):
                ctypes.memmove(target, source, size)
            return
        if not hasattr(self._local, "stream"):
            self._local.stream = torch.cuda.Stream(self._device)
        stream = self._local.stream
        try:
            for source, target, size in _joined(copies):
                driver.copy(target, source, size, stream.cuda_stream)
        finally:
            stream.synchronize()

    def _buffer(self) -> tuple[int, memoryview]:
        """This thread's, with its address."""
        if not hasattr(self._local, "buffer"):
            self._local.buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, pin_memory=self._is_gpu)
        return self._local.buffer.data_ptr(), memoryview(self._local.buffer.numpy())


def _joined(copies: Iterable[Copy]) -> Iterator[Copy]:
    """Joins neighbours that adjoin at both ends. A GPU does one copy at a time, so none grows long."""
    source = target = size = 0
    for its_source, its_target, its_size in copies:
        if its_source == source + size and its_target == target + size and size + its_size <= BUFFER_BYTES:
            size += its_size
            continue
        if size:
            yield Copy(source, target, size)
        source, target, size = its_source, its_target, its_size
    if size:
        yield Copy(source, target, size)


def _shares(copies: Sequence[Copy]) -> Iterator[Sequence[Copy]]:
    """Runs of whole pages that each fill a buffer, or one page that is larger."""
    first = size = 0
    for index, copy in enumerate(copies):
        if size and size + copy.size > BUFFER_BYTES:
            yield copies[first:index]
            first, size = index, 0
        size += copy.size
    if size:
        yield copies[first:]


def _bufferfuls(copies: Sequence[Copy]) -> Iterator[list[Part]]:
    """Lays out one of `_shares` in the buffer: all at once, or its one page a part at a time."""
    source, target, size = copies[0]
    if size > BUFFER_BYTES:
        for done in range(0, size, BUFFER_BYTES):
            yield [Part(0, 0, Copy(source + done, target + done, min(size - done, BUFFER_BYTES)))]
    else:
        places = accumulate((copy.size for copy in copies), initial=0)
        yield [Part(page, *each) for page, each in enumerate(zip(places, copies, strict=False))]


def _add_up(checksums: list[int], parts: list[Part], buffer: memoryview) -> None:
    for page, at, copy in parts:
        checksums[page] = zlib.crc32(buffer[at : at + copy.size], checksums[page])
