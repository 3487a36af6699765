"""The state folder's parts alone, under faults that are too slow or too large to stage in a server."""

import os
import zlib
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from attnd.engine.kv_cache.block_pool import BlockPool, FreeList
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd.engine.tiers import copies, recovery
from attnd.engine.tiers.copies import Copier, Copy
from attnd.engine.tiers.disk import FILE_BYTES, DiskBlocks, PageFiles
from attnd.engine.tiers.index import Changes, Index, Record
from attnd.engine.tiers.records import LAYER, NO_APPEND, PAGE, Header, Tables
from attnd.ipc.commands import NO_WINDOWS
from attnd_kernels.pages import UNIT
from attnd_kernels.spec.cached import CacheShape
from tests.service.harness import wait_until

NARROW = CacheShape(1, 8, 8, "float16")  # a page is one unit


def record(cache_id, starts):
    """A cache with one token in each layer, in the pages at those units."""
    layers = np.array([(n, 1, 0, NO_APPEND, 1) for n in range(len(starts))], LAYER)
    tables = Tables(layers, np.array([(start, 0) for start in starts], PAGE)).encode()
    header = Header("default", None, len(starts), NARROW, NO_WINDOWS, 600, True, None, zlib.crc32(tables))
    return Record(cache_id, header, tables, 0)


def reopened(folder, has_pages=True):
    """The ids of the index's records, and what it reports."""
    index = Index(folder, health := Mock(), None)
    ids = {each.id for each in index.open(has_pages)}
    index._database.close()
    return ids, [call.args[0] for call in health.found_damage.mock_calls]


@pytest.mark.parametrize("table", ["headers", "tables"])
def test_a_damaged_page_of_the_index_costs_only_its_records(tmp_path, table):
    records = [record(f"a.{n:032}", [n, n + 1000]) for n in range(1000)]
    (index := Index(tmp_path, Mock(), None)).open(has_pages=False)
    index._write(Changes({r.id: r.header for r in records}, {r.id: r.tables for r in records}))
    index._database.close()
    rows = {r.id: r.id.encode() + (r.header.encode() if table == "headers" else r.tables) for r in records}
    content = bytearray((path := tmp_path / "index.sqlite").read_bytes())
    page = slice(first := content.index(rows[records[300].id]) // 4096 * 4096, first + 4096)
    untouched = {cache_id for cache_id, row in rows.items() if row not in content[page]}
    content[page] = bytes(4096)
    path.write_bytes(content)

    ids, (damage,) = reopened(tmp_path)
    assert ids == untouched and len(ids) > 950 and f"{len(ids)} caches could be read" in damage
    assert reopened(tmp_path) == (ids, [])


def test_an_index_that_is_missing_or_empty_is_reported_if_there_are_pages(tmp_path):
    assert "missing or empty" in reopened(tmp_path)[1][0]
    for has_pages in True, False:
        (tmp_path / "index.sqlite").write_bytes(b"")
        assert len(reopened(tmp_path, has_pages)[1]) == has_pages


def test_forks_share_their_equal_layers_again_after_a_restart(tmp_path):
    registry = PageRegistry(BlockPool(torch.zeros(UNIT, dtype=torch.uint8), UNIT, lambda used: None))
    disk = DiskBlocks(PageFiles(tmp_path), lambda used: None)
    records = [record(f"a.{n}", [0, 1, 2 + n]) for n in range(50)]
    caches = [cache for cache, _ in recovery.load_caches(records, {"default": 0}, registry, disk)]
    assert {tuple(blocks.holders for blocks in cache.tables()) for cache in caches} == {(50, 50, 1)}
    for cache in caches:
        registry.release(cache.tables(), is_pinned=False)
    assert registry.used == 0


def test_blocks_that_were_freed_one_by_one_rejoin_the_free_list_together(tmp_path, monkeypatch):
    disk = DiskBlocks(PageFiles(tmp_path), lambda used: None)
    for block in disk.allocate(np.ones(200, np.int64))[::2]:
        disk.release(np.array([block]))
    disk._discarding[-1][0].result()
    sorts, give_back = [], FreeList.give_back
    monkeypatch.setattr(FreeList, "give_back", lambda *given: sorts.append(give_back(*given)))
    assert disk.start[disk.allocate(np.ones(100, np.int64))].tolist() == list(range(0, 200, 2))
    assert len(sorts) == 1


def test_a_hole_frees_its_space_and_never_reaches_a_neighbour(tmp_path):
    (files := PageFiles(tmp_path)).write(0, memoryview(b"x" * 64 * UNIT))
    files.flush([(0, 64 * UNIT)])
    files.discard([(UNIT, UNIT), (15 * UNIT, 34 * UNIT), (63 * UNIT, FILE_BYTES)])
    units = b"x\0" + b"x" * 13 + bytes(34) + b"x" * 14 + b"\0"
    assert files.path(0).read_bytes() == b"".join(bytes([each]) * UNIT for each in units)
    assert files.path(0).stat().st_blocks * 512 <= 32 * UNIT
    assert files.paths() == [files.path(0)]


def test_a_read_that_stalls_is_given_up_and_never_touches_its_target(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "STALL_SECONDS", 0.1)
    files, memory, (held, release) = PageFiles(tmp_path), torch.ones(UNIT, dtype=torch.uint8), os.pipe()
    monkeypatch.setattr(files, "read", lambda offset, target: os.read(held, 1) and target.__setitem__(0, 7))
    copier, write = Copier(torch.device("cpu"), files), [Copy(memory.data_ptr(), 0, UNIT)]
    with pytest.raises(TimeoutError, match="has not answered"):
        copier.read([Copy(0, memory.data_ptr(), UNIT)]).result()
    with pytest.raises(TimeoutError):
        copier.write([], write)
    os.write(release, b".")
    wait_until(lambda: all(future.done() for future in copier._stalled))
    assert memory.eq(1).all() and copier.write([], write).result() == [zlib.crc32(memory.numpy())]
    os.close(held), os.close(release)
