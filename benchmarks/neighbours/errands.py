"""The hostile client: requests that are legal but extreme, drawn from a seed."""

import contextlib
import http.client
import random
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from attnd.bench.target import BenchError, BenchRequest, Target
from attnd.wire import safetensors

MAX_FORKS, MAX_AT_ONCE = 2200, 256


class Hostile:
    """Each errand ends by `until`, on `time.monotonic`. `scale` is how much larger a GPU's work is."""

    def __init__(self, target: Target, seed: int, until: float, scale: int) -> None:
        self.target, self.choose, self.until, self.scale = target, random.Random(seed), until, scale
        self.statuses = Counter[int]()

    def call(self, request: BenchRequest) -> bytes:
        """Raises BenchError on any status but a 2xx, which ends the errand."""
        if time.monotonic() > self.until:
            raise BenchError("the time is up")
        try:
            body = self.target.call(request)
        except BenchError as error:
            self.statuses[error.status or 0] += 1
            raise
        self.statuses[200] += 1
        return body

    def post(self, path: str, **fields: Any) -> Any:
        return orjson.loads(self.call(BenchRequest((orjson.dumps(fields),), path=path)))

    @contextlib.contextmanager
    def cache(self, **fields: Any) -> Iterator[str]:
        cache_id = self.post("/v1/caches", **{"kv_heads": 1, "dtype": "float16"} | fields)["id"]
        try:
            yield cache_id
        finally:
            with contextlib.suppress(BenchError):
                self.target.call(BenchRequest(path=f"/v1/caches/{cache_id}", method="DELETE"))

    @contextlib.contextmanager
    def opened(
        self, requests: Sequence[BenchRequest], body_bytes: int | None = None
    ) -> Iterator[list[socket.socket]]:
        """Sends each on its own connection, whole or only `body_bytes` of it. Leaving closes them."""
        with contextlib.ExitStack() as stack:
            connections = []
            for request in requests:
                connections.append(stack.enter_context(socket.create_connection(self.target.address, 60)))
                with contextlib.suppress(OSError):  # it has been refused, or cut off
                    for part in self.target.head(request), *request.body:
                        connections[-1].sendall(part[:body_bytes] if part is request.body[-1] else part)
            yield connections

    def at_once(self, requests: Sequence[BenchRequest], patience: float = 5) -> None:
        """Leaves without the responses that take longer than `patience` seconds."""
        with self.opened(requests) as connections:
            until = min(time.monotonic() + patience, self.until)
            for connection in connections:
                connection.settimeout(max(until - time.monotonic(), 0.001))
                with contextlib.suppress(OSError, http.client.HTTPException):
                    response = http.client.HTTPResponse(connection)
                    response.begin()
                    response.read()
                    self.statuses[response.status] += 1

    def count(self, most: int) -> int:
        return self.choose.choice([most, most // 4, self.choose.randint(1, most)])

    def pause(self, seconds: float) -> None:
        time.sleep(max(min(seconds, self.until - time.monotonic()), 0))


def attention(shapes: dict[str, tuple[int, ...]], dtype: str = "float16", **options: Any) -> BenchRequest:
    """Its tensors hold zeros, which cost a kernel as much as any numbers."""
    texts = {
        name: value if isinstance(value, str) else orjson.dumps(value).decode()
        for name, value in options.items()
    }
    header, entries = safetensors.write_header(
        {name: (shape, dtype) for name, shape in shapes.items()}, texts
    )
    return BenchRequest((header, bytes(max(entry.stop for entry in entries.values()))))


def qkv(*shape: int) -> dict[str, tuple[int, ...]]:
    return dict.fromkeys("qkv", shape)


def head_size_1(client: Hostile) -> None:
    options: dict[str, Any] = {"mask": "b:3,0", "bias": "alibi", "softcap": 30, "return_lse": True}
    client.at_once([attention(qkv(16384, 1) | {"sink_logits": (1,)}, **options)] * client.count(MAX_AT_ONCE))


def tiny_sequences(client: Hostile) -> None:
    lengths = [client.choose.randint(1, 16) for _ in range(client.choose.choice([256, 256, 4096]))]
    request = attention(qkv(sum(lengths), 1, 8), layout="thd", q_lens=lengths, mask="causal")
    client.at_once([request] * client.count(MAX_AT_ONCE))


def prefills(client: Hostile) -> None:
    dtype = client.choose.choice(["bfloat16", "float32", "float64"])
    tokens = 16384 * (1 if dtype == "float64" else client.scale)
    client.at_once([attention(qkv(tokens, 64), dtype, mask="causal")] * 6, client.choose.choice([0.2, 8]))


def deep_forks(client: Hostile) -> None:
    """Thousands of forks of 1,024 layers, named by one step, and then left to expire together."""
    with client.cache(layers=1024, head_dim=1, ttl_seconds=20) as cache:
        client.at_once([attention(qkv(1, 1), caches=[cache], layer=n) for n in range(512)], 30)
        client.at_once([attention(qkv(1, 1), caches=[cache], layer=n) for n in range(512, 1024)], 30)
        file = client.call(BenchRequest(path=f"/v1/caches/{cache}/export", method="GET"))
        client.call(BenchRequest((file,), path="/v1/caches/import"))
        forks: list[str] = []
        until = time.monotonic() + 15
        with contextlib.suppress(BenchError):
            while len(forks) < MAX_FORKS and time.monotonic() < until:
                forks.append(client.post(f"/v1/caches/{cache}/fork")["id"])
        client.call(attention(qkv(max(len(forks), 1), 1, 1, 1), caches=forks or [cache]))


def long_forks(client: Hostile) -> None:
    """Steps on forks of a long cache, and a draft kept in one."""
    with client.cache(kv_heads=8, head_dim=128) as cache:
        for _ in range(6 * client.scale):
            client.call(attention(qkv(1, 8, 8000, 128) | {"q": (1, 8, 1, 128)}, caches=[cache]))
        forks = [client.post(f"/v1/caches/{cache}/fork")["id"] for _ in range(8)]
        try:
            client.at_once([attention(qkv(1, 8, 1, 128), caches=[fork]) for fork in forks], 10)
            client.post(f"/v1/caches/{forks[0]}/truncate", length=1, keep=list(range(2, 8000, 2)))
        finally:
            for fork in forks:
                client.target.call(BenchRequest(path=f"/v1/caches/{fork}", method="DELETE"))


def fragments(client: Hostile) -> None:
    """Leaves the pool in small free runs, and then asks for large pages."""
    with client.cache(head_dim=8) as kept:
        with client.cache(head_dim=8) as freed:
            for cache in [kept, freed] * 100:
                client.call(attention(qkv(8192, 8) | {"q": (1, 8)}, caches=[cache], mask="b:0,0"))
        with client.cache(kv_heads=256, head_dim=128) as wide, contextlib.ExitStack() as others:
            for _ in range(8):
                client.call(attention(qkv(1, 256, 1, 128), caches=[wide]))
                wide = others.enter_context(client.cache(kv_heads=256, head_dim=128))


def slow_sockets(client: Hostile) -> None:
    """Uploads that declare much and trickle, and responses that nobody reads."""
    declared = client.choose.choice([1 << 30, 50 << 20, 1 << 20])
    header, _ = safetensors.write_header({"q": ((declared - 4096,), "uint8")}, {})
    upload = BenchRequest((header,), {"content-length": str(declared)})
    unread = attention(qkv(1 << 16, 64), mask="b:0,0")
    with client.opened([upload] * client.choose.choice([4, 64])) as connections, client.opened([unread] * 2):
        for _ in range(20):
            for connection in connections:
                with contextlib.suppress(OSError):
                    connection.send(bytes(10_000))
            client.pause(0.1)


def abandoned_json(client: Hostile) -> None:
    numbers = np.full((10_000, 64), 0.125, np.float32)
    text = orjson.dumps(dict.fromkeys("qkv", numbers) | {"mask": "b:0,0"}, option=orjson.OPT_SERIALIZE_NUMPY)
    client.at_once([BenchRequest((text,))] * client.count(16), client.choose.choice([0, 0.3, 3]))


def cut_uploads(client: Hostile) -> None:
    with client.opened(
        [attention(qkv(4096, 64))] * client.count(MAX_AT_ONCE), client.choose.randint(0, 1 << 20)
    ):
        client.pause(0.2)


ERRANDS: list[Callable[[Hostile], None]] = [
    head_size_1,
    tiny_sequences,
    prefills,
    deep_forks,
    long_forks,
    fragments,
    slow_sockets,
    abandoned_json,
    cut_uploads,
]


def run(
    target: Target, seed: int, until: float, scale: int, names: Sequence[str]
) -> tuple[Counter[str], Counter[int]]:
    """Every errand in turn, each time in a new order. Returns the counts of errands and of statuses."""
    client, done = Hostile(target, seed, until, scale), Counter[str]()
    errands = [errand for errand in ERRANDS if errand.__name__ in names]
    while True:
        for errand in client.choose.sample(errands, len(errands)):
            if time.monotonic() > until:
                return done, client.statuses
            with contextlib.suppress(BenchError):
                errand(client)
            done[errand.__name__] += 1
