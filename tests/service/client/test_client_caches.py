"""The client's caches, which stay right whatever happens to an answer."""

import asyncio
import functools
import io
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch

import attnd
from attnd.client import io_drivers
from tests.service import client_kit
from tests.service.client_kit import SHAPE, attention_of, tokens, url_of
from tests.service.harness import wait_until
from tests.service.proxy import Proxy, answer, cut_answer, lose_answer, relay, withhold_answer

client, connect, proxy = client_kit.client, client_kit.connect, client_kit.proxy


def test_a_cache_tracks_each_layer_and_is_deleted_at_the_end(client):
    prompt, step = tokens(5), tokens(1, seed=1)
    with client.create_cache(**SHAPE | {"dtype": torch.float32}, layers=2, ttl_seconds=50) as cache:
        assert (cache.layers, cache.v_head_dim, cache.dtype, cache.ttl_seconds) == (2, 8, "float32", 50)
        cache.append(*prompt[1:], layer=1)
        assert cache.attention(*step, layer=1, mask="causal") == attention_of(step[0], prompt, step)
        assert cache.attention(prompt[0], layer=1) == attention_of(prompt[0], prompt, step)
        cache.append(*(part[0].swapaxes(0, 1) for part in prompt[1:]), layout="thd")
        cache.append(*(part[0].T for part in step[1:]), layout="dsh")
        assert cache.attention(step[0]) == attention_of(step[0], prompt, step)
        for bad in {"layer": 2}, {"layer": -1}, {"mask": "?"}:
            with pytest.raises(attnd.InvalidRequest):
                cache.attention(*step, **bad)
        assert cache.lengths == [6, 6] == client.cache(cache.id).lengths
    with pytest.raises(attnd.CacheNotFound) as raised:
        cache.attention(*step)
    assert raised.value.ids == [cache.id]


def test_lists_take_the_caches_dtype_and_an_append_is_refused_in_its_own_terms(client):
    with client.create_cache(kv_heads=1, head_dim=1, dtype="float16") as cache:
        cache.append([[0], [0]], [[1], [9]])
        cache.truncate(1.0)
        out = cache.attention([[0]], [[0]], [[3]])
        assert out.dtype == np.float16 and out.tolist() == [[2]] and repr(cache.lengths) == "[2]"
        with pytest.raises(attnd.InvalidRequest, match=r"^k is float64, but cache"):
            cache.append(np.ones((1, 1)), np.ones((1, 1)))


def test_a_layout_counts_tokens_as_the_server_reads_it(client):
    q, k, v = tokens(3)
    with client.create_cache(**SHAPE) as cache:
        for layout in " bhsd", "null":
            cache.attention(q, k, v, layout=layout)
            cache.append(k, v, layout=layout)
        cache.append(k[0].swapaxes(0, 1), v[0].swapaxes(0, 1), layout="thd ")
        assert cache.lengths == [15] == cache.refresh()


def test_several_caches_in_one_call(client):
    prompts, steps = tokens(4, batch=2), tokens(1, seed=1, batch=2)
    with client.create_caches(2, **SHAPE) as group:
        caches = list(group)
        client.attention(*prompts, caches=caches, q_lens=np.array([4, 2]), mask="causal")
        packed = [part[:, :, 0] for part in steps]
        packed[1] = client.upload(packed[1])
        out = client.attention(*packed, caches=caches, layout="thd", q_lens=[1, 1])
        client.drop(packed[1])
        for index, length in enumerate((4, 2)):
            prompt, step = [part[index, :, :length] for part in prompts], [part[index] for part in steps]
            assert out[index, :, None] == attention_of(step[0], prompt, step)
        assert [cache.lengths for cache in caches] == [[5], [3]] == [cache.refresh() for cache in caches]
        with pytest.raises(attnd.InvalidRequest, match=r"twice|different"):
            client.attention(*steps, caches=[caches[0]] * 2)
    with pytest.raises(attnd.CacheNotFound):
        caches[1].refresh()


def test_fork_and_a_draft_tree(client):
    prompt, tree = tokens(3), tokens(3, seed=1)
    with client.create_cache(**SHAPE) as cache:
        cache.append(*prompt[1:])
        with cache.fork() as fork:
            fork.attention(
                *tree, mask_values=np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool), mask_span="new"
            )
            for keep in [5, 3], [3, 6]:
                with pytest.raises(attnd.InvalidRequest, match="keep holds"):
                    fork.truncate(3, keep)
            fork.truncate(3, keep=torch.tensor([3, 5]))
            assert fork.attention(tree[0]) == attention_of(
                tree[0], prompt, [part[:, :, ::2] for part in tree]
            )
        cache.truncate(9)
        assert cache.lengths == [3] and cache.attention(tree[0]) == attention_of(tree[0], prompt)


