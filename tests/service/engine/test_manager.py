"""The cache manager alone, for what a server does too quickly or too rarely to be seen from outside."""

import time

import numpy as np
import pytest
import torch

from attnd.engine.kv_cache.block_pool import BlockPool
from attnd.engine.kv_cache.manager import KVCacheManager
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import WaitUntil
from attnd.ipc.allocator import create_arena
from attnd.ipc.commands import Create, Fork
from attnd.ipc.shared_state import NO_QUOTA, SharedState
from attnd_kernels.pages import UNIT
from attnd_kernels.spec.cached import CacheShape

NARROW = CacheShape(1, 8, 8, "float16")  # a page is one unit


def finish(coroutine):
    """Returns its result, and how often it let other requests run."""
    for pauses in range(100_000):
        try:
            wait = next(coroutine)
        except StopIteration as end:
            return end.value, pauses
        assert not isinstance(wait, WaitUntil) or wait.is_true()
    raise AssertionError("it does not end")


def make(units, piece_units=4):
    shared = SharedState(create_arena(0))
    shared.max_caches[0] = shared.max_cache_bytes[0] = NO_QUOTA
    pool = BlockPool(torch.zeros(units * UNIT, dtype=torch.uint8), units * UNIT, lambda used: None)
    pool_manager = PoolManager(PageRegistry(pool), lambda: True, piece_units * UNIT, shared.max_cache_bytes)
    return pool_manager, KVCacheManager(pool_manager, lambda cache: False, shared)


def test_thousands_of_deep_forks_share_their_tables_and_expire_a_few_at_a_time():
    pool_manager, caches = make(1 << 18)
    source, _ = finish(caches.create(0, Create("source", NARROW, 1e-3, [1] * 1024)))
    for number in range(1000):
        finish(caches.fork(source, Fork("source", str(number))))
    assert {blocks.holders for blocks in source.tables()} == {1001}
    time.sleep(0.01)
    counts = []
    while caches.is_expiry_due():
        caches.expire(0.001)
        counts.append(len(caches.directory.by_id))
    assert counts[0] > 900 and counts[-1] == 0
    assert pool_manager.pool.used == 0


@pytest.mark.parametrize(("length", "is_copied"), [(10, False), (9, True)])
def test_a_write_during_a_snapshot_copies_the_page_only_if_it_is_among_the_snapshots_tokens(
    length, is_copied
):
    pool_manager, caches = make(64)
    cache, _ = finish(caches.create(0, Create("cache", NARROW, 60, [10])))
    (blocks,) = cache.tables()
    blocks.hold_for_snapshot(10)
    finish(caches.truncate(cache, length))
    update = cache.appending(0, length, length + 1)
    for reserved in caches.try_reserve(update)[0], finish(caches.reserve([update], "it"))[0][0]:
        assert (reserved.blocks is not None) == is_copied
        caches.abort([reserved])
    pool_manager.registry.release_snapshots([blocks])
    assert caches.try_reserve(update)[0].blocks is None


def fragmented(pool_manager):
    """Every other unit is in use, and holds its own number."""
    pool, registry = pool_manager.pool, pool_manager.registry
    tables = [
        registry.add_table(registry.create_on_device(np.array([1])), 1) for _ in range(pool.capacity // UNIT)
    ]
    registry.release(tables[1::2])
    for number, blocks in enumerate(tables[::2]):
        pool.block(blocks.table.item(), 1).fill_(number)
    return tables[::2]


def assert_numbered(pool, tables):
    for number, blocks in enumerate(tables):
        assert (pool.block(blocks.table.item(), 1) == number).all()


def test_a_compaction_goes_in_pieces():
    pool_manager, _ = make(200)
    kept = fragmented(pool_manager)
    (taken,), pauses = finish(pool_manager.take(0, [(81, 1)], 0, "the test"))
    pool_manager.pool.block(pool_manager.pool.starts[taken.item()], 81).fill_(255)
    assert pauses >= 80 // 4
    assert_numbered(pool_manager.pool, kept)


def test_a_compaction_goes_round_the_pages_of_a_long_job_or_waits_for_it():
    pool_manager, _ = make(200)
    kept = fragmented(pool_manager)
    pinned = [blocks.table for blocks in kept[:50]]
    with pool_manager.immovable(pinned, [], 10):
        (taken,), _ = finish(pool_manager.take(0, [(40, 1)], 0, "the test"))
        pool_manager.registry.add_table(taken, 40)
        assert np.array_equal(pinned, [blocks.table for blocks in kept[:50]])
        stuck = pool_manager.take(0, [(40, 1)], 0, "the test")
        with pytest.raises(AssertionError):
            finish(stuck)
        assert finish(pool_manager.wait_for_compaction(1)) == (None, 0)
        as_long = pool_manager.wait_for_compaction(10)
        assert not next(as_long).is_true()
    finish(stuck)
    finish(as_long)
    assert_numbered(pool_manager.pool, kept)
