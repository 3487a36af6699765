"""The first server that anyone would write: FastAPI, pydantic lists and SDPA, one request at a time."""

import sys
from typing import Literal

import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

Nested = list[list[list[list[float]]]]


class Question(BaseModel):
    q: Nested
    k: Nested
    v: Nested
    layout: Literal["bshd"]
    mask: Literal["n", "b"]
    dtype: Literal["bfloat16", "float16", "float32"]


class Answer(BaseModel):
    out: Nested


def create_app(device: str) -> FastAPI:
    app = FastAPI()

    @app.post("/v1/attention", response_model=None)
    async def attention(body: Question) -> dict[str, Nested]:
        dtype = getattr(torch, body.dtype)
        q, k, v = (torch.tensor(x).to(device, dtype).transpose(1, 2) for x in (body.q, body.k, body.v))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=body.mask == "b")
        return {"out": out.transpose(1, 2).float().cpu().tolist()}

    @app.post("/typed")
    async def typed(body: Question) -> Answer:
        """With a response model, FastAPI skips its slow walk over the answer."""
        return Answer(**await attention(body))

    @app.get("/health/ready")
    async def ready() -> None:
        torch.zeros(1, device=device)

    return app


if __name__ == "__main__":
    port, device = sys.argv[1:]
    uvicorn.run(create_app(device), host="127.0.0.1", port=int(port), log_level="warning")
