"""The shared memory's allocator."""

import itertools
import mmap
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from attnd.ipc.allocator import Allocator
from attnd.ipc.arena import WARM_BYTES, Arena

SIZE = 64 * mmap.PAGESIZE
ARENA = Arena.create(SIZE)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(st.sampled_from(["allocate", "allocate", "free", "shrink"]), st.integers(0, SIZE // 4))
    )
)
def test_blocks_never_overlap_and_all_comes_back(steps):
    allocator, held = Allocator(ARENA), []
    for action, number in steps:
        if action == "allocate":
            held += filter(None, [allocator.allocate(number)])
        elif held and action == "free":
            allocator.free(held.pop(number % len(held)))
        elif held:
            block = held.pop(number % len(held))
            held.append(allocator.shrink(block, min(number, block.size)))
        for first, second in itertools.pairwise([*sorted(held), (SIZE, 0)]):
            assert first.offset + max(first.size, 1) <= second[0]
    for block in held:
        allocator.free(block)
    assert allocator.allocate(SIZE) == (0, SIZE)


def test_memory_past_the_warm_part_returns_to_the_system():
    arena = Arena.create(2 * WARM_BYTES)
    allocator = Allocator(arena)
    allocator.allocate(WARM_BYTES)
    block = allocator.allocate(1 << 22)
    arena.view(block)[:] = b"\1" * block.size
    assert os.pread(arena.fd, 1, block.offset) == b"\1"
    allocator.free(block)
    assert os.pread(arena.fd, block.size, block.offset) == bytes(block.size)
