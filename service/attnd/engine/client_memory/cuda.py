"""A client's memory on the GPU, through CUDA's IPC. Kernels read it where it lies."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch

from attnd.engine.task import TaskCoroutine
from attnd.errors import invalid, shown
from attnd.ipc.commands import CUDA_HANDLE_BYTES, CudaRegion

_LAZY_PEER_ACCESS, _DEVICE_ORDINAL = 1, 9


class _Handle(ctypes.Structure):
    _fields_ = (("content", ctypes.c_ubyte * CUDA_HANDLE_BYTES),)


class CudaMemory:
    kind = "cuda"

    def __init__(self, region: CudaRegion, device: torch.device) -> None:
        if device.type != "cuda":
            raise invalid("the region is CUDA memory, but this server runs on the CPU: use system memory")
        if region.device_id != device.index:
            raise invalid(f"device_id is {shown(region.device_id)}, but this server's GPU is {device.index}")
        self.region, self._device, self._address = region, device, c_uint64()
        handle = _Handle.from_buffer_copy(region.handle)
        if result := _driver().cuIpcOpenMemHandle_v2(byref(self._address), handle, _LAZY_PEER_ACCESS):
            raise invalid(
                f"raw_handle does not open ({_error_name(result)}): it must come from cudaIpcGetMemHandle, "
                "in a living process that shares this server's host and GPU, and its IPC and PID namespaces"
            )
        try:
            self._content = self._as_tensor()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        torch.cuda.synchronize(self._device)  # a request that failed may have left work behind
        _driver().cuIpcCloseMemHandle(self._address)

    def view(self, offset: int, size: int) -> torch.Tensor | None:
        """Those bytes where they lie, if a kernel can use them there."""
        return None if (self._address.value + offset) % 16 else self._content[offset : offset + size]

    def read(self, offset: int, size: int, device: torch.device) -> TaskCoroutine[torch.Tensor]:
        yield from ()
        content = self._content[offset : offset + size]
        if device != self._device:
            return content.to(device)
        return content.clone() if content.data_ptr() % 16 else content

    def write(self, offset: int, content: torch.Tensor) -> TaskCoroutine[None]:
        yield from ()
        self._content[offset : offset + len(content)].copy_(content)
        torch.cuda.current_stream(self._device).synchronize()

    def _as_tensor(self) -> torch.Tensor:
        start, size, ordinal, address = c_uint64(), c_size_t(), c_int(-1), self._address
        _driver().cuMemGetAddressRange_v2(byref(start), byref(size), address)
        _driver().cuPointerGetAttribute(byref(ordinal), _DEVICE_ORDINAL, address)
        if ordinal.value != self._device.index:
            raise invalid("raw_handle is memory of another GPU, but must be on this server's")
        wanted, there = self.region.byte_size, max(start.value + size.value - address.value, 0)
        if wanted > there:
            raise invalid(f"byte_size is {shown(wanted)}, but raw_handle's allocation has {there} bytes")
        described = {"shape": (wanted,), "typestr": "|u1", "data": (address.value, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device=self._device)


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _error_name(result: int) -> str:
    name = c_char_p()
    _driver().cuGetErrorName(result, byref(name))
    return name.value.decode() if name.value else f"error {result}"
