"""Has both consumer warpgroups run one copy of the mainloop, by editing the kernel's PTX.

`warp_specialize` gives each warpgroup code of its own. Two copies of the mainloop do not fit in an SM's
instruction cache, so every work tile would wait for its instructions. The kernel therefore states one
consumer, on warps 0 to 3, and only reserves warps 4 to 7. Three edits send those down the same path:

- They see the thread ids of warps 0 to 3. Only `ptx.identify_warpgroup` reads the true ones.
- Where Triton synchronises warps 0 to 3, each warpgroup uses a barrier of its own.
- Registers move only once, from the producers to the consumers. Before and after, Triton would lend warps 0
  to 3 more than two warpgroups can have.

Both warpgroups then run the kernel's prologue too, which only writes the same values twice. They would also
share any scratch memory of Triton's, so a consumer must not reduce or convert a layout across warps.
"""

import re

from attnd_kernels.backends.hopper.config import Config


def share_consumer_code(config: Config, ptx: str) -> str:
    def move_registers(found: re.Match[str]) -> str:
        count = int(found[1])
        direction = "inc" if count > config.launch_registers else "dec"
        return f"setmaxnreg.{direction}.sync.aligned.u32 {count};" if count in config.worker_registers else ""

    edits = (
        (r"mov\.u32\s+(%r\d+), %tid\.x;", r"\g<0> and.b32 \1, \1, ~128;"),
        (r"\bbar\.sync\s+0, 128;", "bar.sync own_barrier, 128;"),
        (r"setmaxnreg\.\w+\.sync\.aligned\.u32\s+(\d+);", move_registers),
    )
    for pattern, replacement in edits:
        ptx, count = re.subn(pattern, replacement, ptx)
        if not count:
            raise RuntimeError(f"this Triton's PTX has nothing like {pattern}")
    return ptx
