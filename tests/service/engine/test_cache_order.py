"""Calls on caches that wait for the engine, share it, or fail inside it."""

import select
import time
from functools import partial

import pytest
import torch

from tests.service.caches import PAGE, Pool, Step, assert_intact, encode
from tests.service.faults import (
    BLOCKS,
    COMPILES_SLOWLY,
    FAILS_TO_COMPILE,
    NO_MEMORY_TO_PREPARE,
    NO_MEMORY_TO_RUN,
    RAISES,
    faulty_server,
)
from tests.service.harness import assert_error, assert_near, read_answer, tensors_of, wait_until


def test_calls_on_one_cache_apply_in_order(pool):
    cache = pool.create(126)
    first, second, third = (Step([cache], [new]) for new in (1, 200, 2))
    look = Step([cache])
    with pool.server.paused():
        futures = pool.server.line_up(
            partial(first.send, positions=[126]),
            partial(first.send, positions=[126]),
            look.send,
            second.send,
            cache.try_fork,
            partial(cache.try_truncate, 120, [125, 300]),
            partial(third.send, positions=[122]),
            cache.try_get,
            cache.try_delete,
            look.send,
        )
    answers = (future.result() for future in futures)
    first.accept(next(answers))
    first.check(next(answers))
    look.check(next(answers))
    second.accept(next(answers))
    fork = cache.fork(next(answers))
    cache.truncate(120, [125, 300], next(answers))
    third.accept(next(answers))
    cache.assert_described(next(answers))
    cache.delete(next(answers))
    assert_error(next(answers), 404, "cache_not_found", ids=[cache.id])
    assert_intact(fork)


def test_a_step_does_not_overtake_one_that_waits_for_another_cache(pool):
    a, b, c = (pool.create(127) for _ in range(3))
    steps = [
        Step([a], [300], return_probs=True),  # the size of its answer depends on the cache
        Step([a, b], [1, 1]),
        Step([c, b], [2, 2]),
        Step([c], [1]),
    ]
    with pool.server.paused():
        futures = pool.server.line_up(*(step.send for step in steps))
    for step, future in zip(steps, futures, strict=True):
        step.accept(future.result())
    assert_intact(a, b, c)


