"""The Python client beside a bare socket that sends the same bytes and reads the same answer."""

import argparse
import asyncio
import os
import random
import re
import socket
import statistics
import sys
import time
from collections import defaultdict
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import numpy as np
import torch

from attnd import AsyncClient, Client, __version__
from attnd.client.computing import BINARY
from attnd.client.options import as_text
from attnd.client.tensors import as_array, encode
from attnd.wire.tensors import Array
from benchmarks.serving.servers import PORT, Server, wait_ready

TARGET_RATIO, TARGET_MS = 1.2, 0.2  # either will do
MIN_ROUNDS = 7
BARE = "bare"
CALLERS = [(twin, kind) for twin in ("Client", "AsyncClient") for kind in ("NumPy", "torch")]


class Case(NamedTuple):
    name: str
    heads: int
    kv_heads: int
    tokens: int
    head_dim: int
    cached: int = 0  # tokens before the first step


CASES = [
    Case("Tiny", 1, 1, 2, 16),
    Case("A decode step", 32, 8, 1, 128, cached=1024),
    Case("12x512, d64", 12, 12, 512, 64),
    Case("8192 tokens, 32/8, d128", 32, 8, 8192, 128),
]
MASK = "b:15,0"  # a narrow window, so that no long kernel hides the client's time


class Bare:
    """Its request is ready before the clock starts. Like the client, it gives each answer new memory."""

    def __init__(self, url: str, room: int) -> None:
        self._address = urlsplit(url)
        self._socket = socket.create_connection((self._address.hostname, self._address.port or 80))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._size = room + 4096  # with the headers
        self.request = bytearray()

    def close(self) -> None:
        self._socket.close()

    def prepare(self, arrays: dict[str, Array], options: dict[str, Any], replica: str | None) -> None:
        parts = encode(arrays, {name: as_text(name, value) for name, value in options.items()})
        pin = f"x-attnd-replica: {replica}\r\n" if replica else ""
        head = (
            f"POST /v1/attention HTTP/1.1\r\nhost: {self._address.netloc}\r\n"
            f"user-agent: attnd/{__version__}\r\n{BINARY}{pin}x-request-id: {os.urandom(8).hex()}\r\n"
            f"content-length: {sum(map(len, parts))}\r\n\r\n"
        )
        self.request = bytearray().join([head.encode(), *parts])

    def call(self) -> memoryview:
        """The whole answer, with its headers."""
        self._socket.sendall(self.request)
        room = np.empty(self._size, np.uint8).data
        at = self._read(room)
        while not (head := _HEAD.match(room[:at])):
            at += self._read(room[at:])
        while at < head.end() + int(head[1]):
            at += self._read(room[at:])
        return room[:at]

    def _read(self, room: memoryview) -> int:
        return self._socket.recv_into(room) or sys.exit("The server closed the connection.")


_HEAD = re.compile(rb".*?content-length: (\d+).*?\r\n\r\n", re.DOTALL | re.IGNORECASE)


def random_tensor(heads: int, tokens: int, head_dim: int) -> torch.Tensor:
    return torch.randn(1, heads, tokens, head_dim, dtype=torch.bfloat16)


async def measure(url: str, case: Case, seconds: float) -> None:
    heads = {"q": case.heads, "k": case.kv_heads, "v": case.kv_heads}
    tensors = {name: random_tensor(count, case.tokens, case.head_dim) for name, count in heads.items()}
    arrays = {name: as_array(name, tensor) for name, tensor in tensors.items()}
    inputs: dict[str, dict[str, Any]] = {"NumPy": arrays, "torch": tensors}
    blocking, awaited, bare = Client(url), AsyncClient(url), Bare(url, tensors["q"].nbytes)

    # Each caller has a cache of its own, and all take the same steps.
    callers: list[Any] = [BARE, *CALLERS]
    owners: dict[Any, Any] = {caller: awaited if "AsyncClient" in caller else blocking for caller in callers}
    if case.cached:
        prompt = blocking.create_cache(kv_heads=case.kv_heads, head_dim=case.head_dim, dtype="bfloat16")
        prompt.append(*(random_tensor(case.kv_heads, case.cached, case.head_dim) for _ in "kv"))
        for caller, owner in owners.items():
            fork = prompt.fork()
            owners[caller] = await awaited.cache(fork.id) if owner is awaited else fork
    else:
        bare.prepare(arrays, {"mask": MASK}, None)

    times: dict[Any, list[float]] = defaultdict(list)
    rng, deadline = random.Random(0), 0.0
    while (rounds := len(times[BARE])) <= MIN_ROUNDS or time.monotonic() < deadline:
        if case.cached:
            step = {"mask": MASK, "caches": [owners[BARE].id], "positions": [case.cached + rounds]}
            bare.prepare(arrays, step, owners[BARE].replica)
        results = {}
        for caller in rng.sample(callers, len(callers)):
            owner, began = owners[caller], time.perf_counter()
            if caller == BARE:
                results[caller] = bare.call()
            elif caller[0] == "Client":
                results[caller] = owner.attention(**inputs[caller[1]], mask=MASK)
            else:
                results[caller] = await owner.attention(**inputs[caller[1]], mask=MASK)
            times[caller].append(1000 * (time.perf_counter() - began))
        if rounds in (0, MIN_ROUNDS):
            check(results)
        deadline = deadline or time.monotonic() + seconds  # the first round connects, and may compile
    for each in bare, blocking:
        each.close()
    await awaited.close()

    floor = statistics.median(times[BARE][1:])
    for caller in CALLERS:
        taken = statistics.median(times[caller][1:])
        verdict = "met" if taken <= max(floor * TARGET_RATIO, floor + TARGET_MS) else "MISSED"
        figures = f"{floor:.3f}", f"{taken:.3f}", f"{taken - floor:+.3f}", f"{taken / floor:.2f}x"
        cells = case.name, f"{len(bare.request):,}", ", ".join(caller), *figures, verdict
        print(f"| {' | '.join(cells)} |", flush=True)


def check(results: dict[Any, Any]) -> None:
    answer = results[BARE]
    if answer[:12] != b"HTTP/1.1 200":
        sys.exit(f"The bare socket got {bytes(answer[:600])!r}.")
    for caller in CALLERS:
        out = as_array("out", results[caller]).view(np.uint16).ravel()
        if not np.array_equal(out, np.frombuffer(answer[-out.nbytes :], np.uint16)):
            sys.exit(f"{' with '.join(caller)} did not get the bare socket's answer.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.client", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True, help="the server's")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each case, at least")
    arguments = parser.parse_args()
    # One worker, so that every connection is served by the same process.
    flags = "--port", PORT, "--device", arguments.device, "--workers", "1", "--cache-bytes", str(1 << 30)
    with Server("attnd", ["attnd", "serve", *flags]) as server:
        torch.manual_seed(0)
        wait_ready([server], 900)
        if not server.ready:
            sys.exit(1)
        device = Client(server.target.url).info()["device"]
        print(f"{device}; {len(os.sched_getaffinity(0))} cores; loopback; bfloat16, mask {MASK}; medians\n")
        target = f"{TARGET_RATIO:g}x or {TARGET_MS:g} ms"
        print(f"| case | request, bytes | caller | bare socket, ms | client, ms | more | ratio | {target} |")
        print("|---|--:|---|--:|--:|--:|--:|---|")
        for case in CASES:
            asyncio.run(measure(server.target.url, case, arguments.seconds))


if __name__ == "__main__":
    main()
