"""Caches on a server, each beside plain tensors that hold what it should, and steps over them.

A sequence's q, k and v are `[tokens, heads, head size]` here, whatever layout they travel in.
"""

import itertools
import json
import math
from typing import NamedTuple

import safetensors.torch
import torch
from torch.nn.utils.rnn import pad_sequence

from attnd_kernels import reference
from tests.service.harness import TOLERANCE, assert_error, assert_near, pack, tensors_of, wait_until

PAGE = 128  # tokens
TABLE_BYTES = 4096  # more than the page tables of any small cache
DTYPES = ["float32", "float16", "bfloat16", "float64"]
# Tighter than for `out`, which is rounded to the dtype.
LSE_TOLERANCE = {torch.float64: 1e-12, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 4e-3}


class Shape(NamedTuple):
    layers: int = 1
    kv_heads: int = 2
    head_dim: int = 64
    v_head_dim: int = 64
    dtype: str = "float16"
    window: int | tuple | None = None
    sink_tokens: int = 0

    def window_of(self, layer):
        return self.window[layer] if isinstance(self.window, tuple) else self.window

    def widest_mask(self, layer):
        """For rows that have just been appended."""
        if (window := self.window_of(layer)) is None:
            return "causal"
        return {
            "type": "window",
            "left": window,
            "right": 0,
            "sink_tokens": self.sink_tokens,
            "align": "bottom_right",
        }

    @property
    def torch_dtype(self):
        return getattr(torch, self.dtype)

    @property
    def page_bytes(self):
        width = sum(8 * math.ceil(size / 8) for size in (self.head_dim, self.v_head_dim))
        return 4096 * math.ceil(PAGE * self.kv_heads * width * self.torch_dtype.itemsize / 4096)


def plain(dtype, layers):
    """What a description says of a cache with no option, on a server with no tiers."""
    windows = {"window": None, "sink_tokens": 0, "starts": [0] * layers}
    return windows | {"v_from_k": None, "storage_dtype": dtype, "tier": "device", "durable": False}


class Pool:
    """What one test puts on a server. On exit it is all deleted, and its memory must come back."""

    def __init__(self, server):
        self.server = server
        self.capacity = server.metric("attnd_cache_capacity_bytes")
        self.paths = set()  # to delete on exit
        self._before = server.metric("attnd_cache_bytes")
        self._generator = torch.Generator().manual_seed(0)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for path in self.paths:
            assert self.server.http.delete(path).status_code in (204, 404)
        wait_until(lambda: self.used() <= 0, seconds=10)

    def used(self):
        return self.server.metric("attnd_cache_bytes") - self._before

    def random(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self._generator).to(dtype)

    def try_create(self, shape, **options):
        return self.server.http.post("/v1/caches", json=shape._asdict() | options)

    def create(self, tokens=0, ttl_seconds=None, name=None, **sizes):
        """A cache with that many tokens in every layer."""
        shape = Shape(**sizes)
        cache = Cache(self, shape, self.try_create(shape, ttl_seconds=ttl_seconds, name=name))
        for layer in range(shape.layers if tokens else 0):
            cache.append(tokens, layer)
        return cache

    def upload(self, **tensors):
        """Makes them resident, and returns their ids by name."""
        response = self.server.http.post("/v1/tensors", content=pack(tensors))
        assert response.status_code == 200, response.text
        refs = response.json()["refs"]
        assert refs.keys() == tensors.keys()
        self.adopt(refs)
        return refs

    def adopt(self, refs):
        self.paths.update(f"/v1/tensors/{ref}" for ref in refs.values())


