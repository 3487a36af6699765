"""Export, import, and the file between them."""

import hashlib
import json
import socket
from pathlib import Path

import httpx
import pytest
import safetensors
import safetensors.torch
import torch

from attnd.parsing import cache_file
from tests.service.caches import plain
from tests.service.harness import (
    SAFETENSORS,
    Server,
    assert_answer,
    assert_error,
    pack,
    read_answer,
    wait_until,
)

STORED = Path(__file__).parents[1] / "data" / "cache-v1.safetensors"
STORED_LENGTHS = [130, 0, 3]  # the first crosses a page
STORED_OUT = [
    [[0.2498, -0.0522], [-0.0315, -0.0604]],
    [[0.0, 0.0], [0.0, 0.0]],
    [[1.0505, -1.1565], [-0.235, 0.39]],
]  # by layer, from PyTorch in float64
BODY_LIMIT = 1 << 20
SMALL_POOL = 64 << 20


@pytest.fixture(scope="module")
def other():
    """On the CPU, so on a GPU machine caches move between devices."""
    flags = f"--device cpu --replica other --cache-bytes {SMALL_POOL}"
    limits = f"--max-body-bytes {BODY_LIMIT} --max-queue-bytes {BODY_LIMIT}"
    with Server(*flags.split(), *limits.split(), TRITON_INTERPRET="0") as running:
        yield running
        running.wait_queued(0)
        assert running.metric("attnd_cache_bytes") == running.metric("attnd_queue_bytes") == 0


@pytest.fixture
def kept(server, other):
    """Takes an answer that made a cache, returns the cache, and deletes it after the test."""
    urls = []

    def keep(response):
        assert response.status_code == 201, response.text
        urls.append(response.url.join(f"/v1/caches/{response.json()['id']}"))
        return response.json()

    yield keep
    for url in urls:
        server.http.delete(url)


def stored_layers():
    """What the stored file holds: small multiples of 1/8, which float16 holds exactly."""
    tensors = {}
    for layer, length in enumerate(STORED_LENGTHS):
        for part, size, step in ("k", 4, 7), ("v", 2, 5):
            index = torch.arange(length * 2 * size).reshape(length, 2, size)
            tensors[f"{part}.{layer}"] = ((index * step + layer) % 23 - 11).half() / 8
    return tensors


def random_layers(lengths, dtype, heads=2, k=16, v=8):
    """Any bits at all, so NaNs with payloads too."""
    generator = torch.Generator().manual_seed(0)
    return {
        f"{part}.{layer}": torch.randint(
            256, (length * heads * size * dtype.itemsize,), generator=generator, dtype=torch.uint8
        )
        .view(dtype)
        .reshape(length, heads, size)
        for layer, length in enumerate(lengths)
        for part, size in (("k", k), ("v", v))
    }


