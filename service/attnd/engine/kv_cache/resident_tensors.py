"""Tensors that stay on the device between requests, for as long as nothing else needs their room."""

import math
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from attnd.engine.kv_cache.page_registry import BlockTable, PageRegistry
from attnd.errors import ref_not_found
from attnd_kernels.pages import UNIT

Key = tuple[int, str]  # a tenant, and a tensor's id


@dataclass(slots=True, eq=False)
class ResidentTensor:
    blocks: BlockTable  # of one block
    shape: torch.Size
    dtype: torch.dtype
    pins: int = 0
    listed: bool = False  # can be found by its id; once it cannot, its last `unpin` frees it
    used: float = field(default_factory=time.monotonic)


class ResidentTensors:
    """Each tenant has its own, even where the ids are equal."""

    def __init__(self, registry: PageRegistry) -> None:
        self._registry = registry
        self.bytes = 0
        self._listed: OrderedDict[Key, ResidentTensor] = OrderedDict()  # the least recently used first

    def __contains__(self, key: Key) -> bool:
        return key in self._listed

    def __len__(self) -> int:
        return len(self._listed)

    def pin(self, tenant: int, ids: Collection[str]) -> list[ResidentTensor]:
        """The tensors stay until `unpin`, even if they are dropped. Raises `ref_not_found`."""
        if missing := [each for each in dict.fromkeys(ids) if (tenant, each) not in self._listed]:
            raise ref_not_found(missing)
        for tensor_id in ids:
            self._listed.move_to_end((tenant, tensor_id))
            self._listed[tenant, tensor_id].pins += 1
            self._listed[tenant, tensor_id].used = time.monotonic()
        return [self._listed[tenant, tensor_id] for tensor_id in ids]

    def unpin(self, residents: Iterable[ResidentTensor]) -> None:
        for resident in residents:
            resident.pins -= 1
            self._free_if_unused(resident)

    def tensor(self, resident: ResidentTensor) -> torch.Tensor:
        """A view of the pool, which a compaction makes stale."""
        block = self._registry.device.block(resident.blocks.table.item(0), resident.blocks.units)
        return block.view(resident.dtype)[: resident.shape.numel()].view(resident.shape)

    def wrap(self, blocks: BlockTable, like: torch.Tensor) -> ResidentTensor:
        """A pinned tensor in that block. Fill it, and then `add` it."""
        self.bytes += blocks.units * UNIT
        return ResidentTensor(blocks, like.shape, like.dtype, pins=1)

    def add(self, key: Key, resident: ResidentTensor) -> None:
        resident.listed = self._listed.setdefault(key, resident) is resident

    def drop(self, tenant: int, tensor_id: str) -> None:
        if not (resident := self._listed.pop((tenant, tensor_id), None)):
            raise ref_not_found([tensor_id])
        resident.listed = False
        self._free_if_unused(resident)

    def evict(self, size: int, count: int = 0, tenant: int | None = None) -> bool:
        """Frees at least `size` bytes and `count` tensors, least recently used first; or else nothing.

        With `tenant`, it frees only that one's.
        """
        leaving: list[Key] = []
        for key, resident in self._listed.items():
            if size <= 0 and len(leaving) >= count:
                break
            if not resident.pins and tenant in (None, resident.blocks.tenant):
                leaving.append(key)
                size -= resident.blocks.units * UNIT
        if size > 0 or len(leaving) < count:
            return False
        self._free([self._listed.pop(key) for key in leaving])
        return True

    def evict_oldest(self, before: float = math.inf) -> int:
        """Frees the least recently used one, if it was last used before then. Returns its bytes, or 0."""
        key = next((key for key, resident in self._listed.items() if not resident.pins), None)
        if key is None or self._listed[key].used >= before:
            return 0
        self._free([resident := self._listed.pop(key)])
        return resident.blocks.units * UNIT

    def _free_if_unused(self, resident: ResidentTensor) -> None:
        if not resident.pins and not resident.listed:
            self._free([resident])

    def _free(self, residents: list[ResidentTensor]) -> None:
        self.bytes -= sum(resident.blocks.units for resident in residents) * UNIT
        self._registry.release([resident.blocks for resident in residents])