def test_another_handles_append_is_a_mismatch(client):
    with client.create_cache(**SHAPE) as cache:
        client.cache(cache.id).append(*tokens(2)[1:])
        with pytest.raises(attnd.PositionMismatch) as raised:
            cache.attention(*tokens(1))
        assert (raised.value.status, raised.value.lengths, cache.lengths) == (409, [2], [0])
        cache.refresh()
        cache.attention(*tokens(1))
        assert cache.lengths == [3]


def test_export_and_import_stream(client, tmp_path):
    step = tokens(20_000)  # several pieces
    with client.create_cache(**SHAPE) as cache:
        cache.append(*step[1:])
        cache.export(path := tmp_path / "cache.safetensors")
        cache.export(memory := io.BytesIO())
        assert memory.getvalue() == path.read_bytes()
        reading, writing = os.pipe()

        def export_to_pipe():
            with open(writing, "wb", buffering=0) as file:
                cache.export(file)

        threading.Thread(target=export_to_pipe).start()
        with open(reading, "rb") as pipe:
            for source in path, memory.getvalue(), pipe:
                with client.import_cache(source) as imported:
                    assert imported.lengths == [20_000]
                    assert imported.attention(step[0][:, :, :1]) == attention_of(step[0][:, :, :1], step)
    with pytest.raises(attnd.CacheNotFound):
        cache.export(path)
    assert os.listdir(tmp_path) == [path.name] and path.read_bytes() == memory.getvalue()
    with pytest.raises(attnd.UnreadableBody, match="cut short"):
        client.import_cache(memory.getvalue()[:-1])
    with pytest.raises(attnd.InvalidRequest, match="must be a path or a binary file"):
        client.import_cache(io.StringIO())


def test_a_broken_transfer_is_repeated_only_from_its_start(connect, proxy, tmp_path):
    client = connect(proxy.url)
    with client.create_cache(**SHAPE) as cache:
        cache.append(*tokens(9)[1:])
        proxy.faults.extend([cut_answer, relay, answer(503)])
        cache.export(path := tmp_path / "cache")
        with client.import_cache(path) as imported:
            assert imported.lengths == [9]
        proxy.faults.append(cut_answer)
        with pytest.raises(attnd.ConnectionFailed, match="in the middle"):
            cache.export(io.BytesIO())
        reading, writing = os.pipe()
        os.write(writing, path.read_bytes()), os.close(writing)
        proxy.faults.append(answer(503))
        with open(reading, "rb") as pipe, pytest.raises(attnd.Unavailable):
            client.import_cache(pipe)


@pytest.mark.parametrize("fault", [lose_answer, cut_answer])
def test_lost_answers_change_nothing_twice(connect, proxy, fault):
    first, second = tokens(4), tokens(1, seed=1)
    with connect(proxy.url).create_cache(**SHAPE) as cache:
        proxy.faults.extend([fault, fault])
        assert cache.attention(*first) == attention_of(first[0], first)
        proxy.faults.append(fault)
        cache.truncate(1, keep=[2, 3])
        assert cache.lengths == [3]
        kept = [part[:, :, [0, 2, 3]] for part in first]
        assert cache.attention(*second) == attention_of(second[0], kept, second)
        proxy.faults.append(fault)
        cache.truncate(3)
        assert cache.lengths == [3] == cache.refresh()
        proxy.faults.append(lose_answer)  # of the DELETE
    assert not proxy.faults


def test_after_a_call_that_raised_only_that_call_or_a_truncate_goes_on(connect, proxy):
    first, second, other = tokens(4), tokens(1, seed=1), tokens(1, seed=2)
    with connect(proxy.url, retries=0).create_cache(**SHAPE) as cache:

        def lose(call, *arguments):
            proxy.faults.append(cut_answer)
            with pytest.raises(attnd.ConnectionFailed):
                call(*arguments)

        lose(cache.attention, *first)
        assert cache.lengths == [0]
        with cache.fork() as fork:
            for each in cache, fork:
                with pytest.raises(attnd.PositionMismatch):
                    each.attention(*other)
        assert cache.attention(*first) == attention_of(first[0], first)
        lose(cache.attention, *other)
        cache.truncate(4)
        assert cache.attention(*second) == attention_of(second[0], first, second)
        lose(cache.truncate, 0, [4])
        with pytest.raises(attnd.PositionMismatch):
            cache.attention(*other)
        cache.truncate(0, [4])
        assert cache.attention(*other) == attention_of(other[0], second, other)


def test_a_step_that_timed_out_may_be_made_again(connect, proxy, server):
    step = tokens(2)
    with connect(url_of(server)).create_cache(**SHAPE) as cache:
        proxy.faults.append(withhold_answer)
        with pytest.raises(attnd.TimedOut, match=r"silent for 0\.05 s"):
            connect(proxy.url, timeout=0.05).attention(*step, caches=[cache])
        wait_until(lambda: "withheld" in proxy.seen)
        assert len(proxy.seen) == 2  # it was not retried
        assert cache.attention(*step) == attention_of(step[0], step)
        assert cache.lengths == [2] == cache.refresh()