def described(tensors, ttl_seconds=600.0):
    (_, heads, size), dtype = tensors["k.0"].shape, str(tensors["k.0"].dtype).removeprefix("torch.")
    sizes = {"layers": len(tensors) // 2, "kv_heads": heads, "head_dim": size}
    return sizes | {"v_head_dim": tensors["v.0"].shape[2], "dtype": dtype, "ttl_seconds": ttl_seconds}


def raw(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""


def write_file(tensors, **changes):
    """As docs/caches.md defines it, with none of the server's code."""
    fields = {"format": "attnd-cache", "version": 1} | described(tensors) | changes
    metadata = {name: str(value) for name, value in fields.items()}
    lines = [f"{name}={text}\n" for name, text in metadata.items()]
    lines += [f"{name}={len(t)},{hashlib.sha256(raw(t)).hexdigest()}\n" for name, t in tensors.items()]
    checksum = torch.tensor(list(hashlib.sha256("".join(lines).encode()).digest()), dtype=torch.uint8)
    return pack(tensors | {"sha256": checksum}, **metadata)


def append(server, cache_id, layer, k, v):
    options = {"caches": json.dumps([cache_id]), "layer": layer, "layout": "shd"}
    server.attend({"q": k[:0], "k": k, "v": v}, **options)


def filled(server, kept, tensors, ttl_seconds=600.0):
    cache = kept(server.http.post("/v1/caches", json=described(tensors, ttl_seconds)))
    for layer in range(cache["layers"]):
        append(server, cache["id"], layer, tensors[f"k.{layer}"], tensors[f"v.{layer}"])
    return cache["id"]


def export(server, cache_id):
    response = server.http.get(f"/v1/caches/{cache_id}/export")
    assert (response.status_code, response.headers["content-type"]) == (200, SAFETENSORS), response.text
    assert int(response.headers["content-length"]) == len(response.content)
    return response.content


def send(server, file, chunk=None):
    content = file if chunk is None else (file[i : i + chunk] for i in range(0, len(file), chunk))
    return server.http.post("/v1/caches/import", content=content)


def assert_holds(file, tensors):
    loaded = safetensors.torch.load(file)
    assert loaded.keys() == {*tensors, "sha256"}
    for name, tensor in tensors.items():
        assert (loaded[name].shape, loaded[name].dtype) == (tensor.shape, tensor.dtype)
        assert raw(loaded[name]) == raw(tensor), name


def begin_import(server, file, sent):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(b"POST /v1/caches/import HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % len(file))
    connection.sendall(file[:sent])
    return connection


def test_the_stored_file_of_version_1_still_imports(server, kept):
    file, tensors = STORED.read_bytes(), stored_layers()
    with safetensors.safe_open(STORED, "pt") as opened:
        sizes = {"layers": "3", "kv_heads": "2", "head_dim": "4", "v_head_dim": "2"}
        assert opened.metadata() == sizes | {
            "format": "attnd-cache",
            "version": "1",
            "dtype": "float16",
            "ttl_seconds": "90.5",
        }
    cache = kept(send(server, file))
    added = {"id": cache["id"], "name": None, "bytes": 25100, "idle_seconds": 0} | plain("float16", 3)
    assert cache == described(tensors, 90.5) | added | {"lengths": STORED_LENGTHS}
    assert_holds(export(server, cache["id"]), tensors)
    assert export(server, cache["id"]) == file

    q = {
        "q": [[[1, 0, -1, 2], [0.5, 1, 0, -1]]],
        "layout": "shd",
        "dtype": "float16",
        "caches": [cache["id"]],
    }
    for layer, wanted in enumerate(STORED_OUT):
        out = server.post(q | {"layer": layer}).json()["out"]
        torch.testing.assert_close(torch.tensor(out), torch.tensor([wanted]), atol=2e-3, rtol=0)


def test_a_file_written_from_the_documentation_imports_in_any_order(server, kept):
    tensors = random_layers(range(12), torch.bfloat16)  # the library puts k.10 before k.2
    file = write_file(tensors)
    again = export(server, kept(send(server, file))["id"])
    assert again != file
    assert_holds(again, tensors)
    assert again[-32:] == raw(safetensors.torch.load(file)["sha256"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_cache_moves_bit_for_bit_between_servers(server, other, kept, dtype):
    tensors = random_layers([300, 0, 128, 1], dtype)
    assert dtype == torch.float64 or tensors["k.0"].isnan().any()
    file = export(server, filled(server, kept, tensors, ttl_seconds=77))
    assert_holds(file, tensors)
    moved = kept(send(other, file, chunk=1001))
    assert moved["id"].startswith("other.")
    assert (moved["lengths"], moved["ttl_seconds"]) == ([300, 0, 128, 1], 77)
    assert export(other, moved["id"]) == file
    assert export(server, kept(send(server, file))["id"]) == file
    assert_error(server.http.get(f"/v1/caches/{moved['id']}/export"), 421, "wrong_replica", "other")


def test_an_imported_cache_takes_appends_but_has_none_to_repeat(other, kept):
    step = {"q": [[0]], "k": [[1]], "v": [[4]]}
    tensors = {"k.0": torch.ones(1, 1, 1), "v.0": torch.full((1, 1, 1), 4.0)}
    step["caches"] = [kept(send(other, write_file(tensors)))["id"]]
    assert_error(other.post(step | {"positions": [0]}), 409, "position_mismatch", lengths=[1])
    assert_answer(other.post(step | {"positions": [1], "v": [[2]]}), out=[[3]])


def test_a_cache_past_the_body_and_queue_limits_moves(server, other, kept):
    tensors = random_layers([5000, 700], torch.float16, heads=4, k=128, v=64)
    file = export(server, kept(send(server, write_file(tensors)))["id"])
    assert len(file) > 8 * BODY_LIMIT
    assert_holds(file, tensors)
    with other.open_request(b"", 10):  # the queue would let a lone request pass anyway
        other.wait_queued(1)
        for chunk in None, 300_001:
            assert export(other, kept(send(other, file, chunk))["id"]) == file


@pytest.fixture(scope="module")
def large():
    """More than the sockets' buffers hold, so that an unread export stands still."""
    tensors = random_layers([6000, 6000], torch.float16, heads=4, k=128, v=128)
    return tensors, write_file(tensors)


def test_an_export_is_a_snapshot(other, kept, large):
    tensors, file = large
    cache_id = kept(send(other, file))["id"]
    with other.http.stream("GET", f"/v1/caches/{cache_id}/export") as response:
        assert other.http.post(f"/v1/caches/{cache_id}/truncate", json={"length": 5900}).status_code == 200
        append(other, cache_id, 1, *[torch.ones(2, 4, 128).half()] * 2)
        assert other.http.delete(f"/v1/caches/{cache_id}").status_code == 204
        assert other.metric("attnd_cache_bytes") > len(file) // 2
        assert other.metric("attnd_queue_bytes") < BODY_LIMIT
        assert_holds(response.read(), tensors)
    assert other.metric("attnd_cache_bytes") == 0


def test_a_caller_that_leaves_midway_leaves_nothing_behind(other, kept, large):
    with begin_import(other, large[1], 100_000):
        wait_until(lambda: other.metric("attnd_cache_bytes") > 0)
    wait_until(lambda: other.metric("attnd_cache_bytes") == 0, 5)

    cache_id = kept(send(other, large[1]))["id"]
    with other.http.stream("GET", f"/v1/caches/{cache_id}/export"):
        other.http.delete(f"/v1/caches/{cache_id}")
        assert other.metric("attnd_cache_bytes") > 0
    wait_until(lambda: other.metric("attnd_cache_bytes") == 0, 5)


def test_a_file_that_does_not_fit_is_refused_before_its_data(other, kept, large):
    for _ in range(2):
        kept(send(other, large[1]))
    before = other.metric("attnd_cache_bytes")
    assert before + len(large[1]) > SMALL_POOL
    with begin_import(other, large[1], 4096) as connection:
        assert_error(read_answer(connection), 507, "cache_full")
    assert other.metric("attnd_cache_bytes") == before


def test_a_header_that_asks_for_billions_of_pages_is_refused_at_once(other):
    text, _ = cache_file.write_header(cache_file.Cache(1, 8, 8, "float16", 600.0, [2**30 - 1] * 1024))
    assert_error(send(other, text, chunk=len(text)), 507, "cache_full")


TINY = {"k.0": torch.tensor([[[1.0, 2.0]]]), "v.0": torch.tensor([[[3.0]]])}


def test_every_altered_byte_and_every_cut_is_refused(other, kept):
    cache_id = filled(other, kept, TINY)
    file, before = export(other, cache_id), other.metric("attnd_cache_bytes")
    for at in range(len(file)):
        for byte in [file[at] ^ 1, ord("\n")] if file[at] == ord(" ") else [file[at] ^ 1]:
            response = send(other, file[:at] + bytes([byte]) + file[at + 1 :])
            assert response.status_code in (400, 422), (at, byte, response.text)
        assert_error(send(other, file[:at], chunk=(None, 100)[at % 2]), 400, "unreadable_body", "cut short")
    assert other.metric("attnd_cache_bytes") == before
    kept(send(other, file))


GOOD = write_file(TINY)
FAULTS = {
    "value": (GOOD.replace(raw(TINY["v.0"]), b"\0\0\0\0"), 400, "checksum does not match"),
    "metadata": (GOOD.replace(b'"600.0"', b'"601.0"'), 400, "checksum does not match"),
    "shape": (write_file(TINY, head_dim=3), 400, "k.0 is float32 in shape [1, 1, 2]"),
    "layers": (write_file(TINY, layers=10**15), 400, "it has 3 tensors"),
    "field": (write_file(TINY, owner="me"), 400, '"owner"'),
    "trailing": (GOOD + b"\0", 400, "trailing bytes"),
    "json": (b'{"layers": 1}', 400, "not a cache file"),
    "safetensors": (pack(TINY), 422, "not a cache file"),
    "newer": (write_file(TINY, version=3), 422, "version 3, which is newer"),
    "newer and unlike": (
        pack({"pages": torch.zeros(4, dtype=torch.float8_e4m3fn)}, format="attnd-cache", version="10")[:-1],
        422,
        "version 10, which is newer",
    ),
    "ttl": (write_file(TINY, ttl_seconds=0), 422, "ttl_seconds is 0"),
    "head size": (write_file(random_layers([1], torch.float16, k=513)), 422, "head_dim is 513"),
    "many layers": (write_file(random_layers([0] * 1025, torch.float16)), 413, "layers is 1025"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("chunk", [None, 200])
def test_each_fault_is_named(other, fault, chunk):
    file, status, fragment = FAULTS[fault]
    code = {400: "unreadable_body", 413: "too_large", 422: "invalid_request"}[status]
    assert_error(send(other, file, chunk), status, code, fragment)
    assert other.metric("attnd_cache_bytes") == 0


def test_transfers_that_lose_the_engine_never_look_complete(other, large):
    cache_id = send(other, large[1]).json()["id"]
    with (
        other.http.stream("GET", f"/v1/caches/{cache_id}/export") as response,
        begin_import(other, GOOD, len(GOOD) - 44) as connection,
    ):
        other.wait_queued(2)
        other.engine().kill()
        wait_until(lambda: other.metric("attnd_engine_restarts_total") == 1)
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()
        other.wait_ready()
        connection.sendall(GOOD[-44:])
        assert_error(read_answer(connection), 503, "unavailable")
