"""The arena, shared out among processes."""

import itertools
import os
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from attnd.ipc.allocator import (
    CHUNK_BYTES,
    CLAIM_BYTES,
    SPARE_BYTES,
    ChunkHeap,
    SharedAllocator,
    create_arena,
)
from attnd.ipc.arena import WARM_BYTES, Block
from attnd.ipc.shared_state import FIRST_WORKER, SharedState

SLOTS = range(FIRST_WORKER, FIRST_WORKER + 3)
SIZE = 64 << 20
ARENA = create_arena(SIZE)

# Marks each page of its blocks, and looks for the marks before it frees them.
CHURN = """
import random, sys
from attnd.ipc.arena import Arena
from attnd.ipc.allocator import SharedAllocator

arena, slot = Arena(int(sys.argv[1])), int(sys.argv[2])
allocator, choose, held = SharedAllocator(arena, slot), random.Random(slot), []
for _ in range(5000):
    if block := allocator.allocate(choose.randrange(1, 1 << choose.randint(8, 24))):
        pages = arena.view(block)[::4096]
        pages[:] = bytes([slot]) * len(pages)
        held.append((block, pages))
    if len(held) > 3 or (held and not block):
        block, pages = held.pop(choose.randrange(len(held)))
        assert pages.tobytes().count(slot) == len(pages)
        allocator.free(block)
"""


def run(program, arena, *arguments, **keywords):
    command = [sys.executable, "-c", program, *map(str, (arena.fd, *arguments))]
    return subprocess.Popen(command, pass_fds=[arena.fd], **keywords)


def cold_block(arena):
    allocator = SharedAllocator(arena, FIRST_WORKER)
    allocator.allocate(WARM_BYTES)
    block = allocator.allocate(1 << 22)
    arena.view(block)[:] = b"\1" * block.size
    return allocator, block


def content(arena, block):
    return set(os.pread(arena.fd, block.size, block.offset)[::4096])


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(SLOTS),
            st.sampled_from(["allocate"] * 4 + ["free", "free", "shrink", "die"]),
            st.integers(0, 10_000) | st.integers(0, SIZE // 4),
        ),
        min_size=20,
    )
)
def test_seats_never_share_a_block_and_all_comes_back(steps):
    heap, held = ChunkHeap(ARENA), {slot: [] for slot in SLOTS}
    for slot in SLOTS:
        heap.release_all(slot)
    allocators = {slot: SharedAllocator(ARENA, slot) for slot in SLOTS}
    for slot, action, number in steps:
        allocator, blocks = allocators[slot], held[slot]
        if action == "allocate":
            blocks += filter(None, [allocator.allocate(number)])
        elif action == "die":
            heap.release_all(slot)
            allocators[slot], held[slot] = SharedAllocator(ARENA, slot), []
        elif blocks and action == "free":
            allocator.free(blocks.pop(number % len(blocks)))
        elif blocks:
            block = blocks.pop(number % len(blocks))
            blocks.append(allocator.shrink(block, min(number, block.size)))
        everything = sorted(itertools.chain(*held.values(), [Block(SharedState(ARENA).offset, 0)]))
        assert all(a.offset + max(a.size, 1) <= b.offset for a, b in itertools.pairwise(everything))
        owned = set(heap.chunks_of(slot).tolist())
        for offset, size in held[slot]:
            assert owned >= set(range(offset // CHUNK_BYTES, (offset + max(size, 1) - 1) // CHUNK_BYTES + 1))
    for slot, blocks in held.items():
        for block in blocks:
            allocators[slot].free(block)
        assert len(heap.chunks_of(slot)) * CHUNK_BYTES <= SPARE_BYTES + CLAIM_BYTES
        heap.release_all(slot)
    assert heap.claim(FIRST_WORKER, SIZE) == (0, SIZE)


def test_processes_never_share_a_block():
    arena = create_arena(SIZE)
    processes = [run(CHURN, arena, slot) for slot in SLOTS]
    assert [process.wait(120) for process in processes] == [0] * len(SLOTS)


def test_cold_pages_return_to_the_system_once_they_have_rested():
    arena = create_arena(2 * WARM_BYTES)
    heap, (allocator, block) = ChunkHeap(arena), cold_block(arena)
    arena.memory[0] = 1
    allocator.free(block)
    list(heap.release_idle_pages())
    assert allocator.allocate(block.size) == block
    for _ in range(3):
        list(heap.release_idle_pages())
    assert content(arena, block) == {1}

    heap.release_all(FIRST_WORKER)
    list(heap.release_idle_pages())
    assert content(arena, block) == {1}
    list(heap.release_idle_pages())
    assert content(arena, block) == {0} and arena.memory[0] == 1
    assert heap.claim(FIRST_WORKER, 2 * WARM_BYTES)


def test_the_supervisor_never_waits_for_a_frozen_holder_of_the_lock():
    arena = create_arena(2 * WARM_BYTES)
    heap, (_, block) = ChunkHeap(arena), cold_block(arena)
    program = "import fcntl, sys; fcntl.lockf(int(sys.argv[1]), fcntl.LOCK_EX); print(flush=True); input()"
    with run(program, arena, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        heap.release_all(FIRST_WORKER)
        assert [*heap.release_idle_pages(), *heap.release_idle_pages()] == []
        holder.kill()
    list(heap.release_idle_pages())
    assert content(arena, block) == {0}
