"""What the engine does with requests that wait for it."""

import json
import random

import pytest
import torch

from tests.service.harness import (
    EXAMPLE,
    EXAMPLE_OUT,
    assert_answer,
    assert_error,
    assert_near,
    expected,
    pack,
    random_qkv,
    tensors_of,
    wait_until,
)

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def band(sq, sk, left, right):
    distance = torch.arange(sk) - (torch.arange(sq)[:, None] + sk - sq)
    return (distance >= -left) & (distance <= right)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_waiting_requests_share_a_launch_and_keep_their_bits(server, dtype):
    masks = ["n", "t", "b", "b:17,0", "xt:40", "t:130,5"]
    bodies = [
        pack(
            random_qkv(1 + 13 * n, 300 - 11 * n, 1 + n % 3, dtype=dtype, seed=n),
            mask=masks[n % 6],
            return_lse="1",
        )
        for n in range(24)
    ]
    alone = [server.post(body) for body in bodies]
    launches = server.metric("attnd_batch_requests_count")
    with server.paused():
        together = server.pile_up(bodies)
    for first, second in zip(alone, together, strict=True):
        assert tensors_of(first).keys() == {"out", "lse"}
        assert first.content == second.result().content
    assert server.metric("attnd_batch_requests_count") - launches <= 3


def test_concurrent_callers_of_all_kinds_get_their_own_bits(server):
    bodies = [
        pack(
            random_qkv(5 + 9 * n, dim=(64, 128)[n % 2], dtype=[*DTYPES, torch.float64][n // 2 % 4], seed=n),
            mask="t",
        )
        for n in range(16)
    ]
    bodies += [json.dumps(EXAMPLE).encode(), json.dumps(EXAMPLE | {"mask": "bad"}).encode()]
    alone = {body: server.post(body) for body in bodies}
    assert [response.status_code for response in alone.values()] == [200] * 17 + [422]
    for body, future in [(body, server.post_later(body)) for body in bodies * 12]:
        assert future.result().content == alone[body].content


def test_nan_in_one_request_spoils_no_other(server):
    tensors = random_qkv(70, dtype=torch.float16)
    spoiled = pack({name: tensor * torch.nan for name, tensor in tensors.items()})
    with server.paused():
        futures = server.pile_up([spoiled, pack(tensors), spoiled])
    assert_near(tensors_of(futures[1].result())["out"], expected(tensors))
    assert [future.result().status_code for future in futures] == [200] * 3


def test_a_batch_is_bounded_in_bytes(server):
    padded = {name: torch.zeros(1, 1, 100_000, 64) for name in "qkv"}  # 102 MB with its answer
    body = pack(padded, q_lens="[1]", kv_lens="[1]")
    launches = server.metric("attnd_batch_requests_count")
    with server.paused():
        futures = server.pile_up([body] * 3)
        wait_until(lambda: server.metric("attnd_queue_bytes") > 3 * 102e6)
    assert [future.result().status_code for future in futures] == [200] * 3
    assert server.metric("attnd_batch_requests_count") - launches >= 2


def test_new_lengths_and_masks_cause_no_compile(server):
    compiles, choose = server.metric("attnd_kernel_compiles_total"), random.Random(0)
    for n in range(100):
        sk = choose.randint(1, 400)
        sq, left, right = choose.randint(1, sk), choose.randint(0, 300), choose.randint(0, 50)
        mask, visible = choose.choice(
            [("n", None), ("b", band(sq, sk, sk, 0)), (f"b:{left},{right}", band(sq, sk, left, right))]
        )
        tensors = random_qkv(
            sq, sk, choose.randint(1, 4), (64, 128)[n % 2], DTYPES[n % 3], choose.randint(1, 2), n
        )
        assert_near(server.attend(tensors, mask=mask)["out"], expected(tensors, attn_mask=visible))
    assert server.metric("attnd_kernel_compiles_total") == compiles


def test_expired_work_is_answered_at_once_and_never_launched(server):
    assert_answer(server.post(EXAMPLE | {"timeout_ms": 150_000}), out=EXAMPLE_OUT)
    launched = server.metric("attnd_batch_requests_sum")
    with server.paused():
        assert_error(server.post(EXAMPLE | {"timeout_ms": 50}), 504, "timed_out", "timeout_ms is 50")
        # The engine may still touch its memory, so it must not go to another request yet.
        assert server.metric("attnd_queue_requests") == 1
    server.wait_queued(0)
    assert server.metric("attnd_batch_requests_sum") == launched


def test_abandoned_work_is_never_launched(server):
    launched, left = (
        server.metric("attnd_batch_requests_sum"),
        server.metric("attnd_requests_total", status="499"),
    )
    with server.paused():
        with server.open_request(json.dumps(EXAMPLE).encode()):
            server.wait_queued(1)
        wait_until(lambda: server.metric("attnd_requests_total", status="499") == left + 1)
        (patient,) = server.pile_up([EXAMPLE])
    assert_answer(patient.result(), out=EXAMPLE_OUT)
    server.wait_queued(0)
    assert server.metric("attnd_batch_requests_sum") == launched + 1


def test_a_broken_upload_gives_its_memory_back(server):
    with server.open_request(b'{"q": [', declared=1_000_000):
        wait_until(lambda: server.metric("attnd_queue_bytes") >= 1_000_000)
    wait_until(lambda: server.metric("attnd_queue_bytes") == 0)
