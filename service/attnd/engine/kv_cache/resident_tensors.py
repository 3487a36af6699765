"""Tensors that stay on the device between requests, for as long as nothing else needs their room."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from attnd.engine.kv_cache.block_pool import BlockPool, BlockTable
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


class ResidentTensors:
    """Each tenant has its own, even where the ids are equal."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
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
        return [self._listed[tenant, tensor_id] for tensor_id in ids]

    def unpin(self, residents: Iterable[ResidentTensor]) -> None:
        for resident in residents:
            resident.pins -= 1
            self._free_if_unused(resident)

    def tensor(self, resident: ResidentTensor) -> torch.Tensor:
        """A view of the pool, which a compaction makes stale."""
        block = self._pool.block(resident.blocks.table.item(0), resident.blocks.units)
        return block.view(resident.dtype)[: resident.shape.numel()].view(resident.shape)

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
        residents = [self._listed.pop(key) for key in leaving]
        self._pool.release([resident.blocks for resident in residents])
        return True

    def _free_if_unused(self, resident: ResidentTensor) -> None:
        if not resident.pins and not resident.listed:
            self._pool.release([resident.blocks])
