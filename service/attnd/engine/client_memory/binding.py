"""One request's tensors in a client's memory. On a GPU the kernel reads and writes them in place."""

from collections.abc import Mapping

import torch

from attnd.engine.client_memory.cuda import CudaMemory
from attnd.engine.client_memory.posix import SystemMemory
from attnd.engine.task import TaskCoroutine
from attnd.ipc.messages import RegionRef, RegionTensors
from attnd_kernels.backends.base import Job

ClientMemory = SystemMemory | CudaMemory


class RegionBinding:
    """One request's use of its regions, which stay open until it ends."""

    def __init__(self, tensors: RegionTensors, memories: dict[str, ClientMemory]) -> None:
        self.tensors, self.memories = tensors, memories
        self._to_copy = dict(tensors.outputs)  # the outputs that the kernel does not write itself

    def load(self, device: torch.device) -> TaskCoroutine[dict[str, torch.Tensor]]:
        tensors = {}
        for name, (region, offset, size, shape, dtype_name) in self.tensors.inputs.items():
            # A bool's byte may be anything. As integers, a mask is checked and copied.
            dtype = getattr(torch, "uint8" if dtype_name == "bool" else dtype_name)
            if size:
                content = yield from self.memories[region].read(offset, size, device)
                tensors[name] = content.view(dtype).view(shape)
            else:
                tensors[name] = torch.empty(shape, dtype=dtype, device=device)
        return tensors

    def write_in_place(self, job: Job) -> bool:
        """Points the job's outputs at the client's memory where it can. Returns whether it did for any."""
        read = [(tensor.data_ptr(), tensor.nbytes) for tensor in job.inputs.values()]
        for name, ref in self.tensors.outputs.items():
            own = job.outputs[name]
            if own.nbytes and (room := self._view(ref._replace(size=own.nbytes))) is not None:
                start = room.data_ptr()
                is_apart = all(start + own.nbytes <= at or at + size <= start for at, size in read)
                if is_apart and job.write_to(name, room.view(own.dtype).view(own.shape)):
                    del self._to_copy[name]
        return len(self._to_copy) < len(self.tensors.outputs)

    def is_all_in_place(self) -> bool:
        return not self._to_copy and all(self._view(ref) is not None for ref in self.tensors.inputs.values())

    def store(self, outputs: Mapping[str, torch.Tensor]) -> TaskCoroutine[None]:
        """Copies the other outputs. That follows the kernel, so an output may overwrite an input."""
        for name, ref in self._to_copy.items():
            tensor = outputs[name].contiguous()
            assert tensor.nbytes <= ref.size
            if tensor.nbytes:
                content = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
                yield from self.memories[ref.region].write(ref.offset, content)

    def _view(self, ref: RegionRef) -> torch.Tensor | None:
        return self.memories[ref.region].view(ref.offset, ref.size)
