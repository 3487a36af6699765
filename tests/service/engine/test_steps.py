"""Single steps, which a GPU's engine runs at once and in place. With no GPU, the interpreter stands in."""

import contextlib
import json

import pytest
import torch

import attnd
from attnd_kernels import reference
from attnd_kernels.spec.kv_layout import FP8
from tests.service.caches import Pool, Step, assert_intact
from tests.service.harness import (
    Server,
    assert_error,
    pack,
    python_path,
    random_qkv,
    read_answer,
    request,
    tensors_of,
)

SMALL = {"kv_heads": 1, "head_dim": 16, "v_head_dim": 16}


@pytest.fixture(scope="module")
def decoding(request):
    if torch.cuda.is_available():
        yield request.getfixturevalue("server")
        return
    with Server(PYTHONPATH=python_path("interpreted_engine")) as server:
        yield server


@pytest.fixture
def pool(decoding):
    with Pool(decoding) as pool:
        yield pool


def launches(server):
    return [server.metric(f"attnd_batch_requests_{name}", backend="decode") for name in ("count", "sum")]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("bhsd", {}),
        ("bshd", {"bias": "alibi", "return_lse": False}),
        ("shd", {"mask": "b:9,0,2", "softcap": 3}),
    ],
)
def test_steps_cross_a_page_and_leave_a_fork_alone(pool, layout, options):
    cache = pool.create(126, **SMALL)
    fork = cache.fork()
    for new in 1, 11, 1:
        Step([cache], [new], [min(new, 3)], layout=layout, **options).run(positions=cache.lengths)
    Step([cache], layout=layout, **options).run()
    assert_intact(cache, fork)


def test_unlike_steps_share_a_launch_and_keep_their_bits(pool):
    caches = [
        pool.create(tokens, **SMALL | {"kv_heads": heads}) for tokens, heads in ((0, 1), (128, 2), (40, 1))
    ]
    options = [{}, {"mask": "b:20,0", "scale": 0.5}, {"bias": "alibi"}]
    steps = [Step([cache], [1], layout="bhsd", **its) for cache, its in zip(caches, options, strict=True)]
    forks = [cache.fork() for cache in caches]
    before = launches(pool.server)
    with pool.server.paused():
        futures = pool.server.pile_up([step.body() for step in steps])
    together = [step.accept(future.result()) for step, future in zip(steps, futures, strict=True)]
    assert launches(pool.server) == [before[0] + 1, before[1] + 3]

    for step, fork, answer in zip(steps, forks, together, strict=True):
        alone = tensors_of(step.send(caches=[fork.id]))
        repeated = tensors_of(step.send(positions=[fork.lengths[0]]))  # which takes the long way
        for name, tensor in answer.items():
            assert torch.equal(tensor, alone[name])
            assert torch.equal(tensor, repeated[name])


def test_a_step_that_is_refused_or_late_changes_nothing(pool):
    cache = pool.create(128, **SMALL)
    step, used = Step([cache], [1], layout="bhsd"), pool.used()
    assert_error(step.send(positions=[5]), 409, "position_mismatch", lengths=[128])
    with pool.server.paused():
        assert_error(step.send(timeout_ms=20), 504, "timed_out")
    assert_intact(cache)
    assert pool.used() == used


def test_steps_on_one_cache_keep_their_order(pool):
    cache = pool.create(3, layers=2, **SMALL)
    steps = [Step([cache], [1], layout="bhsd", layer=layer) for layer in (0, 1, 0, 0, 1)]
    with pool.server.paused():
        futures = [pool.server.pile_up([step.body()])[0] for step in steps]
    for step, future in zip(steps, futures, strict=True):
        step.accept(future.result())
    assert_intact(cache)


def test_a_step_learns_the_size_of_its_answer(pool):
    cache = pool.create(5, **SMALL | {"v_head_dim": 32})
    Step([cache], layout="bhsd").run()
    Step([cache], [1], layout="bhsd").run()


def test_an_answer_of_one_number_with_its_axes_turned(pool):
    cache = pool.create(5, **SMALL | {"v_head_dim": 1})
    Step([cache], [1], layout="ds", group=1).run()


