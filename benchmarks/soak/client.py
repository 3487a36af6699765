"""One connection, with its own random numbers and its own count of what it has checked."""

import base64
import contextlib
import http.client
import json
import random
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

Fields = Mapping[str, Any]  # tensors and options

ATTENTION = "/v1/attention"
TIMEOUT_SECONDS = 120
# Rounding stays well inside, and a wrong mask, key or caller far outside.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


class WrongResponse(Exception):
    pass


class SoakClient:
    def __init__(self, address: tuple[str, int], seed: int) -> None:
        self.choose, self._generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.statuses: Counter[int] = Counter()
        self.expiring: list[tuple[float, str]] = []  # caches' paths, each with the time by which it is gone
        self._address = address
        self._connection = http.client.HTTPConnection(*address, timeout=TIMEOUT_SECONDS)

    def random(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype)

    def hang_up(self) -> None:
        """The next call connects again."""
        self._connection.close()

    def exchange(
        self, method: str, path: str, body: bytes | Iterator[bytes] | None, *allowed: int
    ) -> tuple[int, bytes]:
        self._connection.request(method, path, body)
        answer = self._connection.getresponse()
        content = answer.read()
        self.statuses[answer.status] += 1
        require(answer.status in allowed, f"{method} {path} got {answer.status}: {content[:200]!r}")
        return answer.status, content

    def call(self, method: str, path: str, status: int = 200, body: bytes | Fields | None = None) -> Any:
        """For an answer in JSON, or none."""
        content = json.dumps(body).encode() if isinstance(body, Mapping) else body
        return json.loads(self.exchange(method, path, content, status)[1] or "null")

    def refused(self, method: str, path: str, status: int, code: str, body: bytes | None = None) -> None:
        came = self.call(method, path, status, body)["code"]
        require(came == code, f"{method} {path} got the code {came}, not {code}")

    def compute(self, fields: Fields, path: str = ATTENTION) -> dict[str, Tensor]:
        """In any encoding that suits the size, and sometimes chunked."""
        size = sum(value.numel() for value in fields.values() if isinstance(value, Tensor))
        form = self.choose.choice(["safetensors"] * 4 + ["base64", "lists"] * (size < 100_000))
        body = as_safetensors(fields) if form == "safetensors" else _as_json(fields, form)
        pieces = (body[start : start + 50_000] for start in range(0, len(body), 50_000))
        _, content = self.exchange("POST", path, pieces if self.choose.random() < 0.1 else body, 200)
        if form == "safetensors":
            return safetensors.torch.load(content)
        return {name: _from_json(tensor) for name, tensor in json.loads(content).items()}

    def leave(self, line: str, body: bytes, sent: int, read: int) -> None:
        """On a connection of its own, sends that much of a body and reads that much of the answer."""
        with socket.create_connection(self._address, TIMEOUT_SECONDS) as connection:
            head = f"{line} HTTP/1.1\r\nhost: soak\r\ncontent-length: {len(body)}\r\n\r\n"
            connection.sendall(head.encode() + body[:sent])
            with contextlib.suppress(ConnectionError):
                if read:
                    connection.recv(read)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise WrongResponse(otherwise)


def require_near(name: str, came: Tensor, exact: Tensor, dtype: torch.dtype) -> None:
    require(came.shape == exact.shape, f"{name} has shape {list(came.shape)}, not {list(exact.shape)}")
    if not torch.allclose(came.double(), exact, TOLERANCE[dtype], TOLERANCE[dtype]):
        raise WrongResponse(f"{name} is off by {(came - exact).nan_to_num().abs().max():.3g} in {dtype}")


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_safetensors(fields: Fields) -> bytes:
    tensors = {name: value.contiguous() for name, value in fields.items() if isinstance(value, Tensor)}
    options = {n: v if isinstance(v, str) else json.dumps(v) for n, v in fields.items() if n not in tensors}
    return safetensors.torch.save(tensors, options or None)


def _as_json(fields: Fields, form: str) -> bytes:
    def spell(tensor: Tensor) -> object:
        if form == "lists" and "q" in fields:
            return tensor.tolist()
        data = base64.b64encode(tensor.flatten().view(torch.uint8).numpy().tobytes()).decode()
        return {"dtype": name_of(tensor.dtype), "shape": tensor.shape, "data": data}

    dtype = {"dtype": name_of(fields["q"].dtype)} if form == "lists" and "q" in fields else {}
    return json.dumps({**fields, **dtype}, default=spell).encode()


def _from_json(tensor: Any) -> Tensor:
    if isinstance(tensor, list):
        return torch.tensor(_numbers(tensor), dtype=torch.float64)
    data = bytearray(base64.b64decode(tensor["data"]))
    return torch.frombuffer(data, dtype=getattr(torch, tensor["dtype"])).view(tensor["shape"])


def _numbers(nested: Any) -> Any:
    """Those that are not finite come as strings."""
    return list(map(_numbers, nested)) if isinstance(nested, list) else float(nested)
