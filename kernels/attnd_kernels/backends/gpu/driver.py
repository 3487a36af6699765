"""A few calls straight to the CUDA driver. Through torch, each costs more than a decode step's kernel, or
cannot be made at all.

They act on the thread's current context: see `use_device`.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

_NOT_READY, _OUT_OF_MEMORY = 600, 2
_NO_TIMING, _NON_BLOCKING, _RELAXED_CAPTURE = 2, 1, 2

_SIGNATURES = {
    "cuMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_void_p, c_char_p, c_size_t, c_void_p),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_void_p,),
    "cuStreamCreate": (c_void_p, c_uint),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostGetDevicePointer_v2": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
}


@cache
def _library() -> Any:
    library = ctypes.CDLL("libcuda.so.1")
    for name, signature in _SIGNATURES.items():
        getattr(library, name).argtypes = signature
    return library


def use_device(index: int) -> None:
    """Makes torch's context on that device the thread's. A new thread may have none."""
    _check(_library().cuCtxSetCurrent(_primary_context(index)))


@cache
def _primary_context(index: int) -> c_void_p:
    context = c_void_p()
    _check(_library().cuDevicePrimaryCtxRetain(byref(context), index))
    return context


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Starts a copy between two addresses. Host memory must be pinned, and stay so until the copy has run."""
    if result := _library().cuMemcpyAsync(target, source, size, stream):
        raise _error(result)


def pin(address: int, size: int) -> bool:
    """Pins host memory for good. Returns whether the system allowed it."""
    return not _library().cuMemHostRegister_v2(address, size, 0)


def is_reachable(pinned: int) -> bool:
    """Whether a kernel can use that host address as it is. Some systems map pinned memory elsewhere."""
    mapped = c_void_p()
    return not _library().cuMemHostGetDevicePointer_v2(byref(mapped), pinned, 0) and mapped.value == pinned


class Memory:
    """Device memory that torch's allocator knows nothing of. It may be made while a graph is captured."""

    def __init__(self, size: int) -> None:
        self._library, self._handle = _library(), c_void_p()
        with _outside_any_graph():
            _check(self._library.cuMemAlloc_v2(byref(self._handle), size))
        self.address = self._handle.value or 0
        # With this, `torch.as_tensor` makes a tensor of bytes that keeps the memory alive.
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self.address, False),
            "version": 2,
        }

    def __del__(self) -> None:
        if self._handle:
            self._library.cuMemFree_v2(self._handle)  # which waits for the kernels that may still read it

    def write(self, content: bytes) -> None:
        """Copies on a stream of its own, so that it waits for nothing else, and no graph records it."""
        library, stream = self._library, c_void_p()
        with _outside_any_graph():
            _check(library.cuStreamCreate(byref(stream), _NON_BLOCKING))
            try:
                _check(library.cuMemcpyHtoDAsync_v2(self._handle, content, len(content), stream))
                _check(library.cuStreamSynchronize(stream))
            finally:
                library.cuStreamDestroy_v2(stream)


@contextmanager
def _outside_any_graph() -> Iterator[None]:
    """Lets this thread allocate and wait during a capture, which the driver would otherwise abort."""
    exchange, mode = _library().cuThreadExchangeStreamCaptureMode, c_int(_RELAXED_CAPTURE)
    _check(exchange(byref(mode)))
    try:
        yield
    finally:
        exchange(byref(mode))


class Event:
    def __init__(self, timed: bool = False) -> None:
        self._library, self._handle = _library(), c_void_p()
        if result := self._library.cuEventCreate(byref(self._handle), 0 if timed else _NO_TIMING):
            raise _error(result)

    def __del__(self) -> None:
        if self._handle:
            self._library.cuEventDestroy_v2(self._handle)

    def record(self, stream: int) -> None:
        if result := self._library.cuEventRecord(self._handle, stream):
            raise _error(result)

    def has_passed(self) -> bool:
        result: int = self._library.cuEventQuery(self._handle)
        if result not in (0, _NOT_READY):
            raise _error(result)
        return not result

    def wait(self) -> None:
        if result := self._library.cuEventSynchronize(self._handle):
            raise _error(result)

    def seconds_since(self, earlier: "Event") -> float:
        milliseconds = c_float()
        if result := self._library.cuEventElapsedTime(byref(milliseconds), earlier._handle, self._handle):
            raise _error(result)
        return milliseconds.value / 1000


def _check(result: int) -> None:
    if result:
        raise _error(result)


def _error(result: int) -> RuntimeError:
    return RuntimeError(
        "CUDA is out of memory" if result == _OUT_OF_MEMORY else f"CUDA driver error {result}"
    )
