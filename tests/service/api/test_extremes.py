"""Requests past each limit, and odd ones just within them, cost little time and memory.

`pytest -s` prints what each cost.
"""

import contextlib
import gzip
import json
import select
import socket
import threading
import time

import psutil
import pytest
import torch

from attnd.wire import tensor_ids
from tests.service.harness import (
    EXAMPLE,
    EXAMPLE_OUT,
    SAFETENSORS,
    assert_answer,
    assert_error,
    assert_near,
    expected,
    pack,
    random_qkv,
    read_answer,
    tensors_of,
)

MB = 1 << 20
MOST = 1 << 22  # sequences
BINARY = {"accept": SAFETENSORS}


@contextlib.contextmanager
def within(server, megabytes, seconds=20):
    """Bounds how far the resident memory of all the processes rises. A shared page counts in each."""
    processes = [psutil.Process(server.process.pid), *server.children()]
    if torch.cuda.is_available():  # CUDA loads its libraries as they are needed
        processes.remove(server.engine())
    samples, ended = [], threading.Event()

    def sample():
        samples.append(sum(process.memory_info().rss for process in processes))

    def watch():
        while not ended.wait(0.005):
            sample()

    sample()
    watching, began = server.threads.submit(watch), time.monotonic()
    try:
        yield
    finally:
        took = time.monotonic() - began
        ended.set()
    watching.result()
    sample()
    rise = (max(samples) - samples[0]) / MB
    print(f"{took:.3f} s, {rise:.0f} MiB")
    assert rise < megabytes and took < seconds
    assert_answer(server.post(EXAMPLE), out=EXAMPLE_OUT)


@pytest.fixture(scope="module", autouse=True)
def warm(server):
    """So that loading a library is not taken for a request's cost."""
    assert server.post(json.dumps(EXAMPLE).encode() + b" " * MB).status_code == 200


def empty(*shape):
    return {"dtype": "float32", "shape": shape, "data": []}


def as_json(**members):
    return json.dumps(members, separators=(",", ":")).encode()


def file(data=b"", **entries):
    header = as_json(
        **{name: {"dtype": "F32", "shape": s, "data_offsets": at} for name, (s, at) in entries.items()}
    )
    return len(header).to_bytes(8, "little") + header + data


def zeros(*shape):
    return {name: torch.zeros(shape, dtype=torch.float16) for name in "qkv"}


def send_until_answered(server, start, piece):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(start)
        sent = 0
        with contextlib.suppress(ConnectionError):
            while not select.select([connection], [], [], 0)[0]:
                assert sent < 400 * MB
                connection.sendall(piece)
                sent += len(piece)
        return read_answer(connection)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def chunked(path, first):
    return b"POST %b HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n%b" % (path.encode(), chunk(first))


def test_endless_json(server):
    with within(server, 700):
        answer = send_until_answered(server, chunked("/v1/attention", b'{"q": [0,'), chunk(b"0," * MB))
    assert_error(answer, 413, "too_large", str(2**28))


@pytest.mark.parametrize(
    "path", ["/v1/attention", "/v1/merge", "/v1/tensors", "/v1/caches", "/v1/caches/x/truncate"]
)
def test_an_endless_body(cramped, path):
    with within(cramped, 50):
        answer = send_until_answered(cramped, chunked(path, file()), chunk(bytes(MB)))
    assert_error(answer, 413, "too_large", "4000000")


def test_an_endless_import(pool):
    sound = pool.server.http.get(f"{pool.create().path}/export").content
    with within(pool.server, 50):
        answer = send_until_answered(pool.server, chunked("/v1/caches/import", sound), chunk(bytes(MB)))
    assert_error(answer, 400, "unreadable_body", "trailing")


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        (b"GET /", b"a"),
        (b"GET / HTTP/1.1\r\nx: ", b"a"),
        (b"GET / HTTP/1.1\r\n", b"x: y\r\n"),
        (chunked("/v1/attention", b"{") + b"0\r\n", b"x: y\r\n"),
    ],
    ids=["path", "value", "headers", "trailers"],
)
def test_an_endless_head(server, start, piece):
    with within(server, 100):
        answer = send_until_answered(server, start, piece * 10_000)
    assert_error(answer, 413, "too_large", "headers")


