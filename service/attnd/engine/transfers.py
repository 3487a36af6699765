"""Copies tensors between the arena and the device. Large copies run beside the kernels."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from attnd.engine.arena import Arena, Slot
from attnd.engine.devices import bind_thread
from attnd.engine.tasks import Steps

Pairs = list[tuple[torch.Tensor, torch.Tensor]]  # targets and sources


class Transfers:
    """A copy of more than `piece_bytes` is large."""

    def __init__(self, arena: Arena, device: torch.device, piece_bytes: int) -> None:
        self._memory, self._piece_bytes = arena.memory, piece_bytes
        self._inward, self._outward = (_Lane(device, piece_bytes, name) for name in ("copy-in", "copy-out"))

    def load(self, slots: Mapping[str, Slot], device: torch.device) -> Steps[dict[str, torch.Tensor]]:
        """One copy for all of a request's tensors; none on the CPU."""
        if filled := [slot for slot in slots.values() if slot.size]:
            first = min(slot.offset for slot in filled)
            count = max(slot.offset + slot.size for slot in filled) - first
            data = torch.frombuffer(self._memory, dtype=torch.uint8, count=count, offset=first)
            if count <= self._piece_bytes or device.type == "cpu":
                data = data.to(device)
            else:
                source, data = data, torch.empty_like(data, device=device)
                yield self._inward.copy([(data, source)])
        tensors = {}
        for name, slot in slots.items():
            dtype = getattr(torch, slot.dtype)
            if not slot.size:
                tensors[name] = torch.empty(slot.shape, dtype=dtype, device=device)
                continue
            start = slot.offset - first
            piece = data[start : start + slot.size]
            if piece.data_ptr() % 16 or start % dtype.itemsize:  # safetensors promises no alignment
                piece = piece.clone()
            tensors[name] = piece.view(dtype).view(slot.shape)
        return tensors

    def store(self, slots: Mapping[str, Slot], tensors: Mapping[str, torch.Tensor]) -> Steps[None]:
        pairs = [(self._on_host(slot), tensors[name]) for name, slot in slots.items() if slot.size]
        if sum(slot.size for slot in slots.values()) <= self._piece_bytes:
            for target, source in pairs:
                target.copy_(source)
        else:
            yield self._outward.copy([(target, source.contiguous()) for target, source in pairs])

    def _on_host(self, slot: Slot) -> torch.Tensor:
        dtype = getattr(torch, slot.dtype)
        count = slot.size // dtype.itemsize
        return torch.frombuffer(self._memory, dtype=dtype, count=count, offset=slot.offset).view(slot.shape)


class _Lane:
    """A thread, with a stream of its own on a GPU."""

    def __init__(self, device: torch.device, piece_bytes: int, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name, bind_thread, (device,))
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._piece_bytes = piece_bytes

    def copy(self, pairs: Pairs) -> Future[None]:
        """The tensors are contiguous. It starts once all that has been launched so far has run."""
        launched = torch.cuda.current_stream().record_event() if self._stream else None
        return self._thread.submit(self._copy, pairs, launched)

    def _copy(self, pairs: Pairs, launched: torch.cuda.Event | None) -> None:
        with torch.cuda.stream(self._stream):
            if launched:
                launched.synchronize()
            for target, source in pairs:
                # In pieces, since the device does one copy at a time in each direction.
                size = self._piece_bytes // target.element_size()
                for piece, its_source in zip(
                    target.view(-1).split(size), source.view(-1).split(size), strict=True
                ):
                    piece.copy_(its_source)
