"""A `ServerCache` that starts with tokens which it did not compute."""

import copy

import pytest
import torch
from transformers import DynamicCache

import attnd
from attnd.hf import ServerCache, cache_layer
from tests.service import transformers_kit
from tests.service.hf.test_hf_cache import all_are_freed  # noqa: F401
from tests.service.hf.test_hf_rollback import assert_goes_on, step
from tests.service.transformers_kit import DECODERS, batch, small, using

remote = transformers_kit.remote


def filled_here(model, inputs, length):
    local = DynamicCache(config=model.config)
    step(using(model, "eager"), local, inputs, 0, length)
    using(model, "attnd")
    return local


@pytest.mark.parametrize("has_mask", [True, False])
@pytest.mark.parametrize("kind", DECODERS)
def test_from_a_dynamic_cache(remote, monkeypatch, kind, has_mask):
    monkeypatch.setattr(cache_layer, "UPLOAD_BYTES", 512)  # four tokens
    model, inputs = small(kind), batch("left", (11, 3, 9))
    local, mask = filled_here(model, inputs, 7), inputs["attention_mask"][:, :7] if has_mask else None
    with ServerCache.from_dynamic(local, model.config, attention_mask=mask, ttl_seconds=50) as cache:
        assert [each.refresh()[1] for each in cache.caches] == ([7, 0, 5] if has_mask else [7, 7, 7])
        assert cache.caches[0].ttl_seconds == 50
        assert_goes_on(model, cache, inputs, 7)
    assert local.get_seq_length() == 7


def test_a_crop_does_not_uncover_what_a_window_had_dropped(remote):
    model, inputs = small("mistral"), batch("none")
    with ServerCache.from_dynamic(filled_here(model, inputs, 7), model.config) as cache:
        assert_goes_on(model, cache, inputs, 7)
        with copy.deepcopy(cache) as twin, pytest.raises(attnd.InvalidRequest, match="at least 7"):
            twin.crop(-5)
        cache.crop(-4)
        assert_goes_on(model, cache, inputs, 7)


def test_a_dynamic_cache_that_does_not_fit(remote):
    model, inputs = small("llama"), batch("none")
    local, deeper = filled_here(model, inputs, 7), using(small("llama", num_hidden_layers=3), "attnd")
    for source, config, mask, words in [
        ([], model.config, None, "must be a DynamicCache"),
        (local, deeper.config, None, "cache has 2 layers, but config has 3"),
        (local, model.config, inputs["attention_mask"], r"attention_mask has shape \[3, 11\].*\[3, 7\]"),
    ]:
        with pytest.raises(attnd.InvalidRequest, match=words):
            ServerCache.from_dynamic(source, config, attention_mask=mask)
    with ServerCache.from_dynamic(local, model.config) as cache:
        with pytest.raises(attnd.InvalidRequest, match=r"kv_heads=4.*but the cache holds.*kv_heads=2"):
            step(using(small("llama", num_key_value_heads=4), "attnd"), cache, inputs, 7, 8)
        with torch.autocast("cpu"), pytest.raises(attnd.InvalidRequest, match=r"bfloat16.*holds.*float32"):
            step(model, cache, inputs, 7, 8)
        assert_goes_on(model, cache, inputs, 7)
    with ServerCache.from_dynamic(DynamicCache(), model.config) as cache:
        assert_goes_on(model, cache, inputs, 0)


def test_a_named_prompt_outlives_its_maker(remote):
    model, inputs = using(small("gemma2"), "attnd"), batch("none", (11,))
    with attnd.Client(remote.url) as other, ServerCache(model.config, other) as cache:
        step(model, cache, inputs, 0, 7)
        prompt = cache.publish("gemma/seven")
        with pytest.raises(attnd.NameTaken):
            cache.publish("gemma/seven")
        step(model, cache, inputs, 7, 9)
    with prompt:
        for copies in 1, 2:
            with ServerCache.from_name("gemma/seven", model.config) as cache:
                cache.batch_repeat_interleave(copies)
                assert_goes_on(model, cache, {name: it.repeat(copies, 1) for name, it in inputs.items()}, 7)
        assert prompt.refresh() == [7, 7]
    with pytest.raises(attnd.CacheNotFound, match="gemma/seven"):
        ServerCache.from_name("gemma/seven", model.config)


def test_what_is_no_prompt(remote):
    model = using(small("mistral"), "attnd")
    with ServerCache(model.config) as cache:
        with pytest.raises(attnd.InvalidRequest, match="has 0 sequences"):
            cache.publish("refused")
        step(model, cache, batch("left"), 0, 7)
        with pytest.raises(attnd.InvalidRequest, match="has 3 sequences"):
            cache.publish("refused")
        cache.batch_select_indices([1])
        with pytest.raises(attnd.InvalidRequest, match="has padding"):
            cache.publish("refused")
    cache = ServerCache.from_dynamic(filled_here(model, batch("none", (7,)), 7), model.config)
    with cache, pytest.raises(attnd.InvalidRequest, match="had dropped tokens"):
        cache.publish("refused")
    with pytest.raises(attnd.InvalidRequest, match="name is None"):
        ServerCache.from_name(None, model.config)
    for layers, words in (3, "has 3 layers, but config has 2"), (2, r"no whole prompt.*\[1, 0\]"):
        with remote.create_cache(layers=layers, kv_heads=2, head_dim=8, dtype="float32", name="odd") as odd:
            odd.append(torch.ones(2, 1, 8), torch.ones(2, 1, 8), layout="hsd")
            with pytest.raises(attnd.InvalidRequest, match=words):
                ServerCache.from_name("odd", model.config)
