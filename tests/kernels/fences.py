"""Device memory with nothing mapped on either side, so that touching one byte outside it faults.

PyTorch's allocator cannot give that: it rounds sizes up, and puts blocks side by side.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64
from types import SimpleNamespace

import torch

PINNED, ON_DEVICE, READ_WRITE = 1, 1, 3  # from cuda.h


def fenced(tensor, at_end):
    """A contiguous copy that ends, or else starts, where its mapping does. It is never freed."""
    size = tensor.numel() * tensor.element_size()
    memory = _map(size, tensor.device.index)
    place = memory[-size:] if at_end else memory[:size]
    return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _map(least, device):
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name, *arguments):
        status = getattr(driver, name)(*arguments)
        assert status == 0, f"{name} gave CUDA error {status}"

    properties = (c_int * 8)(PINNED, 0, ON_DEVICE, device)  # a CUmemAllocationProp
    access = (c_int * 3)(ON_DEVICE, device, READ_WRITE)  # a CUmemAccessDesc
    page, reserved, handle, zero = c_size_t(), c_uint64(), c_uint64(), c_uint64(0)
    call("cuMemGetAllocationGranularity", byref(page), properties, 0)
    size = c_size_t(-(-least // page.value) * page.value)
    call("cuMemAddressReserve", byref(reserved), c_size_t(size.value + 2 * page.value), zero, zero, zero)
    start = c_uint64(reserved.value + page.value)
    call("cuMemCreate", byref(handle), size, properties, zero)
    call("cuMemMap", start, size, zero, handle, zero)
    call("cuMemSetAccess", start, size, access, c_size_t(1))
    interface = {"shape": (size.value,), "typestr": "|u1", "data": (start.value, False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=f"cuda:{device}")
    assert memory.data_ptr() == start.value, "torch made a copy"
    return memory
