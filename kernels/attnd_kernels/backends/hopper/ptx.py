"""What Gluon has no words for: a branch that each warp takes by itself, and limits on moving code."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def declare_vote() -> None:
    """Call it once, first in the kernel. The register carries a value between statements, unknown to Gluon."""
    gl.inline_asm_elementwise(".reg .pred vote;", "=r", [], gl.int32, False, 1)


@gluon.jit
def in_any_row(condition: gl.tensor) -> gl.tensor:
    """Whether the condition holds anywhere in this warp. Each thread has two elements, one for each row.

    Gluon would ask every warp. What a warp does on its own answer must involve no other warp.
    """
    either: gl.constexpr = "or.b32 $0, $2, $3; setp.ne.b32 vote, $0, 0;"
    gl.inline_asm_elementwise(either, "=r,=r,r,r", [condition.to(gl.int32)], gl.int32, False, 2)
    return gl.inline_asm_elementwise("vote.sync.any.pred $0, vote, -1;", "=b", [], gl.int1, False, 1)


@gluon.jit
def not_before(tile: gl.tensor) -> gl.tensor:
    """Keeps work on the float32 tile from being done any earlier."""
    return gl.inline_asm_elementwise("", "=f,0", [tile], gl.float32, False, 1)


@gluon.jit
def needed_here(tile: gl.tensor) -> None:
    """Keeps the tile of words from being made any later, with a store that never happens."""
    store: gl.constexpr = (
        "{ .reg .pred never; mov.u32 $0, %dynamic_smem_size; setp.eq.u32 never, $0, 0; "
        "@never st.shared.v4.b32 [$0], {$4, $5, $6, $7}; }"
    )
    gl.inline_asm_elementwise(store, "=&r,=r,=r,=r,r,r,r,r", [tile], gl.int32, False, 4)


@gluon.jit
def copy_here(tile: gl.tensor) -> gl.tensor:
    """The tile of words in other registers. ptxas would drop a move; no word of weights is a float32 NaN."""
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, 0f3F800000;", "=r,r", [tile], gl.int32, False, 1)