def test_of_rival_appends_at_one_position_one_wins(pool):
    cache = pool.create(127)
    steps = [Step([cache], [2]) for _ in range(8)]
    answers = pool.server.post_together([step.body(positions=[127]) for step in steps])
    (winner,) = [n for n, answer in enumerate(answers) if answer.is_success]
    steps[winner].accept(answers.pop(winner))
    for answer in answers:
        assert_error(answer, 409, "position_mismatch", lengths=[129])
    assert_intact(cache)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_steps_on_different_caches_share_a_launch_and_keep_their_bits(pool, dtype):
    server, masks = pool.server, ["causal", "b:100,0", "b:200,0,4"]
    caches = [pool.create(n**3 + 9 * n, kv_heads=1 + n % 2, dtype=dtype) for n in range(16)]
    steps = [Step([cache], [1 + n % 4 // 3], mask=masks[n % 3]) for n, cache in enumerate(caches)]
    alone = [step.send(caches=[step.caches[0].fork().id]) for step in steps]
    requests, launches = (server.metric(f"attnd_batch_requests_{part}") for part in ("sum", "count"))
    with server.paused():
        together = server.pile_up([step.body() for step in steps])
    for step, first, second in zip(steps, alone, together, strict=True):
        step.accept(second.result())
        assert first.content == second.result().content
    assert server.metric("attnd_batch_requests_sum") - requests == len(steps)
    assert server.metric("attnd_batch_requests_count") - launches <= 3


def test_steps_of_all_kinds_keep_their_bits_and_forks_their_tokens(pool):
    kinds = [{}, {"bias": "alibi"}, {"softcap": 3}, {"return_probs": True}]
    parents = [pool.create(300, dtype=dtype) for dtype in ("float16", "float32", "float64")]
    steps = [Step([parent.fork()], [new], **kind) for parent in parents for new in (1, 150) for kind in kinds]
    alone = [step.send(caches=[step.caches[0].fork().id]) for step in steps]
    with pool.server.paused():
        together = pool.server.pile_up([step.body() for step in steps])
    for step, first, second in zip(steps, alone, together, strict=True):
        step.accept(second.result())
        assert first.content == second.result().content
    assert_intact(*parents, *(step.caches[0] for step in steps))


def test_waiting_appends_do_not_share_the_last_pages(small_pool):
    caches = [small_pool.create() for _ in range(4)]
    steps = [Step([cache], [6 * PAGE], rows=[1]) for cache in caches]  # two fit
    with small_pool.server.paused():
        futures = small_pool.server.pile_up([step.body() for step in steps])
    assert sorted(future.result().status_code for future in futures) == [200, 200, 507, 507]
    for step, future in zip(steps, futures, strict=True):
        if future.result().is_success:
            step.accept(future.result())
    assert_intact(*caches)


def test_an_append_that_timed_out_never_happens(pool):
    cache = pool.create(127)
    step, used = Step([cache], [5]), pool.used()
    with pool.server.paused():
        assert_error(step.send(timeout_ms=50), 504, "timed_out")
    assert_intact(cache)
    assert pool.used() == used
    step.run(positions=[127])


def test_an_append_whose_caller_left_never_happens(pool):
    server, cache = pool.server, pool.create(127)
    left, following = server.metric("attnd_requests_total", status="499"), Step([cache], [1])
    with server.paused():
        with server.arriving(1):
            connection = server.open_request(Step([cache], [5]).body())
        connection.close()
        wait_until(lambda: server.metric("attnd_requests_total", status="499") == left + 1)
        (future,) = server.pile_up([following.body(positions=[127])])
    following.accept(future.result())
    assert_intact(cache)


def test_decoding_does_not_wait_for_a_long_prefill(pool, info):
    server = pool.server
    if info["device"] == "cpu":
        dtype, cached, rows, heads = "float32", 1 << 15, 1 << 10, 8
    else:
        dtype, cached, rows, heads = "bfloat16", 1 << 20, 1 << 15, 16
    long, short = pool.create(kv_heads=1, dtype=dtype), pool.create(dtype=dtype)
    # So that nothing waits for a compile.
    Step([long], [600], group=heads).run()
    Step([short], [200]).run()
    Step([short], [1]).run()
    k, v = (pool.random(cached + rows, 1, 64, dtype=long.shape.torch_dtype) for _ in "kv")
    q = 3 * pool.random(rows, heads, 64, dtype=k.dtype)
    long.truncate(0)
    options = {"caches": [long.id], "layout": "shd", "mask": "causal"}
    tensors_of(server.post(encode(q=q[:0], k=k[:cached], v=v[:cached], **options)))
    steps = [Step([short], [1]) for _ in range(4)]

    with server.paused():
        with server.arriving(1):
            prefill = server.open_request(encode(q=q, k=k[cached:], v=v[cached:], **options))
        (deleted,) = server.line_up(long.try_delete)
    with prefill:
        answers = [step.send() for step in steps]
        assert not select.select([prefill], [], [], 0)[0], "the prefill was answered first"
        out = tensors_of(read_answer(prefill))["out"]

    long.delete(deleted.result())
    for step, answer in zip(steps, answers, strict=True):
        step.accept(answer)
    some = torch.linspace(0, rows - 1, 9).long()
    visible = torch.arange(len(k)) <= cached + some[:, None]
    for head in (0, heads - 1):
        wanted = torch.nn.functional.scaled_dot_product_attention(
            q[some, head].double(), k[:, 0].double(), v[:, 0].double(), visible
        )
        assert_near(out[some, head], wanted)


# With faults injected by a step's scale


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    with faulty_server(folder) as running:
        yield running, folder


@pytest.fixture
def gate(faulty):
    """The folder in which a blocked engine says so, and is told to go on."""
    _, folder = faulty
    for name in ("entered", "release"):
        (folder / name).unlink(missing_ok=True)
    return folder


@pytest.fixture
def faulty_pool(faulty, gate):
    server, _ = faulty
    server.wait_ready()
    with Pool(server) as its_pool:
        yield its_pool
        (gate / "release").touch()
        server.wait_queued(0)


def faulty_step(caches, new, scale):
    step = Step(caches, new, scale=scale)
    step.q = [q / (8 * scale) for q in step.q]  # for scores of the usual size
    return step


def start_blocked(step, gate, **changes):
    future = step.server.post_later(step.body(**changes))
    wait_until((gate / "entered").exists)
    return future


@pytest.mark.parametrize(
    ("scale", "status", "code"),
    [
        (NO_MEMORY_TO_PREPARE, 429, "overloaded"),
        (NO_MEMORY_TO_RUN, 429, "overloaded"),
        (RAISES, 500, "engine_fault"),
        (FAILS_TO_COMPILE, 500, "engine_fault"),
    ],
)
def test_a_failed_append_changes_nothing_and_harms_no_other(faulty_pool, scale, status, code):
    server = faulty_pool.server
    before, first, second = (faulty_pool.create(PAGE - 1) for _ in range(3))
    after = first.fork()
    last = Step([second], [1])
    last.run()
    good = [Step([before], [2]), Step([after], [2]), Step([first], [1])]
    failing = faulty_step([first, second], [2, 2], scale)
    with server.paused() as engine:
        futures = server.line_up(good[0].send, failing.send, good[1].send, good[2].send)
    assert_error(futures.pop(1).result(), status, code)
    for step, future in zip(good, futures, strict=True):
        step.accept(future.result())
    last.check(last.send(positions=[PAGE - 1]))  # it is still the last append
    assert_intact(before, first, second, after)
    assert faulty_pool.used() // first.shape.page_bytes == 6
    assert server.engine() == engine


@pytest.mark.parametrize("dtype", ["float16", "float64"])  # a GPU server runs float64 on a side thread
def test_calls_behind_a_running_step(faulty_pool, gate, dtype):
    cache, heir = faulty_pool.create(120, dtype=dtype), faulty_pool.create(dtype=dtype)
    step, taking_over = faulty_step([cache], [20], BLOCKS), Step([heir], [300])
    running = start_blocked(step, gate)
    calls = cache.try_fork, partial(cache.try_truncate, 3, [130]), cache.try_delete
    forked, truncated, deleted = faulty_pool.server.line_up(*calls)
    took_over = faulty_pool.server.post_later(taking_over.body())
    (gate / "release").touch()
    step.accept(running.result())
    fork = cache.fork(forked.result())
    cache.truncate(3, [130], truncated.result())
    cache.delete(deleted.result())
    taking_over.accept(took_over.result())
    assert_intact(fork, heir)


def test_a_compile_delays_only_the_calls_on_its_caches(faulty_pool, gate):
    cache, other = faulty_pool.create(127), faulty_pool.create(127)
    slow, following = faulty_step([cache], [2], COMPILES_SLOWLY), Step([cache], [1])
    compiling = start_blocked(slow, gate)
    (waiting,) = faulty_pool.server.line_up(following.send)
    Step([other], [1]).run()
    assert not waiting.done()
    (gate / "release").touch()
    slow.accept(compiling.result())
    following.accept(waiting.result())
    assert_intact(cache, other)


def test_no_cache_expires_under_a_running_or_waiting_step(faulty_pool, gate):
    ttl = 1.5
    Step([faulty_pool.create()], [200]).run()  # so that no compile comes between
    used = faulty_pool.used()
    caches = [faulty_pool.create(ttl_seconds=ttl) for _ in range(2)]
    steps = [faulty_step(caches[:1], [200], BLOCKS), Step(caches[1:], [200])]
    futures = [start_blocked(steps[0], gate), *faulty_pool.server.line_up(steps[1].send)]
    time.sleep(ttl)
    (gate / "release").touch()
    for step, future in zip(steps, futures, strict=True):
        step.accept(future.result())
    wait_until(lambda: faulty_pool.used() == used)
    for cache in caches:
        cache.assert_gone()


def test_the_answer_tells_whether_an_append_outlived_its_timeout(faulty_pool, gate):
    cache = faulty_pool.create(127)
    step = faulty_step([cache], [5], BLOCKS)
    running = start_blocked(step, gate, timeout_ms=500)
    time.sleep(0.6)
    (gate / "release").touch()
    if running.result().is_success:
        step.accept(running.result())
    else:
        assert_error(running.result(), 504, "timed_out")
    assert_intact(cache)


def test_a_retry_is_safe_after_leaving_a_running_append(faulty_pool, gate):
    server, cache = faulty_pool.server, faulty_pool.create(127)
    step, left = faulty_step([cache], [5], BLOCKS), server.metric("attnd_requests_total", status="499")
    with server.open_request(step.body(positions=[127])):
        wait_until((gate / "entered").exists)
    wait_until(lambda: server.metric("attnd_requests_total", status="499") == left + 1)
    (gate / "release").touch()
    step.run(positions=[127])
    assert_intact(cache)


def test_a_restart_loses_all_that_was_kept(faulty_pool, gate):
    server = faulty_pool.server
    cache, idle = faulty_pool.create(200), faulty_pool.create(200)
    refs = faulty_pool.upload(sink_logits=torch.zeros(4))
    running = start_blocked(faulty_step([cache], [1], BLOCKS), gate)
    waiting = server.line_up(Step([cache], [1]).send, cache.try_fork)
    server.engine().kill()
    assert_error(running.result(), 500, "engine_fault")
    for future in waiting:
        assert_error(future.result(), 503, "unavailable")

    server.wait_ready()
    assert server.metric("attnd_cache_bytes") == server.metric("attnd_queue_bytes") == 0
    assert server.metric("attnd_cache_capacity_bytes") == faulty_pool.capacity
    cache.assert_gone()
    assert_error(Step([idle], [1]).send(), 404, "cache_not_found", ids=[idle.id])
    step = Step([faulty_pool.create(200)], [1])
    assert_error(step.send(refs=refs), 404, "ref_not_found", ids=list(refs.values()))
    step.run()
