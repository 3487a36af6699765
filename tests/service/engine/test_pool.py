"""The pool beside a plain model: blocks keep their bytes through any history, and none is lost."""

import random

import numpy as np
import pytest
import torch

from attnd.engine.kv_cache import block_pool
from attnd.engine.kv_cache.page_registry import PageRegistry
from attnd_kernels.pages import UNIT

UNITS = 200


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(3)
def test_any_history(seed, monkeypatch):
    monkeypatch.setattr(block_pool, "MOVE_BYTES", 3 * UNIT)
    choose, posted = random.Random(seed), []
    pool = block_pool.BlockPool(torch.zeros(UNITS * UNIT, dtype=torch.uint8), UNITS * UNIT, posted.append)
    registry = PageRegistry(pool)
    marks, compactions = {}, 0  # for each holding, the byte that fills each of its blocks

    for step in range(400):
        wanted = [(choose.choice([1, 2, 5, 17]), choose.randint(0, 3)) for _ in range(choose.randint(1, 2))]
        units = sum(size * count for size, count in wanted)
        if pool.used + units * UNIT > pool.capacity:
            leaving = choose.sample(list(marks), min(len(marks), 3))
            registry.release(leaving)
            marks = {holding: its for holding, its in marks.items() if holding not in leaving}
        elif marks and choose.random() < 0.2:
            old, count = choose.choice(list(marks)), choose.randint(0, 3)
            marks[registry.add_table(old.ids[:count], old.units)] = marks[old][:count]
        else:
            sizes, counts = zip(*wanted, strict=True)
            while (ids := registry.create_on_device(np.repeat(sizes, counts))) is None:
                assert pool.compact(units, choose.choice([1, 6, UNITS]))
                compactions += 1
            for its, size in zip(np.split(ids, np.cumsum(counts)), sizes, strict=False):
                holding = registry.add_table(its, size)
                table = holding.table
                marks[holding] = [(step + 50 * n + size) % 256 for n in range(len(table))]
                for start, mark in zip(table, marks[holding], strict=True):
                    pool.block(start, size).fill_(mark)

        blocks = {(int(s), h.units, m) for h, its in marks.items() for s, m in zip(h.table, its, strict=True)}
        assert posted[-1] == pool.used == registry.used == sum(size for _, size, _ in blocks) * UNIT
        assert all(np.all(pool.block(start, size).numpy() == mark) for start, size, mark in blocks)

    assert compactions
    registry.release(list(marks))
    assert pool.used == 0
    assert pool.starts[registry.create_on_device(np.array([UNITS]))].tolist() == [0]
    assert len(registry) == 1
