"""Errands that leave nothing on the server. Their head sizes and features are those that it has warm."""

from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from attnd_kernels import reference
from benchmarks.soak.caller import ATTENTION, Caller, Fields, as_safetensors, require, require_near

DTYPES = torch.float16, torch.bfloat16, torch.float32
HEAD_SIZES = 64, 128
MASKS = "n", "t", "b", "b:20,0", "xt:33", "t:16,0,4"


def attend(caller: Caller) -> None:
    fields = _problem(caller, caller.choose.choice([*DTYPES * 3, torch.float64]))
    check(caller.compute(fields), fields)


def large(caller: Caller) -> None:
    """12 MB. Each row sees only its own key, so `out` is `v`."""
    fields = _large(caller)
    require_near("out", caller.compute(fields)["out"], fields["v"].double(), torch.float16)


def resident(caller: Caller) -> None:
    fields = _problem(caller, caller.choose.choice(DTYPES))
    refs = caller.call("POST", "/v1/tensors", body=as_safetensors({"k": fields["k"], "v": fields["v"]}))[
        "refs"
    ]
    by_ref = {name: value for name, value in fields.items() if name not in refs} | {"refs": refs}
    check(caller.compute(by_ref), fields)
    for ref in refs.values():
        caller.call("DELETE", f"/v1/tensors/{ref}", 204)
    caller.refused("POST", ATTENTION, 404, "ref_not_found", as_safetensors(by_ref))


def merge(caller: Caller) -> None:
    parts, rows, dtype = (
        caller.choose.randint(2, 4),
        caller.choose.randint(1, 50),
        caller.choose.choice(DTYPES),
    )
    out, lse = caller.random(parts, 2, rows, 64, dtype=dtype), caller.random(parts, 2, rows)
    merged = caller.compute({"out": out, "lse": lse}, "/v1/merge")
    require_near("out", merged["out"], (lse.double().softmax(0)[..., None] * out).sum(0), dtype)
    require_near("lse", merged["lse"], lse.double().logsumexp(0), torch.float32)


def mistake(caller: Caller) -> None:
    fields = _problem(caller, torch.float16)
    body, status, code = caller.choose.choice(
        [
            (as_safetensors(fields)[:-1], 400, "unreadable_body"),
            (b'{"q": [[1, 2' + b", 3" * 100_000, 400, "unreadable_body"),
            (as_safetensors(fields | {"mask": "sideways"}), 422, "invalid_request"),
            (as_safetensors(fields | {"k": fields["k"][..., :8]}), 422, "invalid_request"),
        ]
    )
    caller.refused("POST", ATTENTION, status, code, body)


def hurry(caller: Caller) -> None:
    """A deadline that may pass at any stage, or be met."""
    fields = _problem(caller, torch.float16)
    body = as_safetensors(fields | {"timeout_ms": 10 ** caller.choose.uniform(-1, 1)})
    status, content = caller.exchange("POST", ATTENTION, body, 200, 504)
    if status == 200:
        check(safetensors.torch.load(content), fields)


def leave(caller: Caller) -> None:
    """While sending, waiting or reading."""
    is_large = caller.choose.random() < 0.2
    body = as_safetensors(_large(caller) if is_large else _problem(caller, torch.float16))
    sent, read = caller.choose.choice([(len(body) // 2, 0), (len(body), 0), (len(body), 100)])
    caller.leave(f"POST {ATTENTION}", body, sent, read)
    caller.hang_up()


def check(answer: dict[str, Tensor], fields: Fields) -> None:
    require(answer.keys() == {"out", "lse"}, f"the answer holds {sorted(answer)}")
    for name, exact in zip(("out", "lse"), reference.attention(**fields), strict=True):
        require_near(name, answer[name], exact, fields["q"].dtype)


def _problem(caller: Caller, dtype: torch.dtype) -> dict[str, Any]:
    choose = caller.choose
    batch, kv_heads, group, size = *(choose.randint(1, 2) for _ in range(3)), choose.choice(HEAD_SIZES)
    sq, sk = (int(2 ** choose.uniform(0, 8.3)) for _ in range(2))
    k, v = (caller.random(batch, kv_heads, sk, size, dtype=dtype) for _ in range(2))
    fields = {"q": caller.random(batch, kv_heads * group, sq, size, dtype=dtype), "k": k, "v": v}
    features: list[Fields] = [
        {},
        {"bias": "alibi"},
        {"mask_values": caller.random(sq, sk) < 1},
        {"sink_logits": caller.random(kv_heads * group)},
        {"kv_lens": [choose.randint(0, sk) for _ in range(batch)]},
    ]
    if dtype.itemsize > 2:
        features += [{"bias_values": caller.random(sq, sk, dtype=dtype)}, {"softcap": 5}]
    return {**fields, **choose.choice(features), "mask": choose.choice(MASKS), "return_lse": True}


def _large(caller: Caller) -> dict[str, Any]:
    v = caller.random(1, 8, 2048, 128, dtype=torch.float16)
    return {"q": torch.zeros_like(v), "k": torch.zeros_like(v), "v": v, "mask": "t:0,0"}
