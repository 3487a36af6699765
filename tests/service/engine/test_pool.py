"""The pool beside a plain model: blocks keep their bytes through any history, and none is lost."""

import random

import numpy as np
import pytest
import torch

from attnd.engine.kv_cache import block_pool
from attnd_kernels.pages import UNIT

UNITS = 200


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sampled(3)
def test_any_history(seed, monkeypatch):
    monkeypatch.setattr(block_pool, "MOVE_BYTES", 3 * UNIT)
    choose, posted = random.Random(seed), []
    pool = block_pool.BlockPool(torch.zeros(UNITS * UNIT, dtype=torch.uint8), UNITS * UNIT, posted.append)
    marks, compactions = {}, 0  # for each holding, the byte that fills each of its blocks

    for step in range(400):
        wanted = [(choose.choice([1, 2, 5, 17]), choose.randint(0, 3)) for _ in range(choose.randint(1, 2))]
        units = sum(size * count for size, count in wanted)
        if pool.used + units * UNIT > pool.capacity:
            leaving = choose.sample(list(marks), min(len(marks), 3))
            pool.release(leaving)
            marks = {holding: its for holding, its in marks.items() if holding not in leaving}
        elif marks and choose.random() < 0.2:
            old, count = choose.choice(list(marks)), choose.randint(0, 3)
            marks[pool.add_table(old.table[:count], old.units)] = marks[old][:count]
        else:
            while (tables := pool.take(wanted)) is None:
                assert pool.compact(units, choose.choice([1, 6, UNITS]))
                compactions += 1
            for table, (size, _) in zip(tables, wanted, strict=True):
                holding = pool.add_table(table, size)
                marks[holding] = [(step + 50 * n + size) % 256 for n in range(len(table))]
                for start, mark in zip(table, marks[holding], strict=True):
                    pool.block(start, size).fill_(mark)

        blocks = {(int(s), h.units, m) for h, its in marks.items() for s, m in zip(h.table, its, strict=True)}
        assert posted[-1] == pool.used == sum(size for _, size, _ in blocks) * UNIT
        assert all(np.all(pool.block(start, size).numpy() == mark) for start, size, mark in blocks)

    assert compactions
    pool.release(list(marks))
    assert pool.used == 0
    assert [table.tolist() for table in pool.take([(UNITS, 1)])] == [[0]]
