"""Makes caches of the index's records at start. Their pages stay on the disk until a call names them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from attnd.engine.kv_cache.cache import KVCache, Layer, gap_of
from attnd.engine.kv_cache.columns import Ids
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd.engine.tiers.disk import DiskBlocks
from attnd.engine.tiers.index import Record
from attnd.engine.tiers.records import NO_APPEND, Tables
from attnd.engine.tiers.sync import Saved
from attnd_kernels.pages import pages_for
from attnd_kernels.spec.kv_layout import KVLayout
from attnd_kernels.spec.ranges import Ints

START, UNITS, CHECKSUM, TENANT = range(4)  # the columns that describe a block

KnownLayers = dict[tuple[bytes, int, int], Layer]  # by page ids, length and window start


def without_conflicts(records: Sequence[Record], tenant_ids: Mapping[str, int]) -> list[Record]:
    """Leaves out the records that disagree over some bytes, as they do if the index has lost a write."""
    listed, runs = _listed_blocks(records, tenant_ids)
    blocks, of_entry = _distinct(listed)
    starts, stops = blocks[:, START], blocks[:, START] + blocks[:, UNITS]
    overlaps = np.zeros(len(blocks), bool)
    overlaps[1:] = starts[1:] < np.maximum.accumulate(stops)[:-1]
    overlaps[:-1] |= stops[:-1] > starts[1:]
    return [record for record, run in zip(records, runs, strict=True) if not overlaps[of_entry[run]].any()]


def load_caches(
    records: Sequence[Record], tenant_ids: Mapping[str, int], registry: PageRegistry, disk: DiskBlocks
) -> Iterator[tuple[KVCache, Saved]]:
    """Forks go on sharing: records get the same page for the same block, and one layer for equal ones."""
    listed, runs = _listed_blocks(records, tenant_ids)
    distinct, of_entry = _distinct(listed)
    blocks = disk.adopt(distinct[:, START], distinct[:, UNITS], distinct[:, CHECKSUM])
    pages = np.empty(len(blocks), np.int32)
    for tenant in np.unique(distinct[:, TENANT]).tolist():
        its = distinct[:, TENANT] == tenant
        pages[its] = registry.create(distinct[its, UNITS], tenant)
    registry.stored[pages], registry.is_dirty[pages] = blocks, False

    registry.references[pages] += 1
    layers: KnownLayers = {}
    for record, run in zip(records, runs, strict=True):
        tables, its_blocks = Tables.decode(record.tables), blocks[of_entry[run]]
        tenant = tenant_ids[record.header.tenant]
        cache = _cache_of(record, tables, tenant, pages[of_entry[run]], registry, layers)
        disk.refer(its_blocks)
        yield (
            cache,
            Saved(record.header, its_blocks, int(tables.layers["length"].max(initial=0)), cache.changed),
        )
    registry.dereference(pages)  # which frees those that hold only truncated tokens


def _cache_of(
    record: Record, tables: Tables, tenant: int, ids: Ids, registry: PageRegistry, known: KnownLayers
) -> KVCache:
    header, sinks = record.header, record.header.windows.sink_tokens
    pages = registry.device.pages(header.shape)
    cache = KVCache(record.id, tenant, pages, header.layers, header.ttl_seconds, header.name, header.windows)
    cache.is_pinned, cache.is_whole, cache.is_recovered = False, header.is_whole, not header.is_whole
    first, packed, size = 0, ids.tobytes(), ids.itemsize
    for index, length, window_start, last_append, count in tables.layers.tolist():
        if header.truncated_to is not None and header.truncated_to < length:
            length = header.truncated_to
            window_start = window_start if length > sinks else 0
        if layer := known.get(key := (packed[first * size : (first + count) * size], length, window_start)):
            layer.blocks.holders += 1
            cache.layers[index] = layer
        elif length:
            gap = gap_of(sinks, window_start)
            kept = ids[first : first + pages_for(length) - gap.pages].copy()
            blocks = registry.add_table(kept, pages.units, tenant, is_pinned=False)
            cache.layers[index] = known[key] = Layer(blocks, length, window_start, gap)
        if header.is_whole and last_append != NO_APPEND:
            cache.last_starts[index] = last_append
        first += count
    return cache


def _listed_blocks(records: Sequence[Record], tenant_ids: Mapping[str, int]) -> tuple[Ints, list[slice]]:
    """A row for each page of each record, and each record's run of those rows."""
    pages = [Tables.decode(record.tables).pages for record in records]
    runs = [slice(*run) for run in pairwise(accumulate(map(len, pages), initial=0))]
    listed = np.empty((sum(map(len, pages)), 4), np.int64)
    for (_, header, _, _), its, run in zip(records, pages, runs, strict=True):
        listed[run, START], listed[run, CHECKSUM] = its["start"], its["checksum"]
        listed[run, UNITS], listed[run, TENANT] = (
            KVLayout.of(header.shape).page_units,
            tenant_ids[header.tenant],
        )
    return listed, runs


def _distinct(listed: Ints) -> tuple[Ints, Ints]:
    """As `np.unique` over rows with its inverse, which is far slower. The rows come out by their start."""
    order = np.lexsort(listed.T[::-1])
    is_first = np.ones(len(listed), bool)
    is_first[1:] = (np.diff(listed[order], axis=0) != 0).any(1)
    of_entry = np.empty(len(listed), np.int64)
    of_entry[order] = is_first.cumsum() - 1
    return listed[order[is_first]], of_entry
