"""A request through shared memory with NVIDIA's client, beside the kernel alone on the same tensors."""

import contextlib
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch
import tritonclient.http as http

import attnd_kernels
from attnd.bench.target import BenchRequest
from attnd.metrics import STAGES
from benchmarks.serving.servers import PORT, Server, wait_ready

SHAPES = {"q": (4, 32, 4096, 128), "k": (4, 8, 4096, 128), "v": (4, 8, 4096, 128)}
TARGET_MS = 1.0  # more than the kernel, through CUDA shared memory
ROUNDS = {"cuda": 10, "system": 1}
RUN = 20  # requests back to back; then as many kernels
PAUSE_SECONDS = 0.01  # long enough for the server to fall asleep


@contextlib.contextmanager
def region(client: Any, kind: str, content: np.ndarray) -> Iterator[Callable[[], np.ndarray]]:
    """A region named for its kind, which holds `content`; and a way to read it."""
    module = import_module(f"tritonclient.utils.{'cuda_' * (kind == 'cuda')}shared_memory")
    if kind == "cuda":
        handle = module.create_shared_memory_region(kind, content.nbytes, 0)
        client.register_cuda_shared_memory(kind, module.get_raw_handle(handle), 0, content.nbytes)
    else:
        key = f"/attnd-benchmark-{os.getpid()}"
        handle = module.create_shared_memory_region(kind, key, content.nbytes)
        client.register_system_shared_memory(kind, key, content.nbytes)
    try:
        module.set_shared_memory_region(handle, [content])
        yield lambda: module.get_contents_as_numpy(handle, np.uint8, content.shape).copy()
    finally:
        getattr(client, f"unregister_{kind}_shared_memory")(kind)
        module.destroy_shared_memory_region(handle)


def kernel_timer(tensors: dict[str, torch.Tensor]) -> tuple[Callable[[], float], torch.Tensor]:
    """Device milliseconds, from a CUDA graph; and the output."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        attnd_kernels.attention(tensors["q"], tensors["k"], tensors["v"], mask="causal")
    with torch.cuda.graph(graph, stream=stream):
        out = attnd_kernels.attention(tensors["q"], tensors["k"], tensors["v"], mask="causal")

    def milliseconds() -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()  # so that the clock starts with the next one queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    return milliseconds, out


def measure(client: Any, kind: str, tensors: dict[str, torch.Tensor]) -> None:
    kernel, wanted = kernel_timer(tensors)
    inputs, offset = [], 0
    for name, tensor in tensors.items():
        inputs.append(http.InferInput(name, list(tensor.shape), "BF16"))
        inputs[-1].set_shared_memory(kind, tensor.nbytes, offset)
        offset += tensor.nbytes
    output = http.InferRequestedOutput("out")
    output.set_shared_memory(kind, wanted.nbytes, offset)
    content = torch.cat([t.flatten() for t in (*tensors.values(), torch.full_like(wanted, torch.nan))])

    def request(request_id: str = "", pause: float = 0) -> float:
        if pause:
            time.sleep(pause)
        began = time.perf_counter()
        client.infer(
            "attention", inputs, outputs=[output], parameters={"mask": "causal"}, request_id=request_id
        )
        return 1000 * (time.perf_counter() - began)

    ways: dict[str, Callable[[], float]] = {"the same request": request}
    if kind == "cuda":
        ways["a new id each time"] = lambda: request(os.urandom(8).hex())
        ways[f"the same after {1000 * PAUSE_SECONDS:g} ms idle"] = lambda: request(pause=PAUSE_SECONDS)
    times: dict[str, list[float]] = {name: [] for name in (*ways, "kernel")}
    with region(client, kind, content.view(torch.uint8).cpu().numpy()) as read:
        for _ in range(ROUNDS[kind]):
            for name, way in (*ways.items(), ("kernel", kernel)):
                times[name] += [way() for _ in range(RUN)]
        if not np.array_equal(read()[offset:], wanted.flatten().view(torch.uint8).cpu().numpy()):
            sys.exit(f"The answer through {kind} shared memory is not the kernel's.")
    alone = statistics.median(times["kernel"])
    for name in ways:
        taken = statistics.median(times[name])
        verdict = f"{TARGET_MS:g} ms: {'met' if taken - alone <= TARGET_MS else 'MISSED'}"
        cells = f"{kind}, {name}", f"{taken:.2f}", f"{alone:.2f}", f"{taken - alone:.2f}"
        print(f"| {' | '.join(cells)} | {verdict if kind == 'cuda' else ''} |", flush=True)


def mean_stages(server: Server) -> str:
    """The means so far."""
    text = server.target.call(BenchRequest(path="/metrics", method="GET")).decode()
    found = re.findall(r'^attnd_stage_duration_seconds_(sum|count)\{stage="(\w+)"\} (.*)', text, re.M)
    values = {(part, stage): float(value) for part, stage, value in found}
    return ", ".join(f"{s} {1000 * values['sum', s] / values['count', s]:.2f}" for s in STAGES)


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    flags = "--port", PORT, "--device", "cuda", "--shared-memory", "all", "--cache-bytes", "0"
    with Server("attnd", ["attnd", "serve", *flags]) as server:
        torch.manual_seed(0)
        tensors = {name: torch.randn(shape, device="cuda").bfloat16() for name, shape in SHAPES.items()}
        wait_ready([server], 900)
        print(f"{torch.cuda.get_device_name()}; causal 4x4096, 32/8, d128, bfloat16; medians\n")
        print("| memory | request, ms | kernel alone, ms | more | target |\n|---|--:|--:|--:|---|")
        stages = {}
        with http.InferenceServerClient(server.target.url.removeprefix("http://")) as client:
            for kind in ROUNDS:
                measure(client, kind, tensors)
                stages[kind] = mean_stages(server)
            began = time.perf_counter()
            for _ in range(10 * RUN):
                client.is_server_live()
        print(f"\nA health check takes this client {100 * (time.perf_counter() - began) / RUN:.2f} ms.")
        print(f"The server's mean ms through CUDA memory: {stages['cuda']}.")


if __name__ == "__main__":
    main()
