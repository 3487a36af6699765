"""Hybrid models: the attention layers are on the server, and the other state stays here."""

import copy

import pytest
import torch

import attnd
from attnd.hf import ServerCache
from tests.service import transformers_kit
from tests.service.hf.test_hf_cache import all_are_freed, assert_same_tokens, new_cache  # noqa: F401
from tests.service.hf.test_hf_rollback import assert_goes_on, failing, step
from tests.service.hf.test_hf_saving import KEPT
from tests.service.hf.test_hf_sources import filled_here
from tests.service.transformers_kit import batch, small, using

remote = transformers_kit.remote


@pytest.fixture(params=["qwen3_next", "lfm2"])
def model(request, remote):
    return using(small(request.param), "attnd")


def test_generate(model):
    assert_same_tokens(model, batch("left"))
    assert_same_tokens(model, batch("left", (7, 4)), num_beams=3, num_return_sequences=2)


def test_assisted_generation(model, server):
    cuts = server.metric("attnd_requests_total", route="/v1/caches/{id}/truncate")
    tokens = torch.tensor([[5, 6, 7, 8, 9, 5, 6, 10, 11, 5, 6]])
    assert_same_tokens(model, {"input_ids": tokens}, prompt_lookup_num_tokens=3)
    assert server.metric("attnd_requests_total", route="/v1/caches/{id}/truncate") > cuts


@pytest.mark.parametrize("start", [0, 7])
def test_a_failed_step_rolls_back_the_local_state_too(model, start):
    inputs = batch("left")
    with new_cache(model) as cache:
        if start:
            step(model, cache, inputs, 0, start)
        with failing(model.model.layers[2]):
            step(model, cache, inputs, start, 8)
        assert_goes_on(model, cache, inputs, start)


def test_copy_select_and_reset(model):
    inputs = batch("left")
    with new_cache(model) as cache:
        step(model, cache, inputs, 0, 7)
        assert [each.refresh() for each in cache.caches] == [[0, 7, 0, 7], [0, 2, 0, 2], [0, 5, 0, 5]]
        with copy.deepcopy(cache) as twin:
            twin.batch_select_indices([2, 1])
            twin.batch_repeat_interleave(2)
            assert_goes_on(model, twin, {name: it[[2, 2, 1, 1]] for name, it in inputs.items()}, 7)
        with pytest.raises(attnd.InvalidRequest, match="cannot be cropped"):
            cache.crop(-1)
        with pytest.raises(attnd.InvalidRequest, match="no named prompts"):
            cache.publish("hybrid")
        assert_goes_on(model, cache, inputs, 7)
        cache.reset()
        assert_goes_on(model, cache, batch("none", (5,)), 0)


def test_the_kept_folder_of_version_1_loads(remote):
    config = using(small("qwen3_next"), "attnd").config
    with ServerCache.load(KEPT.with_name("server-cache-v1-hybrid"), config) as cache:
        assert [int(cache.get_seq_length(index)) for index in range(4)] == [5, 5, 5, 5]
        for index in 0, 2:
            assert cache.has_previous_state(index)
            assert cache.layers[index].conv_states[0].tolist() == [[[index, 1, 2, 3]]]
            assert cache.layers[index].recurrent_states[0].tolist() == [[[[index, 9]]]]


def test_upload_save_and_load(model, tmp_path):
    inputs = batch("left")
    local = filled_here(model, inputs, 7)
    with ServerCache.from_dynamic(local, model.config) as cache:
        step(model, cache, inputs, 7, 8)
        cache.save(tmp_path)
    with ServerCache.load(tmp_path, model.config) as cache:
        assert_goes_on(model, cache, inputs, 8)
    assert_goes_on(model, local, inputs, 7)
    other = copy.deepcopy(model.config)
    other.layer_types = other.layer_types[::-1]
    with pytest.raises(attnd.InvalidRequest, match=r"layer 0 .* another kind"):
        ServerCache.load(tmp_path, other)
    with pytest.raises(attnd.InvalidRequest, match=r"layer 0 .* does not fit"):
        ServerCache.from_dynamic(local, other)
