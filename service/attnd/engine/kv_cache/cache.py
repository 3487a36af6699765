"""A KV cache: a block table and a length for each layer, and what its window has dropped."""

import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from attnd.engine.kv_cache.columns import NO_IDS, Ids, joined
from attnd.engine.kv_cache.page_registry import BlockTable
from attnd.ipc.commands import NO_WINDOWS, Description, Tier, Windows
from attnd_kernels.pages import NO_GAP, PAGE_TOKENS, UNIT, Gap, Pages, PageTable, pages_for
from attnd_kernels.spec.ranges import Ints

LAYER_BYTES = 256  # about what a layer with any pages takes on the host, besides its table


@dataclass(slots=True)
class Layer:
    """It changes in place only while its table has one holder, so that a fork can copy references alone."""

    blocks: BlockTable
    length: int
    window_start: int = 0  # it keeps its sink tokens, and every token from here on
    gap: Gap = NO_GAP  # the pages in between, which its table leaves out


class LayerUpdate(NamedTuple):
    """A layer of a cache is to end at the token `stop`, with new tokens from `start` on."""

    cache: "KVCache"
    layer: int
    start: int
    stop: int
    window_start: int = 0  # these two are as the layer will have them
    gap: Gap = NO_GAP

    @property
    def page_count(self) -> int:
        return pages_for(self.stop) - self.gap.pages

    def kept_pages(self) -> Ids:
        """Those of the layer's pages that it will still have, unless a fork shares one that is written."""
        if not (layer := self.cache.layers.get(self.layer)):
            return NO_IDS
        ids, first = layer.blocks.ids, self.gap.first
        if (freed := self.gap.pages - layer.gap.pages) > 0:
            ids = np.concatenate([ids[:first], ids[first + freed :]])
        return ids[: self.page_count]


@dataclass(slots=True, eq=False)
class KVCache:
    id: str
    tenant: int
    pages: Pages
    layer_count: int
    ttl_seconds: float
    name: str | None = None
    windows: Windows = NO_WINDOWS
    is_snapshot: bool = False  # an export's fork, which no client can see
    is_importing: bool = False
    layers: dict[int, Layer] = field(default_factory=dict)  # only those that hold tokens
    last_starts: dict[int, int] = field(default_factory=dict)  # by layer, if its last change was an append
    table_bytes: int = 0  # that its block tables are charged
    used: float = field(default_factory=time.monotonic)

    # For the tiers.
    is_pinned: bool = True  # its pages are on the device, or a request is bringing them there
    users: int = 0  # running requests, for which it stays pinned

    # For the state folder.
    changed: float = field(default_factory=time.monotonic)
    is_whole: bool = False  # the folder says that it has all of this cache, so a change needs a mark
    is_recovered: bool = False  # from a crash, and not yet acknowledged by a client
    is_rewriting: bool = False  # tokens are moving within its pages, which must not be saved meanwhile
    mark: int = 0  # the number of the index's write that has its last mark

    def length(self, layer: int) -> int:
        return self.layers[layer].length if layer in self.layers else 0

    def lengths(self) -> list[int]:
        lengths = [0] * self.layer_count
        for index, layer in self.layers.items():
            lengths[index] = layer.length
        return lengths

    def table(self, layer: int) -> PageTable:
        return self.layers[layer].blocks.table if layer in self.layers else NO_IDS

    def tables(self) -> list[BlockTable]:
        return [layer.blocks for layer in self.layers.values()]

    def page_ids(self) -> Ids:
        return joined([layer.blocks.ids for layer in self.layers.values()])

    def touch(self) -> None:
        self.used = time.monotonic()

    def update(self, layer: int, start: int, stop: int, window_start: int) -> LayerUpdate:
        gap = gap_of(self.windows.sink_tokens, window_start)
        return LayerUpdate(self, layer, start, stop, window_start, gap)

    def appending(self, layer: int, start: int, stop: int) -> LayerUpdate:
        """The update that appends those tokens, and moves the layer's window up."""
        if self.windows.window is None or (window := self.windows.of_layer(layer)) is None:
            return LayerUpdate(self, layer, start, stop)
        window_start = self.layers[layer].window_start if layer in self.layers else 0
        return self.update(layer, start, stop, max(window_start, start - window if stop > start else 0))

    def window_start_after_cut(self, layer: int, length: int) -> int:
        return self.layers[layer].window_start if length > self.windows.sink_tokens else 0

    def slots_of_kept(self, index: int, first: int, count: int) -> Ints:
        """Where a run of a layer's kept tokens stands in its table. The run skips the dropped tokens."""
        layer, sinks, kept = self.layers[index], self.windows.sink_tokens, np.arange(first, first + count)
        return layer.gap.close(kept + (kept >= sinks) * max(layer.window_start - sinks, 0))

    def describe(self, tier: Tier, idle_seconds: float = 0) -> Description:
        starts, pages = [0] * self.layer_count, 0
        for index, layer in self.layers.items():
            starts[index], pages = layer.window_start, pages + len(layer.blocks.ids)
        size = pages * self.pages.units * UNIT + self.table_bytes
        return Description(
            self.id,
            self.pages.shape,
            self.ttl_seconds,
            self.lengths(),
            self.name,
            size,
            idle_seconds,
            self.tenant,
            self.windows,
            starts,
            tier,
            self.is_recovered,
        )


def gap_of(sink_tokens: int, window_start: int) -> Gap:
    """The pages that hold neither a sink token nor one of the window."""
    first = pages_for(sink_tokens)
    return Gap(first, pages) if (pages := window_start // PAGE_TOKENS - first) > 0 else NO_GAP


def table_bytes(pages: int) -> int:
    """What the block table of a layer is charged. Each fork pays, so that it has room for its own copy."""
    return LAYER_BYTES + NO_IDS.itemsize * pages