def test_a_long_append_runs_on_the_prefill_kernel(pool):
    cache = pool.create(100, **SMALL)
    before = launches(pool.server)
    Step([cache], [70], layout="bhsd").run()
    assert launches(pool.server) == before
    assert_intact(cache)


def paths(server):
    return {
        path: server.metric("attnd_engine_requests_total", path=path)
        for path in ("decode_fast_path", "general")
    }


@contextlib.contextmanager
def taking(server, path, requests=1):
    before = paths(server)
    yield
    assert paths(server) == before | {path: before[path] + requests}


@pytest.mark.parametrize("options", [{}, {"bias": "alibi", "mask": "b:9,0"}])
def test_a_plain_step_takes_the_fast_path(pool, options):
    cache = pool.create(127, **SMALL)
    Step([cache], [1], layout="bhsd", **options).run()  # which on a GPU may have to wait for a compile
    with taking(pool.server, "decode_fast_path", 3):
        Step([cache], [1], layout="bhsd", **options).run()  # onto a new page
        Step([cache], [1], layout="bhsd", **options).run(positions=cache.lengths, timeout_ms=60_000)
        Step([cache.fork()], [1], layout="bhsd", **options).run()  # onto a copy of a shared page
    assert_intact(cache)


def test_other_requests_take_the_general_path(pool):
    cache, other = pool.create(5, **SMALL), pool.create(5, **SMALL)
    step = Step([cache], [1], layout="bhsd")
    step.run()
    with taking(pool.server, "general", 3):
        tensors_of(step.send(positions=[5]))  # a retry
        Step([cache, other], [1, 1], layout="bhsd").run()
        pool.server.attend(random_qkv(4))


def test_a_worker_parses_a_repeated_step_once(pool):
    def lookups():
        return [pool.server.metric("attnd_template_lookups_total", result=each) for each in ("miss", "hit")]

    cache, before = pool.create(5, layers=2, **SMALL), lookups()
    with pool.server.connect() as connection:  # so that one worker gets them all
        for layer in 0, 1, 0, 1:
            step = Step([cache], [1], layout="bhsd", layer=layer, scale=0.123)
            connection.sendall(request(step.body()))
            step.accept(read_answer(connection))
    assert lookups() == [before[0] + 1, before[1] + 3]


def test_a_failure_to_prepare_the_fast_path_is_logged_once_and_harms_no_step(pool):
    if torch.cuda.is_available():
        pytest.skip("the fault is planted in the interpreted engine")
    cache = pool.create(5, **SMALL)
    with taking(pool.server, "general", 2):
        for _ in range(2):
            Step([cache], [1], layout="bhsd", scale=0.777).run()
    assert pool.server.log().count("cannot take the fast path") == 1


@pytest.mark.parametrize(
    "fields",
    [{"storage_dtype": FP8}, {"v_from_k": 16}, {"storage_dtype": FP8, "v_from_k": 16}],
    ids=["fp8", "latent", "both"],
)
def test_a_step_stores_what_an_append_does(decoding, fields):
    """Its retry is checked against PyTorch's quantisation, and takes the general path."""
    q, k, v = torch.randn(3, 129, 1, 24, generator=torch.Generator().manual_seed(0)).half()
    new = {"k": k} if "v_from_k" in fields else {"k": k, "v": v}
    options = {"layout": "shd", "mask": "b", "scale": 0.2} | ({} if "v" in new else {"v_from_k": 16})
    with attnd.Client(str(decoding.http.base_url)) as client:
        cache = client.create_cache(layers=1, kv_heads=1, head_dim=24, dtype="float16", **fields)
        cache.append(**{name: x[:125] for name, x in new.items()}, layout="shd")

        def step(position):
            tensors = {name: x[position : position + 2] for name, x in (new | {"q": q}).items()}
            body = pack(tensors, caches=json.dumps([cache.id]), positions=f"[{position}]")
            return tensors_of(decoding.post(body, params=options))["out"]

        step(125)  # which may have to compile its kernel
        with taking(decoding, "decode_fast_path", 1):
            out = step(127)
        with taking(decoding, "general", 1):
            assert torch.equal(step(127), out)
        cache.delete()
    wanted = reference.attention(q[127:], **new, **options)
    torch.testing.assert_close(out.double(), wanted, rtol=0, atol=0.05 if "storage_dtype" in fields else 2e-3)
