"""A video model's block-sparse request over HTTP, with its answer checked: `python -m benchmarks.video`."""

import os
import sys
import time

import torch

from attnd import Client
from attnd_kernels import attention
from attnd_kernels.backends.gpu.compiler import PREBUILT
from benchmarks.cases import VIDEO, Tensors
from benchmarks.serving.servers import PORT, Server, wait_ready

CALLS = 2  # the first also touches the server's memory for the first time
FLAGS = "--device", "cuda", "--workers", "1", "--max-body-bytes", "3e9", "--cache-bytes", "1e9"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("This needs an NVIDIA GPU.")
    variables = {PREBUILT: os.environ.get(PREBUILT, "")}
    with Server("attnd", ["attnd", "serve", "--port", PORT, *FLAGS], variables=variables) as server:
        t = Tensors(VIDEO)
        request = {"q": t.q, "k": t.k, "v": t.v, **t.options}
        wanted = attention(**request).cpu()  # `benchmarks.gpu` holds this to the reference
        request = {name: x.cpu() if torch.is_tensor(x) else x for name, x in request.items()}
        sent = sum(x.nbytes for x in request.values() if torch.is_tensor(x))
        wait_ready([server], 900)
        if not server.ready:
            sys.exit(1)
        print(f"{VIDEO.name}, on an {torch.cuda.get_device_name()}, over loopback")
        print(f"{sent / 1e9:.2f} GB in, {wanted.nbytes / 1e9:.2f} GB out")
        with Client(server.target.url) as client:
            for call in range(1, CALLS + 1):
                began = time.perf_counter()
                out = client.attention(**request)
                seconds = time.perf_counter() - began
                if not torch.equal(out, wanted):
                    sys.exit("The server's answer differs from that of a call in process.")
                print(f"Call {call}: {seconds:.2f} s, with the same bits as in process", flush=True)


if __name__ == "__main__":
    main()