def test_an_endless_pipeline(server):
    """The caller reads its answers, but sends far faster."""
    with within(server, 100), socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        unsent, answers = memoryview(b"GET /v1/info HTTP/1.1\r\n\r\n" * 400_000), b""
        while answers.count(b"200 OK") < 200:
            readable, writable, _ = select.select([connection], [connection] if unsent else [], [])
            answers += connection.recv(MB) if readable else b""
            unsent = unsent[connection.send(unsent) :] if writable else unsent


@pytest.mark.parametrize("path", ["attention", "merge", "tensors", "caches", "caches/import"])
def test_a_gzip_bomb_of_many_members_stops_at_the_first(server, path):
    bomb = gzip.compress(bytes(MB)) * 1024
    with within(server, 50):
        declared = server.http.post(f"/v1/{path}", content=bomb, headers={"content-encoding": "gzip"})
        undeclared = server.http.post(f"/v1/{path}", content=bomb[:-1])
    assert_error(declared, 400, "unreadable_body", "header" if "import" in path else "goes on after its end")
    assert_error(undeclared, 400, "unreadable_body", "compressed")


LONG, HUGE = (tensor_ids.identify((rows, 1), "float32", b"") for rows in (2**20, 2**24))
REFUSED = {
    "a product that wraps to 0": (lambda: file(q=([2**32, 2**32], [0, 0])), 400, "not the size"),
    "a product that wraps to 4": (lambda: file(bytes(4), q=([2**62 + 1], [0, 4])), 400, "not the size"),
    "an overflow in JSON": (lambda: as_json(q=empty(2**32, 2**32)), 413, "2^56"),
    "overlapping offsets": (lambda: file(bytes(8), q=([2], [0, 8]), k=([2], [0, 8])), 400, "overlap"),
    "offsets past the end": (lambda: file(q=([2**38], [0, 2**40])), 400, "describes"),
    "a long header": (lambda: (17 * MB).to_bytes(8, "little") + b" " * 17 * MB, 413, "header"),
    "a deep header": (lambda: MB.to_bytes(8, "little") + b"[" * MB, 400, "header"),
    "many tensors": (lambda: file(**{str(n): ([0], [0, 0]) for n in range(1025)}), 413, "1025 tensors"),
    "deep lists": (lambda: b'{"q":%b%b}' % (b"[" * 2 * MB, b"]" * 2 * MB), 413, "32 levels"),
    "deep objects": (lambda: b'{"mask":' * MB + b"0" + b"}" * MB, 413, "32 levels"),
    "quotes": (lambda: b"NaN" + b'"' * 8 * MB, 400, "JSON"),
    "empty lists, cut short": (lambda: b'{"q":[' + b"[]," * 3 * MB, 400, "cut short"),
    "numbers, cut short": (lambda: b'{"q":[' + b"0.12345," * MB, 400, "ends early"),
    "objects for lengths": (lambda: b'{"q_lens":[%b0]}' % (b"{}," * MB), 413, "q_lens"),
    "many lengths": (lambda: b'{"q_lens":[%b0]}' % (b"0," * 5 * MB), 413, "q_lens"),
    "many lengths, as a tensor": (lambda: pack({"q_lens": torch.zeros(9 * MB).byte()}), 413, "q_lens"),
    "many empty sequences": (lambda: as_json(**dict.fromkeys("qkv", empty(MOST + 1, 1, 0, 1))), 413, "q has"),
    "a million caches": (lambda: as_json(**EXAMPLE, caches=list(map(str, range(10**6)))), 413, "65536"),
    "a long cache id": (lambda: as_json(**EXAMPLE, caches=["x" * 4 * MB]), 422, "caches"),
    "a long ref": (lambda: as_json(**EXAMPLE, refs={"bias_values": "0" * 4 * MB}), 422, "refs"),
    "huge probs of refs": (
        lambda: as_json(refs=dict.fromkeys("qkv", LONG), mask="t:0,0", return_probs=True),
        413,
        "probs",
    ),
    "huge work of refs": (lambda: as_json(refs=dict.fromkeys("qkv", HUGE)), 413, "flops"),
}
CODES = {400: "unreadable_body", 413: "too_large", 422: "invalid_request"}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(server, case):
    make, status, fragment = REFUSED[case]
    body = make()
    with within(server, 30 + 25 * len(body) / MB):
        response = server.post(body)
    assert_error(response, status, CODES[status], fragment)


