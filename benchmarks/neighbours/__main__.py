"""Hostile clients beside a bystander, and tenants side by side. Exits with 1 on a fault, not on a miss."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from benchmarks.neighbours import errands, hostile, shares
from benchmarks.serving.__main__ import describe
from benchmarks.serving.servers import PORT, Server, wait_ready

CASES = "hostile", "share", "overhead"
KEYS = "first-key", "second-key"
READY_SECONDS = 900
# By device: --max-queue-bytes and --cache-bytes.
BUDGETS = {"cuda": (4 << 30, 8 << 30), "cpu": (1 << 30, 2 << 30)}


def main() -> None:
    names = [errand.__name__ for errand in errands.ERRANDS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neighbours", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--device", choices=list(BUDGETS), default="cuda")
    parser.add_argument("--seconds", type=float, default=300, help="of hostile load (300)")
    parser.add_argument("--load-seconds", type=float, default=6, help="of each other load (6)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--errands", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--one-tenant", action="store_true", help="the bystander has the hostile clients' key"
    )
    asked = parser.parse_args()
    if unknown := set(cases := asked.cases or CASES) - set(CASES):
        parser.error(f"no case is named {', '.join(unknown)}")

    queue_bytes, cache_bytes = BUDGETS[device := asked.device]
    serve = ["attnd", "serve", "--port", PORT, "--device", device]
    serve += [f"--max-queue-bytes={queue_bytes}", f"--cache-bytes={cache_bytes}"]
    with contextlib.ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "tenants.toml")
        # With no quota, the second tenant could rightly fill the pool.
        quotas = f"cache_bytes = {cache_bytes - (64 << 20)}\nqueue_share = 0.9"
        file.write_text(f'[first]\nkeys = ["{KEYS[0]}"]\n[second]\nkeys = ["{KEYS[1]}"]\n{quotas}\n')
        servers = [stack.enter_context(Server("attnd", [*serve, f"--tenants={file}"]))]
        if "overhead" in cases:
            servers.append(stack.enter_context(Server("attnd with no tenants", serve)))
        wait_ready(servers, READY_SECONDS)
        if not all(server.ready for server in servers):
            sys.exit(1)
        print(describe(device).replace(", scaled down, so that the targets say nothing", ""), flush=True)
        if "overhead" in cases:  # first, while the two servers have the same history
            shares.overhead(servers[0], servers[1], KEYS, device, asked.load_seconds)
        if "share" in cases:
            shares.share(servers[0], KEYS, device, asked.load_seconds)
        if "hostile" in cases:
            keys = [KEYS[1]] * 2 if asked.one_tenant else KEYS
            budget = queue_bytes + (cache_bytes if device == "cpu" else 0)
            if faults := hostile.measure(
                servers[0], keys, device, asked.seconds, asked.seed, budget, asked.errands
            ):
                sys.exit("\n".join(["The server's log ends:", servers[0].log_tail(), "FAILED", *faults]))
            print("No restart, no wrong answer, and no error for the bystander.")


if __name__ == "__main__":
    main()