@pytest.mark.parametrize("call", ["create_caches", "create_cache", "fork", "import_cache"])
@pytest.mark.parametrize("interrupt", [asyncio.CancelledError, KeyboardInterrupt])
def test_a_cancelled_call_leaves_no_cache(server, proxy, call, interrupt):
    """It is cancelled when the server has made a cache, whose id is still on its way."""
    kind = attnd.Client if interrupt is KeyboardInterrupt else attnd.AsyncClient

    def cancel_then_respond(handler):
        status, headers, body = handler.ask()
        time.sleep(0.1)
        cancel()
        time.sleep(0.1)
        handler.reply(status, headers | {"content-length": len(body)}, body)

    async def main():
        nonlocal cancel
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        cancel = lambda: loop.call_soon_threadsafe(task.cancel)  # noqa: E731
        await start(await client.cache(parent.id))

    def start(cache):
        proxy.faults.extend([relay, relay, cancel_then_respond][0 if call == "create_caches" else 2 :])
        return {
            "create_caches": lambda: client.create_caches(5, **SHAPE),
            "create_cache": lambda: client.create_cache(**SHAPE),
            "fork": cache.fork,
            "import_cache": lambda: client.import_cache(file.getvalue()),
        }[call]()

    cancel = functools.partial(signal.pthread_kill, threading.get_ident(), signal.SIGINT)
    with attnd.Client(url_of(server)).create_cache(**SHAPE) as parent:
        parent.export(file := io.BytesIO())
        before, client = server.metric("attnd_caches"), kind(proxy.url)
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(interrupt):
                asyncio.run(main()) if kind is attnd.AsyncClient else start(client.cache(parent.id))
        finally:
            signal.signal(signal.SIGINT, previous)
        assert not proxy.faults and server.metric("attnd_caches") == before


def test_a_silent_server_does_not_hold_up_a_cancellation(server, proxy, monkeypatch):
    before = server.metric("attnd_caches")
    monkeypatch.setattr(io_drivers, "GRACE_SECONDS", 0.2)
    proxy.faults.extend([relay, withhold_answer, withhold_answer])
    with pytest.raises(TimeoutError) as raised:
        asyncio.run(
            asyncio.wait_for(attnd.AsyncClient(proxy.url).create_caches(3, **SHAPE, ttl_seconds=1), 1)
        )
    assert ["may stay on the server" in note for note in raised.value.__cause__.__notes__] == [True, True]
    wait_until(lambda: server.metric("attnd_caches") <= before)


def test_a_cancelled_step_may_be_made_again(proxy):
    async def main():
        async with attnd.AsyncClient(proxy.url) as client, await client.create_cache(**SHAPE) as cache:
            proxy.faults.append(withhold_answer)
            task = asyncio.create_task(cache.attention(*step))
            await asyncio.to_thread(wait_until, lambda: "withheld" in proxy.seen)
            for rival in cache.attention(*step), cache.truncate(0):
                with pytest.raises(attnd.InvalidRequest, match="another call is changing layer 0"):
                    await rival
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await cache.attention(*step) == attention_of(step[0], step)
            assert cache.lengths == [2] == await cache.refresh()

    step = tokens(2)
    asyncio.run(main())


def test_a_failure_to_delete_hides_no_exception(connect, proxy):
    with pytest.raises(KeyError) as raised, connect(proxy.url, retries=0).create_cache(**SHAPE) as cache:
        proxy.faults.append(answer(503))
        raise KeyError
    assert "not deleted" in raised.value.__notes__[0]
    cache.delete()


def test_caches_are_made_all_or_none(connect, proxy):
    proxy.faults.extend([relay, relay, answer(507, b'{"error": "full", "code": "cache_full"}')])
    with pytest.raises(attnd.CacheFull):
        connect(proxy.url).create_caches(3, **SHAPE)
    assert len({seen.path for seen in proxy.seen[3:]}) == 2


def test_two_replicas_behind_a_proxy(connect, server, cramped):
    step, pair = tokens(3), tokens(3, batch=2)
    with Proxy(server, cramped) as proxy, connect(proxy.url) as client:
        with client.create_caches(2, **SHAPE) as group, client.create_cache(**SHAPE) as apart:
            first, second = group
            assert first.replica == second.replica != apart.replica == "cramped"
            assert client.attention(*pair, caches=[first, second]) == attention_of(pair[0], pair)
            with pytest.raises(attnd.WrongReplica, match="create_caches"):
                client.attention(*pair, caches=[first, apart])
            first.export(file := io.BytesIO())
            with client.import_cache(file.getvalue(), replica=apart.replica) as moved:
                client.attention(*pair, caches=[moved, apart])
                assert (moved.lengths, apart.lengths) == ([6], [3])

        k, v = client.upload(step[1]), client.upload(step[2])  # one on each
        for sent in 4, 2:  # each replica misses one, once
            before = len(proxy.seen)
            for _ in range(2):
                assert client.attention(step[0], k, v) == attention_of(step[0], step)
            assert len(proxy.seen) - before == sent
        for replica in proxy.ports:
            client.drop(k, replica=replica), client.drop(v, replica=replica)
