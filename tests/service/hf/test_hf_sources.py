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
