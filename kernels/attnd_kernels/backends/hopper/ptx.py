"""Inline PTX for what Gluon lacks: warp votes, named barriers, and limits on instruction scheduling."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def declare_vote() -> None:
    """Declares the predicate register that `warp_any` uses. Call it once, first in the kernel."""
    gl.inline_asm_elementwise(".reg .pred vote;", "=r", [], gl.int32, False, 1)


@gluon.jit
def declare_own_barrier() -> None:
    """Declares the register `own_barrier`, and sets it. Call it once, before anything synchronises."""
    gl.inline_asm_elementwise(".reg .b32 own_barrier;", "=r", [], gl.int32, False, 1)
    identify_warpgroup()


@gluon.jit
def identify_warpgroup() -> gl.tensor:
    """Returns this warpgroup's index, and sets `own_barrier`.

    That register names a barrier for this warpgroup alone: 0 or 2, which Triton reserves for warps 0 to 3 and
    4 to 7. The shuffle tells ptxas that a warp's threads agree.
    """
    code: gl.constexpr = (
        "mov.u32 own_barrier, %tid.x; shr.u32 $0, own_barrier, 7; "
        "shfl.sync.idx.b32 $0, $0, 0, 31, -1; shl.b32 own_barrier, $0, 1;"
    )
    return gl.inline_asm_elementwise(code, "=r", [], gl.int32, False, 1)


@gluon.jit
def launch_dependents() -> None:
    """Lets the merge kernel start early (programmatic dependent launch). That kernel still waits for this one
    before it reads the splits.
    """
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], gl.int32, False, 1)


@gluon.jit
def prefetch(addresses: gl.tensor, LEVEL: gl.constexpr) -> None:
    """Starts to bring the memory at these addresses into the cache "L1" or "L2"."""
    code: gl.constexpr = "prefetch.global." + LEVEL + " [$1];"
    gl.inline_asm_elementwise(code, "=r,l", [addresses], gl.int32, False, 1)


@gluon.jit
def warp_any(condition: gl.tensor) -> gl.tensor:
    """Whether the condition holds anywhere in this warp. Each thread has two elements, one for each row.

    Gluon's own reductions span the warpgroup. Code that branches on this vote must not synchronise with other
    warps.
    """
    _cast_vote(condition)
    return gl.inline_asm_elementwise("vote.sync.any.pred $0, vote, -1;", "=b", [], gl.int1, False, 1)


@gluon.jit
def warpgroup_at_least(condition: gl.tensor, threads: gl.constexpr) -> gl.tensor:
    """Whether the condition holds in so many of the warpgroup's threads, for either of their two rows.

    The vote at the end changes nothing, but without it ptxas cannot tell that a warp's threads agree.
    """
    _cast_vote(condition)
    code: gl.constexpr = (
        "{ .reg .b32 count; bar.red.popc.u32 count, own_barrier, 128, vote; setp.ge.u32 vote, count, $1; "
        "vote.sync.any.pred $0, vote, -1; }"
    )
    return gl.inline_asm_elementwise(code, "=b,r", [threads], gl.int1, False, 1)


@gluon.jit
def _cast_vote(condition: gl.tensor) -> None:
    either: gl.constexpr = "or.b32 $0, $2, $3; setp.ne.b32 vote, $0, 0;"
    gl.inline_asm_elementwise(either, "=r,=r,r,r", [condition.to(gl.int32)], gl.int32, False, 2)


@gluon.jit
def compute_here(tile: gl.tensor) -> gl.tensor:
    """Keeps LLVM from sinking the work on a float32 tile below the GEMM wait that it should overlap."""
    return gl.inline_asm_elementwise("", "=f,0", [tile], gl.float32, False, 1)


@gluon.jit
def barrier_sync(barrier: gl.tensor, threads: gl.tensor, when: gl.tensor) -> None:
    """Arrives at a named barrier, and waits for the other threads."""
    gl.inline_asm_elementwise(
        "@$3 bar.sync $1, $2;", "=r,r,r,b", [barrier, threads, when], gl.int32, False, 1
    )


@gluon.jit
def barrier_arrive(barrier: gl.tensor, threads: gl.tensor, when: gl.tensor) -> None:
    """Arrives at a named barrier without waiting."""
    gl.inline_asm_elementwise(
        "@$3 bar.arrive $1, $2;", "=r,r,r,b", [barrier, threads, when], gl.int32, False, 1
    )


@gluon.jit
def barrier_arrive_now(barrier: gl.tensor, threads: gl.tensor, never_negative: gl.tensor) -> None:
    """As `barrier_arrive`, with no delay. ptxas moves an arrival to the end of its basic block, so this one
    sits in a loop that runs once.
    """
    loop: gl.constexpr = (
        "{ .reg .pred again; once: bar.arrive $1, $2; setp.lt.s32 again, $3, 0; @again bra.uni once; }"
    )
    gl.inline_asm_elementwise(loop, "=r,r,r,r", [barrier, threads, never_negative], gl.int32, False, 1)


@gluon.jit
def copy_registers(tile: gl.tensor) -> gl.tensor:
    """Copies packed weights to other registers, at this very point.

    ptxas would drop a plain move, so this multiplies by 1.0. That keeps every bit, since no pair of weights
    looks like a float32 NaN.
    """
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, 0f3F800000;", "=r,r", [tile], gl.int32, False, 1)
