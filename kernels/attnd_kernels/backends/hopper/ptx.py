"""What Gluon has no words for: a branch that each warp takes by itself, and limits on moving code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def declare_vote() -> None:
    """Call it once, first in the kernel. Gluon does not know of the register that a vote passes through."""
    gl.inline_asm_elementwise(".reg .pred vote;", "=r", [], gl.int32, False, 1)


@gluon.jit
def let_next_kernel_start() -> None:
    """Only one that asked to start early, and it still waits for this one before it reads the results."""
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], gl.int32, False, 1)


@gluon.jit
def in_any_row(condition: gl.tensor) -> gl.tensor:
    """Whether the condition holds anywhere in this warp. Each thread has two elements, one for each row.

    Gluon would ask every warp. What a warp does on its own answer must involve no other warp.
    """
    either: gl.constexpr = "or.b32 $0, $2, $3; setp.ne.b32 vote, $0, 0;"
    gl.inline_asm_elementwise(either, "=r,=r,r,r", [condition.to(gl.int32)], gl.int32, False, 2)
    return gl.inline_asm_elementwise("vote.sync.any.pred $0, vote, -1;", "=b", [], gl.int1, False, 1)


@gluon.jit
def here(tile: gl.tensor) -> gl.tensor:
    """Keeps LLVM from putting off work on a float32 tile until after the wait that it should fill."""
    return gl.inline_asm_elementwise("", "=f,0", [tile], gl.float32, False, 1)


@gluon.jit
def meet(barrier: gl.tensor, threads: gl.tensor, when: gl.tensor) -> None:
    """Waits at a numbered barrier."""
    gl.inline_asm_elementwise(
        "@$3 bar.sync $1, $2;", "=r,r,r,b", [barrier, threads, when], gl.int32, False, 1
    )


@gluon.jit
def signal(barrier: gl.tensor, threads: gl.tensor, when: gl.tensor) -> None:
    """Arrives at a numbered barrier, and goes on."""
    gl.inline_asm_elementwise(
        "@$3 bar.arrive $1, $2;", "=r,r,r,b", [barrier, threads, when], gl.int32, False, 1
    )


@gluon.jit
def signal_at_once(barrier: gl.tensor, threads: gl.tensor, never_negative: gl.tensor) -> None:
    """ptxas leaves a signal for the end of its basic block, so this one sits in a loop that runs once."""
    loop: gl.constexpr = (
        "{ .reg .pred again; once: bar.arrive $1, $2; setp.lt.s32 again, $3, 0; @again bra.uni once; }"
    )
    gl.inline_asm_elementwise(loop, "=r,r,r,r", [barrier, threads, never_negative], gl.int32, False, 1)


@gluon.jit
def copy_here(tile: gl.tensor) -> gl.tensor:
    """The tile of words in other registers. ptxas would drop a move; no word of weights is a float32 NaN."""
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, 0f3F800000;", "=r,r", [tile], gl.int32, False, 1)
