"""A KV cache: a block table and a length for each layer."""

import time
from dataclasses import dataclass, field

import numpy as np

from attnd.engine.kv_cache.block_pool import BlockTable
from attnd.ipc.commands import Description
from attnd_kernels.pages import UNIT, Pages, PageTable, pages_for

LAYER_BYTES = 256  # about what a layer with any pages takes on the host, besides its table

_NO_PAGES: PageTable = np.empty(0, np.int32)


@dataclass(slots=True)
class Layer:
    """It changes in place only while its table has one holder, so that a fork can copy references alone."""

    blocks: BlockTable
    length: int


@dataclass(slots=True, eq=False)
class KVCache:
    id: str
    tenant: int
    pages: Pages
    layer_count: int
    ttl_seconds: float
    name: str | None = None
    is_snapshot: bool = False  # an export's fork, which no client can see
    layers: dict[int, Layer] = field(default_factory=dict)  # only those that hold tokens
    last_starts: dict[int, int] = field(default_factory=dict)  # by layer, if its last change was an append
    table_bytes: int = 0  # that its block tables are charged
    used: float = field(default_factory=time.monotonic)

    def length(self, layer: int) -> int:
        return self.layers[layer].length if layer in self.layers else 0

    def table(self, layer: int) -> PageTable:
        return self.layers[layer].blocks.table if layer in self.layers else _NO_PAGES

    def touch(self) -> None:
        self.used = time.monotonic()

    def describe(self, idle_seconds: float = 0) -> Description:
        lengths = [0] * self.layer_count
        for index, layer in self.layers.items():
            lengths[index] = layer.length
        size = sum(map(pages_for, lengths)) * self.pages.units * UNIT + self.table_bytes
        shape = self.pages.shape
        return Description(
            self.id, shape, self.ttl_seconds, lengths, self.name, size, idle_seconds, self.tenant
        )


def table_bytes(length: int) -> int:
    """What the block table of a layer is charged. Each fork pays, so that it has room for its own copy."""
    return LAYER_BYTES + _NO_PAGES.itemsize * pages_for(length) if length else 0
