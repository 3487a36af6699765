"""Both clients, and Transformers over them, while a server with a state folder restarts."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnd
from attnd.hf import ServerCache
from tests.hub import require_hub
from tests.service.tiers import Lasting
from tests.service.transformers_kit import batch, cache_argument, generate, small, using

SHAPE = {"kv_heads": 1, "head_dim": 1, "dtype": "float32"}


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    """It saves only when it stops, so a crash loses just what came after the last start."""
    with Lasting(tmp_path_factory.mktemp("state"), sync_seconds=1000) as running:
        yield running


def step(cache):
    """The values are 0, 1, 2 and so on, so their mean shows a lost or doubled append."""
    return cache.attention([[0]], [[0]], [cache.lengths])


def test_calls_on_a_cache_wait_out_a_restart_and_no_others_do(lasting):
    client, hasty = attnd.Client(lasting.url), attnd.Client(lasting.url, restart_seconds=1, retries=0)
    cache, awaited = (
        client.create_cache(**SHAPE),
        asyncio.run(attnd.AsyncClient(lasting.url).create_cache(**SHAPE)),
    )
    step(cache), asyncio.run(step(awaited))
    forked = cache.fork()
    with ThreadPoolExecutor() as threads:
        with pytest.raises(attnd.ConnectionFailed) as raised, hasty.create_cache(**SHAPE) as doomed:
            assert lasting.stop()[0] == 0
            calls = [threads.submit(step, cache), threads.submit(asyncio.run, step(awaited))]
            fork, began = threads.submit(forked.fork), time.monotonic()
            step(doomed)
        assert time.monotonic() - began >= 1 and "was not deleted" in raised.value.__notes__[0]
        with pytest.raises(attnd.ConnectionFailed):
            client.info(replica=cache.replica)
        lasting.start()
        assert [call.result().item() for call in calls] == [0.5, 0.5]
        assert fork.result().describe()["lengths"] == [1]


def test_a_recovered_cache_says_where_to_resume(lasting):
    client = attnd.Client(lasting.url)
    attnd.hf.register(client)
    model, inputs = using(small("mistral"), "attnd"), batch("left")
    cache, chat = client.create_cache(**SHAPE), ServerCache(model.config, windows=True)
    step(cache), step(cache)
    other = cache.fork()
    wanted = torch.tensor(generate(model, inputs, 9))
    generate(model, inputs, 3, **cache_argument(chat))
    lasting.restart()

    def turn(tokens):
        ids = wanted[:, :tokens]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, tokens - 11), value=1)
        return generate(model, {"input_ids": ids, "attention_mask": mask}, 3, **cache_argument(chat))

    step(cache), step(other), turn(14)
    lasting.server.engine().kill()
    with pytest.raises(attnd.CacheRecovered) as raised:
        step(cache)
    assert isinstance(raised.value, attnd.CacheNotFound)
    assert (raised.value.ids, raised.value.recovered) == ([cache.id], {cache.id: [2]})
    cache.truncate(5, recovered=True)
    assert (step(cache).item(), cache.lengths) == (1, [3])
    assert client.cache(other.id, recovered=True).lengths == [2]

    with pytest.raises(attnd.CacheRecovered):
        turn(17)
    assert chat.recover() == 13
    assert turn(17) == wanted.tolist()

    client.cache(chat.caches[0].id).delete()  # as a crash loses one that was never written
    assert chat.recover() == 0 and turn(17) == wanted.tolist()


def test_smollm2_chats_through_restarts_as_if_there_were_none(lasting):
    require_hub()
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    attnd.hf.register(attnd.Client(lasting.url))
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="attnd", dtype=torch.float32)

    def chat(between_turns):
        ids = torch.empty(1, 0, dtype=torch.long)
        with ServerCache(model.config) as cache:
            for turn, text in enumerate(
                ["My cat is called Pixel.", "Name a fruit.", "What is my cat called?"]
            ):
                if turn:
                    between_turns()
                prompt = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
                ids = torch.cat([ids, tokenizer(prompt, return_tensors="pt").input_ids], 1)
                inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                ids = torch.tensor(generate(model, inputs, 8, **cache_argument(cache)))
        return ids.tolist()

    assert chat(lasting.restart) == chat(lambda: None)


def test_restart_seconds_is_checked():
    with pytest.raises(attnd.InvalidRequest, match="restart_seconds is -1"):
        attnd.Client(restart_seconds=-1)
