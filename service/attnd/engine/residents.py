"""Tensors that stay on the device between requests, for as long as nothing else needs their room."""

from collections import OrderedDict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch

from attnd.engine.pool import Holding, Pool
from attnd.errors import ref_not_found
from attnd_kernels.pages import UNIT


@dataclass(slots=True, eq=False)
class Resident:
    holding: Holding  # of one block
    shape: torch.Size
    dtype: torch.dtype
    users: int = 0
    listed: bool = False  # once it is not, its last user frees it


class Residents:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._listed: OrderedDict[str, Resident] = OrderedDict()  # the least recently used first

    def __contains__(self, tensor_id: str) -> bool:
        return tensor_id in self._listed

    def __len__(self) -> int:
        return len(self._listed)

    def use(self, ids: Collection[str]) -> list[Resident]:
        """They stay until `finish`, even if they are dropped."""
        if missing := [tensor_id for tensor_id in dict.fromkeys(ids) if tensor_id not in self._listed]:
            raise ref_not_found(missing)
        for tensor_id in ids:
            self._listed.move_to_end(tensor_id)
            self._listed[tensor_id].users += 1
        return [self._listed[tensor_id] for tensor_id in ids]

    def finish(self, residents: Iterable[Resident]) -> None:
        for resident in residents:
            resident.users -= 1
            self._free_if_unused(resident)

    def tensor(self, resident: Resident) -> torch.Tensor:
        """Where it lies until the pool is next compacted."""
        block = self._pool.block(resident.holding.table.item(0), resident.holding.units)
        return block.view(resident.dtype)[: resident.shape.numel()].view(resident.shape)

    def add(self, tensor_id: str, resident: Resident) -> None:
        resident.listed = self._listed.setdefault(tensor_id, resident) is resident

    def drop(self, tensor_id: str) -> None:
        if tensor_id not in self._listed:
            raise ref_not_found([tensor_id])
        resident = self._listed.pop(tensor_id)
        resident.listed = False
        self._free_if_unused(resident)

    def evict(self, size: int, count: int = 0) -> bool:
        """Frees that many bytes and that many tensors; or, if it cannot, nothing."""
        leaving: list[str] = []
        for tensor_id, resident in self._listed.items():
            if size <= 0 and len(leaving) >= count:
                break
            if not resident.users:
                leaving.append(tensor_id)
                size -= resident.holding.units * UNIT
        if size > 0 or len(leaving) < count:
            return False
        residents = [self._listed.pop(tensor_id) for tensor_id in leaving]
        self._pool.release([resident.holding for resident in residents])
        return True

    def _free_if_unused(self, resident: Resident) -> None:
        if not resident.users and not resident.listed:
            self._pool.release([resident.holding])
