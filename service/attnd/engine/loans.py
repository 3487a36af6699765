"""An order's tensors in a caller's memory. On a GPU the kernel reads and writes them where they lie."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from attnd.engine.cuda_memory import CudaMemory
from attnd.engine.messages import RegionSlot, Shared
from attnd.engine.system_memory import SystemMemory
from attnd.engine.tasks import Steps
from attnd_kernels.backends.base import Job

Memory = SystemMemory | CudaMemory

REMEMBERED = 256


class Repeat(NamedTuple):
    """A job that holds no memory but the caller's."""

    job: Job
    seconds: float  # estimated


class Loan:
    """One order's use of its regions, which stay open meanwhile."""

    def __init__(
        self, shared: Shared, memories: Mapping[str, Memory], repeats: dict[Hashable, Repeat]
    ) -> None:
        self.shared, self.memories, self._repeats = shared, memories, repeats
        self._key = shared.key, *memories.values()  # a name may pass to other memory
        self._to_copy = dict(shared.outputs)  # those that the kernel does not write itself

    def recall(self) -> Repeat | None:
        return self._repeats.get(self._key)

    def load(self, device: torch.device) -> Steps[dict[str, torch.Tensor]]:
        tensors = {}
        for name, (region, offset, size, shape, dtype_name) in self.shared.inputs.items():
            # A bool's byte may be anything. As integers, a mask is checked and copied.
            dtype = getattr(torch, "uint8" if dtype_name == "bool" else dtype_name)
            if size:
                content = yield from self.memories[region].read(offset, size, device)
                tensors[name] = content.view(dtype).view(shape)
            else:
                tensors[name] = torch.empty(shape, dtype=dtype, device=device)
        return tensors

    def lend_outputs(self, job: Job, seconds: float) -> bool:
        """Whether the job now writes any to the caller's memory. It is remembered if it writes them all."""
        read = [(tensor.data_ptr(), tensor.nbytes) for tensor in job.inputs.values()]
        for name, slot in self.shared.outputs.items():
            own = job.outputs[name]
            if own.nbytes and (room := self._view(slot._replace(size=own.nbytes))) is not None:
                start = room.data_ptr()
                is_apart = all(start + own.nbytes <= at or at + size <= start for at, size in read)
                if is_apart and job.write_to(name, room.view(own.dtype).view(own.shape)):
                    del self._to_copy[name]
        is_in_place = not self._to_copy and all(
            self._view(s) is not None for s in self.shared.inputs.values()
        )
        if self.shared.key and is_in_place and job.is_repeatable():
            if len(self._repeats) >= REMEMBERED:
                del self._repeats[next(iter(self._repeats))]
            self._repeats[self._key] = Repeat(job, seconds)
        return len(self._to_copy) < len(self.shared.outputs)

    def store(self, outputs: Mapping[str, torch.Tensor]) -> Steps[None]:
        """Only after the kernel, so that an output may take an input's place."""
        for name, slot in self._to_copy.items():
            tensor = outputs[name].contiguous()
            assert tensor.nbytes <= slot.size
            if tensor.nbytes:
                content = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
                yield from self.memories[slot.region].write(slot.offset, content)

    def _view(self, slot: RegionSlot) -> torch.Tensor | None:
        return self.memories[slot.region].view(slot.offset, slot.size)