class Cache:
    """The `try_` methods only call the server. The others also check its answer and follow the change."""

    def __init__(self, pool, shape, created):
        assert created.status_code == 201, created.text
        self.pool, self.shape, self.starts = pool, shape, [0] * shape.layers
        self.id = created.json()["id"]
        self.path = f"/v1/caches/{self.id}"
        pool.paths.add(self.path)
        self.k, self.v = (
            [torch.empty(0, shape.kv_heads, size, dtype=shape.torch_dtype)] * shape.layers
            for size in (shape.head_dim, shape.v_head_dim)
        )

    @property
    def http(self):
        return self.pool.server.http  # which a test may replace, as it restarts a server

    @property
    def tier(self):
        return self.try_get().json()["tier"]

    def kept(self, layer):
        """The positions that the layer still has."""
        return [n for n in range(len(self.k[layer])) if n < self.shape.sink_tokens or n >= self.starts[layer]]

    @property
    def lengths(self):
        return [len(k) for k in self.k]

    def try_get(self):
        return self.http.get(self.path)

    def try_fork(self):
        return self.http.post(f"{self.path}/fork")

    def try_truncate(self, length, keep=None):
        return self.http.post(f"{self.path}/truncate", json={"length": length, "keep": keep})

    def try_delete(self):
        return self.http.delete(self.path)

    def append(self, tokens, layer=0):
        Step([self], [tokens], rows=[0], layer=layer).run()

    def fork(self, response=None):
        response = response or self.try_fork()
        fork = Cache(self.pool, self.shape, response)
        fork.k, fork.v, fork.starts = list(self.k), list(self.v), list(self.starts)
        assert fork.id != self.id
        fork.assert_described(response, 201)
        return fork

    def truncate(self, length, keep=None, response=None):
        response = response or self.try_truncate(length, keep)
        self.k, self.v = (
            [torch.cat([tokens[:length], tokens[keep or []]]) for tokens in part] for part in (self.k, self.v)
        )
        if length <= self.shape.sink_tokens:
            self.starts = [0] * self.shape.layers
        self.assert_described(response)

    def delete(self, response=None):
        response = response or self.try_delete()
        assert (response.status_code, response.content) == (204, b"")

    def assert_described(self, response, status=200):
        assert response.status_code == status, response.text
        wanted = json.loads(json.dumps(self.shape._asdict()))
        wanted |= {"id": self.id, "lengths": self.lengths, "starts": self.starts}
        assert {name: response.json()[name] for name in wanted} == wanted

    def assert_exported(self):
        """Every kept token, bit for bit."""
        response = self.http.get(f"{self.path}/export")
        assert response.status_code == 200, response.text
        tensors = safetensors.torch.load(response.content)
        for layer, part in itertools.product(range(self.shape.layers), "kv"):
            assert torch.equal(tensors[f"{part}.{layer}"], getattr(self, part)[layer][self.kept(layer)])

    def assert_gone(self):
        assert_error(self.try_get(), 404, "cache_not_found", ids=[self.id])


