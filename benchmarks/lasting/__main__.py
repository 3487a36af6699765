"""Windows, tiers and restarts on real servers. Exits with 1 on a wrong answer or an error, not on a miss."""

import argparse
import contextlib
import tempfile
from pathlib import Path

from benchmarks.lasting import folder, host, turns, window
from benchmarks.lasting.rig import Rig
from benchmarks.serving.__main__ import describe
from benchmarks.serving.servers import wait_ready

CASES = "window", "host", "turns", "overhead", "restart"
READY_SECONDS = 900


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lasting", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu scales all down")
    parser.add_argument("--folder", help="on the disk to measure, with 35 GB free (the temporary folder)")
    asked = parser.parse_args()
    if unknown := (cases := set(asked.cases or CASES)) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}")

    with tempfile.TemporaryDirectory(dir=asked.folder) as temporary, contextlib.ExitStack() as stack:
        rig, state = Rig(asked.device), Path(temporary)
        large, roomy = rig.pool_for(rig.large_bytes), rig.pool_for(2 * rig.large_bytes)
        small = rig.pool_for(rig.large_bytes // 2)
        flags = {
            "plain": ({"window", "overhead"}, [roomy]),
            "host": ({"host", "turns"}, [large, f"--host-cache-bytes={4 * rig.large_bytes}"]),
            "three": (
                {"turns"},
                [small, f"--host-cache-bytes={rig.large_bytes // 2}", f"--state-dir={state}/3"],
            ),
            "folder": ({"overhead", "restart"}, [roomy, f"--state-dir={state}/full"]),
        }
        servers = {
            n: stack.enter_context(rig.server(*its)) for n, (users, its) in flags.items() if users & cases
        }
        wait_ready(list(servers.values()), READY_SECONDS)
        print(describe(asked.device), flush=True)
        if "window" in cases:
            window.measure(rig, servers["plain"])
        if "overhead" in cases:
            folder.overhead(rig, servers["folder"], servers["plain"])
        if "host" in cases:
            host.comeback(rig, servers["host"])
        if "turns" in cases:
            turns.measure(rig, servers["host"], "the host")
            turns.measure(rig, servers["three"], "the host and the disk")
        if "restart" in cases:
            folder.restart(rig, servers["folder"], roomy, state)


if __name__ == "__main__":
    main()
