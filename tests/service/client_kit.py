"""Fixtures for the client's tests."""

import asyncio
import inspect

import numpy as np
import pytest

from attnd import AsyncCache, AsyncClient, Client
from attnd.client import transport
from attnd.client.clients import AsyncCaches
from tests.service.proxy import Proxy

SHAPE = {"kv_heads": 2, "head_dim": 8, "dtype": "float32"}


class Awaiting:
    """An asyncio twin that looks like the blocking one, so that one test covers both."""

    def __init__(self, twin):
        self.twin = twin

    def __getattr__(self, name):
        if not inspect.iscoroutinefunction(found := getattr(self.twin, name)):
            return found

        def call(*arguments, **keywords):
            if "caches" in keywords:
                keywords["caches"] = [getattr(cache, "twin", cache) for cache in keywords["caches"]]
            result = asyncio.run(found(*arguments, **keywords))
            if name == "list_caches":
                return list(map(Awaiting, result))
            return Awaiting(result) if isinstance(result, AsyncCache | AsyncCaches) else result

        return call

    def __iter__(self):
        return map(Awaiting, self.twin)

    def __enter__(self):
        return self.__aenter__() and self

    def __exit__(self, *raised):
        return self.__aexit__(*raised)


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, monkeypatch):
    monkeypatch.setattr(transport, "FIRST_BACKOFF_SECONDS", 0.001)
    return Client if request.param == "blocking" else lambda *a, **k: Awaiting(AsyncClient(*a, **k))


@pytest.fixture
def client(server, connect):
    with connect(url_of(server)) as connected:
        yield connected


@pytest.fixture
def proxy(server):
    with Proxy(server) as running:
        yield running


def url_of(server):
    return str(server.http.base_url)


def tokens(count, seed=0, batch=1):
    """q, k and v for a cache of `SHAPE`."""
    return tuple(np.random.default_rng(seed).standard_normal((3, batch, 2, count, 8), np.float32))


def attention_of(q, *steps):
    """Of q, in float64, over all the k and v of the steps."""
    k, v = (np.concatenate([step[part] for step in steps], -2).astype(np.float64) for part in (1, 2))
    weights = np.exp(q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]))
    return pytest.approx(weights @ v / weights.sum(-1, keepdims=True), abs=1e-5)