@pytest.mark.parametrize("size", [1, 0])
@pytest.mark.parametrize("headers", [{}, BINARY])
def test_a_merge_of_no_parts_has_a_bounded_answer(server, size, headers):
    body = as_json(out=empty(0, 2**29, size), lse=empty(0, 2**29))
    with within(server, 30):
        response = server.http.post("/v1/merge", content=body, headers=headers)
    assert_error(response, 413, "too_large", "the answer")


def test_a_cache_gives_no_huge_answer(pool):
    wide = pool.create(kv_heads=1, head_dim=1, v_head_dim=512)
    long = pool.create(20_000, kv_heads=1, head_dim=1, v_head_dim=1)
    for cache, rows, probs in (wide, 2**21, "false"), (long, 20_000, "true"):
        body = pack({"q": zeros(rows, 1)["q"]}, caches=json.dumps([cache.id]), return_probs=probs)
        with within(pool.server, 50):
            assert_error(pool.server.post(body), 413, "too_large", "the answer")


def test_the_largest_cache_shape_costs_nothing_until_it_is_refused(pool):
    server = pool.server
    with within(server, 100):
        cache = pool.create(layers=1024, kv_heads=MOST, head_dim=1, v_head_dim=1)
        assert server.http.get(f"{cache.fork().path}/export").status_code == 200
    body = pack(zeros(1, MOST, 1, 1), caches=json.dumps([cache.id]), layer="1023")
    with within(server, 200):
        assert_error(server.post(body), 507, "cache_full")


def test_a_huge_keep(pool):
    cache = pool.create(3)
    for count, status, code in (500_000, 422, "invalid_request"), (10**6, 413, "too_large"):
        body = as_json(length=0, keep=list(range(count)))
        with within(pool.server, 250):
            assert_error(pool.server.http.post(f"{cache.path}/truncate", content=body), status, code)
    assert cache.try_get().json()["lengths"] == [3]


def test_the_most_empty_sequences(server):
    """Spelled out, their table would take 256 MiB in each process that it passes."""
    body = as_json(**dict.fromkeys("qkv", empty(MOST, 1, 0, 1)))
    with within(server, 200, seconds=60):
        assert tensors_of(server.post(body, headers=BINARY))["out"].shape == (MOST, 1, 0, 1)


@pytest.mark.parametrize("ragged", [False, True])
def test_very_many_sequences_get_the_right_answer(server, ragged):
    tensors = random_qkv(1, 3, heads=1, dim=4, batch=20_000)
    lengths = torch.arange(20_000) % 3 + 1 if ragged else torch.full([20_000], 3)
    out = server.attend(tensors | ({"kv_lens": lengths} if ragged else {}), mask="b")["out"]
    assert_near(out, expected(tensors, attn_mask=(torch.arange(3) < lengths[:, None])[:, None, None]))


def test_many_short_sequences_hold_up_nobody(server):
    """They have few flops, but no two are alike: a CPU takes each in a call of its own."""
    index = torch.arange(32 * 32)
    lengths = {"q_lens": index // 32 + 1, "kv_lens": index % 32 + 1}
    answer, others = server.post_later(pack(zeros(len(index), 1, 32, 1) | lengths, mask="g:1,1")), []
    while not answer.done():
        others.append(server.post(EXAMPLE).elapsed.total_seconds())
    assert answer.result().status_code == 200
    if not torch.cuda.is_available():
        assert max(others) < answer.result().elapsed.total_seconds() / 2


@pytest.mark.slow
def test_a_step_over_very_many_caches_can_be_repeated(pool):
    """The engine takes them a thousand at a time."""
    server, tiny = pool.server, {"kv_heads": 1, "head_dim": 1, "v_head_dim": 1}
    ids = [pool.create(ttl_seconds=60, **tiny).id for _ in range(1030)]
    new = {"q": zeros(1030, 1, 0, 1)["q"]} | dict.fromkeys("kv", torch.ones(1030, 1, 1, 1).half())

    def step(tensors):
        return server.post(pack(tensors, caches=json.dumps(ids), positions=json.dumps([0] * 1030)))

    for _ in range(2):
        assert step(new).status_code == 200
    other = new["v"].clone().index_fill_(0, torch.tensor(1029), 2)
    assert_error(step(new | {"v": other}), 409, "position_mismatch", lengths=[1] * 1030)
