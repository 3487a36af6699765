"""Copies tensors between the arena and the device.

On a GPU the start of the arena is pinned. A small copy there is asynchronous, and runs while the host
prepares the next request. A large one has a thread and a stream for its direction, and overlaps with the
kernels.
"""

import logging
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch

from attnd.device import bind_thread
from attnd.engine import heartbeat
from attnd.engine.task import TaskCoroutine
from attnd.ipc.arena import WARM_BYTES, Arena, TensorRef
from attnd_kernels.backends.gpu import driver

log = logging.getLogger(__name__)

Piece = Callable[[], object]  # copies at most `piece_bytes`


class Copy(NamedTuple):
    offset: int  # in the arena
    tensor: torch.Tensor  # contiguous


class Transfers:
    """A copy of more than `piece_bytes` is large."""

    def __init__(self, arena: Arena, device: torch.device, piece_bytes: int) -> None:
        self.arena = arena
        self.arena_bytes, self.piece_bytes = torch.frombuffer(arena.memory, dtype=torch.uint8), piece_bytes
        self._address, self._pinned, self._stream = self.arena_bytes.data_ptr(), 0, 0
        self._streams = {inward: _CopyStream(device, inward) for inward in (True, False)}
        self.device_visible_bytes = WARM_BYTES  # the start of the arena, which kernels can use in place
        if device.type == "cuda":
            self._stream = torch.cuda.current_stream(device).cuda_stream
            if driver.pin(self._address, WARM_BYTES):
                self._pinned = WARM_BYTES
            else:
                log.warning("cannot pin %d bytes of shared memory: copies will be slower", WARM_BYTES)
            if not (self._pinned and driver.is_reachable(self._address)):
                self.device_visible_bytes = 0
                log.warning("the GPU cannot reach the shared memory in place: decode steps will be slower")

    def load(
        self, refs: Mapping[str, TensorRef], device: torch.device
    ) -> TaskCoroutine[dict[str, torch.Tensor]]:
        """Takes all of a request's tensors to the device in one copy. On the CPU they are used in place."""
        if filled := [ref for ref in refs.values() if ref.size]:
            first = min([ref.offset for ref in filled])
            count = max([ref.offset + ref.size for ref in filled]) - first
            if device.type == "cpu":
                data, first = self.arena_bytes, 0
            else:
                data = torch.empty(count + -count % 8, dtype=torch.uint8, device=device)
                if self._is_small_and_pinned(first, count):
                    driver.copy(data.data_ptr(), self._address + first, count, self._stream)
                else:
                    yield from self._copy([Copy(first, data[:count])], inward=True)
        tensors: dict[str, torch.Tensor] = {}
        typed: dict[str, torch.Tensor] = {}
        for name, (offset, size, shape, dtype_name) in refs.items():
            dtype = getattr(torch, dtype_name)
            if not size:
                tensors[name] = torch.empty(shape, dtype=dtype, device=device)
            elif (start := offset - first) % 16:  # safetensors promises no alignment
                tensors[name] = data[start : start + size].clone().view(dtype).view(shape)
            else:
                if dtype_name not in typed:
                    typed[dtype_name] = data.view(dtype)
                tensors[name] = typed[dtype_name].as_strided(shape, _strides(shape), start // dtype.itemsize)
        return tensors

    def store(
        self, refs: Mapping[str, TensorRef], tensors: Mapping[str, torch.Tensor]
    ) -> TaskCoroutine[None]:
        copies = [Copy(ref.offset, tensors[name].contiguous()) for name, ref in refs.items() if ref.size]
        yield from self._copy(copies, inward=False)

    def await_loads(self) -> None:
        """For a request that launches nothing: once it has its reply, its blocks may be overwritten."""
        if self._pinned:
            torch.cuda.current_stream().synchronize()

    def can_start_storing(self, refs: Mapping[str, TensorRef]) -> bool:
        return all(self._is_small_and_pinned(ref.offset, ref.size) for ref in refs.values())

    def start_storing(self, refs: Mapping[str, TensorRef], tensors: Mapping[str, torch.Tensor]) -> None:
        """Queues the copies behind what has been launched. The caller must wait for the stream."""
        for name, ref in refs.items():
            if ref.size:
                source = tensors[name].contiguous()
                driver.copy(self._address + ref.offset, source.data_ptr(), ref.size, self._stream)

    def _is_small_and_pinned(self, offset: int, size: int) -> bool:
        return size <= self.piece_bytes and offset + size <= self._pinned

    def _copy(self, copies: list[Copy], inward: bool) -> TaskCoroutine[None]:
        """In pieces, since a GPU does one copy at a time each way, and refuses one that is partly pinned."""
        pieces: list[Piece] = []
        for offset, tensor in copies:
            # Not `view(-1)`, which leaves a lone element with whatever stride it had.
            content, end = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8), offset + tensor.nbytes
            cuts = sorted({*range(offset, end, self.piece_bytes), min(max(self._pinned, offset), end), end})
            for start, stop in pairwise(cuts):
                ours, theirs = content[start - offset : stop - offset], self.arena_bytes[start:stop]
                pieces.append(partial(ours.copy_, theirs) if inward else partial(theirs.copy_, ours))
        yield from self.move(pieces, sum(copy.tensor.nbytes for copy in copies), inward)

    def move(self, pieces: list[Piece], size: int, inward: bool) -> TaskCoroutine[None]:
        """Runs the pieces of a copy of `size` bytes: on a side thread, if it is large."""
        if size > self.piece_bytes:
            yield self._streams[inward].copy(pieces)
        else:
            for piece in pieces:
                piece()


@lru_cache(4096)
def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


class _CopyStream:
    """A thread, with a stream of its own on a GPU."""

    def __init__(self, device: torch.device, inward: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "copy-in" if inward else "copy-out", bind_thread, (device,))
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def copy(self, pieces: list[Piece]) -> Future[None]:
        """The copy starts once all that has been launched so far has run."""
        launched = torch.cuda.current_stream().record_event() if self._stream else None
        return self._thread.submit(self._copy, pieces, launched)

    def _copy(self, pieces: list[Piece], launched: torch.cuda.Event | None) -> None:
        with torch.cuda.stream(self._stream):
            if launched:
                launched.synchronize()
            for piece in pieces:
                with heartbeat.watched():
                    piece()
