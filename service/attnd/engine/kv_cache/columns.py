"""Rows that are named by small integers and kept in NumPy columns, since there may be millions of them."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]
Flags = NDArray[np.bool_]

NO_IDS: Ids = np.empty(0, np.int32)
ABSENT = -1


class ColumnTable:
    """Each public array of a subclass is a column. Allocating rows may replace the columns."""

    def __init__(self) -> None:
        self._free, self._free_count, self.rows = NO_IDS, 0, 0  # `_free` is a stack

    def __len__(self) -> int:
        return self.rows - self._free_count

    def _allocate_rows(self, count: int) -> Ids:
        """The caller fills every column of them."""
        if count > self._free_count:
            self._grow(max(2 * self.rows, len(self) + count, 1024))
        self._free_count -= count
        return self._free[self._free_count : self._free_count + count][::-1].copy()

    def _free_rows(self, ids: Ids) -> None:
        self._free[self._free_count : self._free_count + len(ids)] = ids
        self._free_count += len(ids)

    def _grow(self, rows: int) -> None:
        for name, column in vars(self).items():
            if isinstance(column, np.ndarray) and not name.startswith("_"):
                setattr(self, name, extended(column, rows, 0))
        free = np.concatenate([np.arange(rows - 1, self.rows - 1, -1, dtype=np.int32), self._free])
        self._free, self._free_count, self.rows = free, self._free_count + rows - self.rows, rows


def extended(column: NDArray[np.generic], rows: int, value: int) -> NDArray:  # type: ignore[type-arg]
    return np.concatenate([column, np.full(rows - len(column), value, column.dtype)])


def joined(tables: list[Ids]) -> Ids:
    return tables[0] if len(tables) == 1 else np.concatenate([*tables, NO_IDS])