class Step:
    """A request that appends `new[n]` random tokens to `caches[n]` and attends with `rows[n]` rows.

    `group` query heads share a key head. Padded layouts get NaN up to the longest, and `padding` more.
    Tensors among the options go as tensors. `q`, `k` and `v` may be changed before it is sent.
    """

    def __init__(self, caches, new=None, rows=None, *, layer=0, group=2, layout="thd", padding=0, **options):
        self.caches, self.new, self.layer, self.layout, self.padding = caches, new, layer, layout, padding
        pool, shape = caches[0].pool, caches[0].shape
        self.options = {"mask": shape.widest_mask(layer), "return_lse": True} | options

        def random(lengths, heads, size):
            return [pool.random(n, heads, size, dtype=shape.torch_dtype) for n in lengths]

        self.rows = rows or new or [1] * len(caches)
        self.q = random(self.rows, shape.kv_heads * group, shape.head_dim)
        self.k = random(new or [0] * len(caches), shape.kv_heads, shape.head_dim)
        self.v = random(new or [0] * len(caches), shape.kv_heads, shape.v_head_dim)

    @property
    def server(self):
        return self.caches[0].pool.server

    def fields(self):
        fields = {"caches": [cache.id for cache in self.caches], "layer": self.layer, "layout": self.layout}
        fields["q"] = arrange(self.q, self.layout, math.nan, self.padding)
        fields["q_lens"] = self.rows
        if self.new:
            fields["k"] = arrange(self.k, self.layout, math.nan, self.padding)
            fields["v"] = arrange(self.v, self.options.get("v_layout", self.layout), math.nan, self.padding)
            fields["kv_lens"] = None if self.new == self.rows else self.new
        return fields | self.options

    def body(self, **changes):
        return encode(**self.fields() | changes)

    def send(self, **changes):
        return self.server.post(self.body(**changes))

    def run(self, **changes):
        return self.accept(self.send(**changes))

    def accept(self, response):
        """Follows the append, and holds the answer to the reference."""
        assert response.status_code == 200, response.text
        for cache, k, v in zip(self.caches, self.k, self.v, strict=True):
            if len(k) and (window := cache.shape.window_of(self.layer)) is not None:
                cache.starts[self.layer] = max(cache.starts[self.layer], cache.lengths[self.layer] - window)
            cache.k[self.layer] = torch.cat([cache.k[self.layer], k])
            cache.v[self.layer] = torch.cat([cache.v[self.layer], v])
        return self.check(response)

    def check(self, response):
        answer, wanted = tensors_of(response), self._wanted()
        dtype = self.q[0].dtype
        assert answer.keys() == wanted.keys()
        assert answer["out"].dtype == dtype
        assert_near(answer["out"], wanted["out"])
        for name in answer.keys() - {"out"}:
            assert answer[name].dtype == torch.promote_types(dtype, torch.float32)
            tolerance = (LSE_TOLERANCE if name == "lse" else TOLERANCE)[dtype]
            torch.testing.assert_close(answer[name].double(), wanted[name], atol=tolerance, rtol=tolerance)
        return answer

    def _wanted(self):
        options = self.options | {"return_lse": True, "return_probs": self.options.get("return_probs", False)}
        lengths = [cache.lengths[self.layer] for cache in self.caches]
        options.pop("v_layout", None)
        if options.pop("mask_span", None):
            options["mask_values"] = self._over_all_keys(options["mask_values"], lengths)
        k, v = (torch.cat([getattr(cache, part)[self.layer] for cache in self.caches]) for part in "kv")
        out, lse, *probs = reference.attention(
            torch.cat(self.q), k, v, layout="thd", q_lens=self.rows, kv_lens=lengths, **options
        )
        wanted = {"out": arrange(out.split(self.rows), self.layout, 0, self.padding)}
        if self.options["return_lse"]:
            lse = arrange(lse[..., None].split(self.rows), self.layout, -math.inf, self.padding)
            wanted["lse"] = lse.squeeze(self.layout.index("d"))
        if probs:
            lacking = [] if self.layout == "thd" else [n for n, a in enumerate("bh") if a not in self.layout]
            wanted["probs"] = probs[0].squeeze(lacking)
        return wanted

    def _over_all_keys(self, mask, lengths):
        leading = len(lengths), self.q[0].shape[1], max(self.rows)
        full, mask = torch.ones(*leading, max(lengths), dtype=torch.bool), mask.expand(*leading, -1)
        for n, (length, new) in enumerate(zip(lengths, self.new, strict=True)):
            full[n, :, :, length - new : length] = mask[n, :, :, :new]
        return full


def arrange(sequences, layout, filler, padding=0):
    if layout == "thd":
        return torch.cat(sequences)
    padded = pad_sequence(sequences, batch_first=True, padding_value=filler)
    padded = torch.nn.functional.pad(padded, (0, 0, 0, 0, 0, padding), value=filler)
    padded = padded.squeeze([n for n, axis in enumerate("bshd") if axis not in layout])
    axes = [axis for axis in "bshd" if axis in layout]
    return padded.permute([axes.index(axis) for axis in layout])


def encode(**fields):
    """A safetensors body, with the options in its metadata. None means absent."""
    tensors = {name: value for name, value in fields.items() if torch.is_tensor(value)}
    options = {name: value for name, value in fields.items() if name not in tensors and value is not None}
    return pack(tensors, **{n: v if isinstance(v, str) else json.dumps(v) for n, v in options.items()})


def assert_intact(*caches):
    """Reads back every token. A row that sees only its own key shows v in `out`, and k in `lse`."""
    for cache in caches:
        cache.assert_described(cache.try_get())
        if cache.shape.window is not None:
            cache.assert_exported()
    for shape in dict.fromkeys(cache.shape for cache in caches if cache.shape.window is None):
        for layer in range(shape.layers):
            if alike := [cache for cache in caches if cache.shape == shape and cache.lengths[layer]]:
                rows = [cache.lengths[layer] for cache in alike]
                step = Step(alike, rows=rows, layer=layer, group=1, mask="b:0,0")
                answer = tensors_of(step.send())
                k, v = (torch.cat([getattr(cache, part)[layer] for cache in alike]).double() for part in "kv")
                assert_near(answer["out"], v)
                scores = (torch.cat(step.q).double() * k).sum(2) * shape.head_dim**-0.5
                tolerance = LSE_TOLERANCE[shape.torch_dtype]
                torch.testing.assert_close(answer["lse"].double(), scores, atol=tolerance, rtol=tolerance)
