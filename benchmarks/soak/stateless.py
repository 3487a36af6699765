"""Errands that leave nothing on the server. Their head sizes and features are those that it has warm."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from attnd_kernels import reference
from benchmarks.soak.client import ATTENTION, Fields, SoakClient, as_safetensors, require, require_near

DTYPES = torch.float16, torch.bfloat16, torch.float32
HEAD_SIZES = 64, 128
MASKS = "n", "t", "b", "b:20,0", "xt:33", "t:16,0,4"


def attend(client: SoakClient) -> None:
    fields = _problem(client, client.choose.choice([*DTYPES * 3, torch.float64]))
    check(client.compute(fields), fields)


def large(client: SoakClient) -> None:
    """12 MB. Each row sees only its own key, so `out` is `v`."""
    fields = _large(client)
    require_near("out", client.compute(fields)["out"], fields["v"].double(), torch.float16)


def resident(client: SoakClient) -> None:
    fields = _problem(client, client.choose.choice(DTYPES))
    refs = client.call("POST", "/v1/tensors", body=as_safetensors({"k": fields["k"], "v": fields["v"]}))[
        "refs"
    ]
    by_ref = {name: value for name, value in fields.items() if name not in refs} | {"refs": refs}
    check(client.compute(by_ref), fields)
    for ref in refs.values():
        client.call("DELETE", f"/v1/tensors/{ref}", 204)
    client.refused("POST", ATTENTION, 404, "ref_not_found", as_safetensors(by_ref))


def merge(client: SoakClient) -> None:
    parts, rows, dtype = (
        client.choose.randint(2, 4),
        client.choose.randint(1, 50),
        client.choose.choice(DTYPES),
    )
    out, lse = client.random(parts, 2, rows, 64, dtype=dtype), client.random(parts, 2, rows)
    merged = client.compute({"out": out, "lse": lse}, "/v1/merge")
    require_near("out", merged["out"], (lse.double().softmax(0)[..., None] * out).sum(0), dtype)
    require_near("lse", merged["lse"], lse.double().logsumexp(0), torch.float32)


def mistake(client: SoakClient) -> None:
    fields = _problem(client, torch.float16)
    body, status, code = client.choose.choice(
        [
            (as_safetensors(fields)[:-1], 400, "unreadable_body"),
            (b'{"q": [[1, 2' + b", 3" * 100_000, 400, "unreadable_body"),
            (as_safetensors(fields | {"mask": "sideways"}), 422, "invalid_request"),
            (as_safetensors(fields | {"k": fields["k"][..., :8]}), 422, "invalid_request"),
        ]
    )
    client.refused("POST", ATTENTION, status, code, body)


def hurry(client: SoakClient) -> None:
    """A deadline that may pass at any stage, or be met."""
    fields = _problem(client, torch.float16)
    body = as_safetensors(fields | {"timeout_ms": 10 ** client.choose.uniform(-1, 1)})
    status, content = client.exchange("POST", ATTENTION, body, 200, 504)
    if status == 200:
        check(safetensors.torch.load(content), fields)


def leave(client: SoakClient) -> None:
    """While sending, waiting or reading."""
    is_large = client.choose.random() < 0.2
    body = as_safetensors(_large(client) if is_large else _problem(client, torch.float16))
    sent, read = client.choose.choice([(len(body) // 2, 0), (len(body), 0), (len(body), 100)])
    client.leave(f"POST {ATTENTION}", body, sent, read)
    client.hang_up()


def check(answer: dict[str, Tensor], fields: Fields) -> None:
    require(answer.keys() == {"out", "lse"}, f"the answer holds {sorted(answer)}")
    for name, exact in zip(("out", "lse"), reference.attention(**fields), strict=True):
        require_near(name, answer[name], exact, fields["q"].dtype)


def _problem(client: SoakClient, dtype: torch.dtype) -> dict[str, Any]:
    choose = client.choose
    batch, kv_heads, group, size = *(choose.randint(1, 2) for _ in range(3)), choose.choice(HEAD_SIZES)
    sq, sk = (int(2 ** choose.uniform(0, 8.3)) for _ in range(2))
    k, v = (client.random(batch, kv_heads, sk, size, dtype=dtype) for _ in range(2))
    fields = {"q": client.random(batch, kv_heads * group, sq, size, dtype=dtype), "k": k, "v": v}
    features: list[Fields] = [
        {},
        {"bias": "alibi"},
        {"mask_values": client.random(sq, sk) < 1},
        {"sink_logits": client.random(kv_heads * group)},
        {"kv_lens": [choose.randint(0, sk) for _ in range(batch)]},
    ]
    if dtype.itemsize > 2:
        features += [{"bias_values": client.random(sq, sk, dtype=dtype)}, {"softcap": 5}]
    return {**fields, **choose.choice(features), "mask": choose.choice(MASKS), "return_lse": True}


def _large(client: SoakClient) -> dict[str, Any]:
    v = client.random(1, 8, 2048, 128, dtype=torch.float16)
    return {"q": torch.zeros_like(v), "k": torch.zeros_like(v), "v": v, "mask": "t:0,0"}
