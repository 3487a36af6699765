"""A program may put the parts together in one process of its own, under any ASGI server."""

import asyncio

import httpx

from attnd.api.app import create_app
from attnd.api.codec_pool import CodecPool
from attnd.api.service import Service
from attnd.engine.arena import Arena
from attnd.engine.queue import Queue
from attnd.engine.supervisor import Engine
from attnd.metrics import Metrics
from attnd.settings import Settings
from tests.service.harness import EXAMPLE, EXAMPLE_OUT, assert_answer, expected, random_qkv


def test_the_parts_serve_with_no_workers(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    tensors = random_qkv(100)

    async def program():
        arena = Arena.create(1 << 30)
        queue = Queue(arena, 16, 1 << 28)
        metrics = Metrics(queue)
        engine, codecs = Engine("cpu", queue, metrics), CodecPool(arena)
        app = create_app(Service(Settings(), "mine", queue, engine, codecs, metrics))
        supervising = asyncio.create_task(engine.supervise())
        try:
            while not engine.ready:
                await asyncio.sleep(0.05)
            async with httpx.AsyncClient(
                transport=httpx.ASGITransport(app), base_url="http://mine"
            ) as client:
                assert_answer(await client.post("/v1/attention", json=EXAMPLE), out=EXAMPLE_OUT)
                large = {name: tensor.tolist() for name, tensor in tensors.items()}
                assert_answer(await client.post("/v1/attention", json=large), out=expected(tensors).tolist())
                assert (await client.get("/v1/info")).json()["backend"] == "cpu"
                text = (await client.get("/metrics")).text
            assert 'attnd_requests_total{route="/v1/attention",status="200"} 2.0' in text
        finally:
            supervising.cancel()
            await asyncio.wait([supervising])
            await codecs.stop()

    asyncio.run(program())
