"""Figures that the engine posts in the arena, where they can be read without asking it."""

from attnd.engine.arena import Arena, Block

BOARD_BYTES = 8


class Board:
    def __init__(self, arena: Arena, offset: int) -> None:
        self.offset = offset
        self._figures = arena.view(Block(offset, BOARD_BYTES)).cast("q")

    @property
    def cache_bytes(self) -> int:
        return self._figures[0]

    def post_cache_bytes(self, used: int) -> None:
        self._figures[0] = used
