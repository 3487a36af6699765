"""`ServerCache(windows=True)`, and models that leave their window to the cache."""

import copy

import pytest
import torch

import attnd
from attnd.hf import ServerCache, sequences
from tests.service import transformers_kit
from tests.service.hf.test_hf_cache import all_are_freed  # noqa: F401
from tests.service.hf.test_hf_rollback import assert_goes_on, step
from tests.service.transformers_kit import WINDOW, batch, cache_argument, generate, small, using

remote = transformers_kit.remote


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr(sequences, "ROLLBACK_TOKENS", 2)


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize("padding", ["none", "left", "holes"])
def test_it_generates_what_eager_attention_does(remote, little_room, kind, padding):
    wanted = generate(using(small(kind), "eager"), batch(padding), 8)
    model = using(small(kind), "attnd")
    with ServerCache(model.config, windows=True) as cache:
        assert generate(model, batch(padding), 8, **cache_argument(cache)) == wanted
        described = cache.caches[0].describe()
        assert described["starts"][0] == described["lengths"][0] - 1 - (WINDOW - 1 + 2)


def test_only_sliding_layers_drop_tokens_and_memory_stays_flat(remote):
    model, sizes = using(small("mistral"), "attnd"), []
    with ServerCache(model.config, windows=True) as cache:
        for _ in range(12):
            model(torch.ones(1, 128, dtype=torch.long), **cache_argument(cache))
            sizes.append(cache.caches[0].describe()["bytes"])
        assert len(set(sizes[2:])) == 1
    for kind, window in ("gemma2", [WINDOW + 127, None]), ("llama", None):
        with ServerCache(using(small(kind), "attnd").config, windows=True) as cache:
            step(small(kind), cache, batch("none"), 0, 3)
            assert cache.caches[0].window == window


def test_assisted_generation_rolls_back_within_the_room(remote):
    inputs = {"input_ids": torch.randint(3, 97, (1, 200), generator=torch.Generator().manual_seed(0))}
    wanted = generate(using(small("mistral"), "eager"), inputs, 12)
    model, assistant = using(small("mistral"), "attnd"), using(small("llama"), "eager")
    with ServerCache(model.config, windows=True) as cache:
        assert generate(model, inputs, 12, assistant_model=assistant, **cache_argument(cache)) == wanted
        assert min(cache.caches[0].describe()["starts"]) > 0


def test_a_copy_and_a_saved_cache_keep_the_window_and_a_crop_past_it_is_refused(
    remote, little_room, tmp_path
):
    model, inputs = using(small("gemma2"), "attnd"), batch("none")
    with ServerCache(model.config, windows=True) as cache:
        step(model, cache, inputs, 0, 8), step(model, cache, inputs, 8, 9)
        cache.save(tmp_path)
        with copy.deepcopy(cache) as fork, ServerCache.load(tmp_path, model.config) as loaded:
            for each in cache, fork, loaded:
                with pytest.raises(attnd.InvalidRequest, match="without windows=True"):
                    each.crop(5)
                each.crop(6)
                assert_goes_on(model, each, inputs, 6)
    with pytest.raises(attnd.InvalidRequest, match="windows is 32"):
        ServerCache(model.config, windows=32)


@pytest.mark.parametrize("windows", [False, True])
def test_moshi_leaves_its_window_to_the_cache(remote, little_room, windows):
    from transformers import DynamicCache

    model, inputs = small("moshi", sliding_window=WINDOW, ffn_dim=32), batch("left", (14, 12))

    def logits(implementation, cache):
        spans = (0, 3), (3, 4), (4, 5), (5, 6), (6, 7), (7, 10), (10, 11), (11, 14)
        ids, mask, run = inputs["input_ids"], inputs["attention_mask"], using(model, implementation)
        cache = cache()
        steps = [run(ids[:, a:b], attention_mask=mask[:, :b], **cache_argument(cache)) for a, b in spans]
        return torch.cat([each.logits for each in steps], 1)[:, 2:], cache

    wanted, _ = logits("eager", lambda: DynamicCache(config=model.config))
    came, cache = logits("attnd", lambda: ServerCache(model.config, windows=windows))
    cache.close()
    torch.testing.assert_close(came, wanted, atol=2e-4, rtol=2e-4)
