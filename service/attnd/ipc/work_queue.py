"""The order in which waiting work runs, in the engine and in the offload processes."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class WorkQueue(Generic[T]):
    """Shortest job first would starve long work, and FIFO would put short work behind all of it.

    So `pop` alternates between the two.
    """

    def __init__(self) -> None:
        self._places: dict[T, tuple[float, int]] = {}  # each item's size and number
        self._by_size: list[tuple[float, int, T]] = []
        self._by_number: list[tuple[int, T]] = []
        self._is_turn_of_oldest = False

    def __len__(self) -> int:
        return len(self._places)

    def __contains__(self, item: T) -> bool:
        return item in self._places

    def push(self, item: T, size: float, number: int) -> None:
        """`number` is unique, and lower for older work."""
        self._places[item] = size, number
        insort(self._by_size, (size, number, item))
        insort(self._by_number, (number, item))

    def remove(self, item: T) -> T:
        size, number = self._places.pop(item)
        del self._by_size[bisect_left(self._by_size, (size, number))]
        del self._by_number[bisect_left(self._by_number, (number,))]
        return item

    def pop(self) -> T:
        self._is_turn_of_oldest = not self._is_turn_of_oldest
        return self.remove(self._by_number[0][-1] if self._is_turn_of_oldest else self._by_size[0][-1])
