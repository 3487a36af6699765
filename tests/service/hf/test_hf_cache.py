"""`generate` with the cache on the server, against eager attention with Transformers' own cache."""

import copy
import pickle

import pytest
import torch

import attnd
from tests.service import transformers_kit
from tests.service.transformers_kit import DECODERS, batch, cache_argument, generate, small, using

remote = transformers_kit.remote


@pytest.fixture(autouse=True)
def all_are_freed(server):
    """With no help from the collector of cycles."""
    before = server.metric("attnd_caches")
    yield
    assert server.metric("attnd_caches") <= before


def new_cache(model):
    from attnd.hf import EncoderDecoderServerCache, ServerCache

    config = using(model, "attnd").config
    return (EncoderDecoderServerCache if config.is_encoder_decoder else ServerCache)(config)


def assert_same_tokens(model, inputs, **options):
    wanted = generate(using(model, "eager"), inputs, **options)
    with new_cache(model) as cache:
        assert generate(model, inputs, **options, **cache_argument(cache)) == wanted


@pytest.mark.parametrize("kind", DECODERS)
def test_a_step_sends_one_token(remote, kind):
    model, inputs = small(kind), batch("left")
    wanted = generate(using(model, "eager"), inputs)
    with new_cache(model) as cache:
        assert generate(model, inputs, **cache_argument(cache)) == wanted
        assert cache.get_seq_length() == 16
        assert [each.refresh() for each in cache.caches] == [[16, 16], [11, 11], [14, 14]]  # no padding
    steps = remote.sent[2:]
    assert len(steps) == 2 * 5
    for step in steps:
        assert [step[name][step["layout"].index("s")] for name in "qkv"] == [1, 1, 1]
        assert not step.keys() & {"mask_values", "bias_values", "q_lens", "kv_lens"}


@pytest.mark.parametrize(
    ("kind", "padding"),
    [("llama", "right"), ("llama", "holes"), ("mistral", "holes"), ("llama4_text", "holes")],
)
def test_padding_among_the_tokens(remote, kind, padding):
    assert_same_tokens(small(kind), batch(padding))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "t5"])
def test_beam_search_forks(remote, server, kind):
    forks = server.metric("attnd_requests_total", route="/v1/caches/{id}/fork")
    assert_same_tokens(small(kind), batch("left", (7, 4)), num_beams=3, num_return_sequences=2)
    assert server.metric("attnd_requests_total", route="/v1/caches/{id}/fork") > forks


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_assisted_generation_crops(remote, server, kind):
    cuts = server.metric("attnd_requests_total", route="/v1/caches/{id}/truncate")
    tokens = torch.tensor([[5, 6, 7, 8, 9, 5, 6, 10, 11, 5, 6]])
    assert_same_tokens(small(kind), {"input_ids": tokens}, prompt_lookup_num_tokens=3)
    assert server.metric("attnd_requests_total", route="/v1/caches/{id}/truncate") > cuts


def test_the_encoders_keys_are_sent_once(remote):
    assert_same_tokens(small("t5"), batch("right"))
    steps = remote.sent[2 + 2 * 2 :]
    assert len(steps) == 2 * 2 * 5
    assert all(step["k"][step["layout"].index("s")] == 1 for step in steps[::2])
    assert not any("k" in step for step in steps[1::2])


def test_crop_copy_and_select(remote):
    model, inputs = small("mistral"), batch("left")
    wanted = using(model, "eager")(**inputs, output_attentions=True)

    def assert_rest_is_right(cache, rows):
        start, mask = cache.get_seq_length(), inputs["attention_mask"][rows]
        tokens = inputs["input_ids"][rows, start:]
        came = model(tokens, attention_mask=mask, output_attentions=True, **cache_argument(cache))
        real = mask[:, start:].bool()
        torch.testing.assert_close(came.logits[real], wanted.logits[rows, start:][real], atol=2e-4, rtol=2e-4)
        probs = (
            every.transpose(1, 2) for every in (came.attentions[1], wanted.attentions[1][rows, :, start:])
        )
        torch.testing.assert_close(*(every[real] for every in probs), atol=1e-4, rtol=1e-4)

    with new_cache(model) as cache:
        assert_rest_is_right(cache, [0, 1, 2])
        cache.crop(-8)  # into one sequence's padding
        assert [each.refresh()[0] for each in cache.caches] == [3, 0, 1]
        with copy.deepcopy(cache) as twin:
            twin.batch_select_indices(torch.tensor([2, 1]))
            twin.batch_repeat_interleave(2)
            assert_rest_is_right(twin, [2, 2, 1, 1])
        assert_rest_is_right(cache, [0, 1, 2])
        cache.crop(7)
        assert_rest_is_right(cache, [0, 1, 2])
        cache.reset()
        assert_rest_is_right(cache, [1])


def test_it_is_freed_with_its_last_reference(remote):
    cache = new_cache(model := small("llama"))
    model(**batch("none"), **cache_argument(cache))
    ids = [each.id for each in cache.caches]
    del cache
    assert len(ids) == 3
    for cache_id in ids:
        with pytest.raises(attnd.CacheNotFound):
            remote.cache(cache_id)


def test_a_cache_that_the_server_lost_is_not_built_upon(remote):
    model, inputs = small("llama"), batch("none")
    with new_cache(model) as cache:
        given = {"input_ids": inputs["input_ids"], **cache_argument(cache)}
        first = model(**given).logits
        remote.cache(cache.caches[1].id).delete()
        with pytest.raises(attnd.CacheNotFound):
            model(**given)
        with pytest.raises(attnd.CacheNotFound):
            model(**given)
        cache.reset()
        assert model(**given).logits.equal(first)


def test_what_it_cannot_do_is_refused(remote):
    from transformers import AutoConfig

    from attnd.hf import ServerCache

    model, inputs = small("llama"), batch("left")
    for config, words in [
        (using(small("t5"), "attnd").config, "use EncoderDecoderServerCache"),
        (using(small("mistral"), "eager").config, 'attn_implementation is "eager"'),
        (using(small("gemma2"), "in_process").config, "needs an attnd.Client"),
        (AutoConfig.for_model("falcon_h1"), "holds only keys and values"),
        (AutoConfig.for_model("mamba"), "no layer with keys and values"),
        (model, "pass model.config"),
    ]:
        with pytest.raises(attnd.InvalidRequest, match=words):
            ServerCache(config)
    with new_cache(model) as cache:
        model(**inputs, **cache_argument(cache))
        with pytest.raises(attnd.InvalidRequest, match="cannot be pickled"):
            pickle.dumps(cache)
        with pytest.raises(attnd.InvalidRequest, match="has 1 sequences, but the cache has 3"):
            model(inputs["input_ids"][:1], **cache_argument(cache))
        with pytest.raises(attnd.InvalidRequest, match="was padding when it came"):
            model(inputs["input_ids"], **cache_argument(cache))
        cache.reset()
        with pytest.raises(attnd.InvalidRequest, match='needs attn_implementation="attnd"'):
            using(model, "eager")(**inputs, **cache_argument(cache))


@pytest.mark.gpu
def test_a_model_on_the_gpu(remote):
    model = small("gemma2", max_position_embeddings=64).cuda()
    assert_same_tokens(model, {name: tensor.cuda() for name, tensor in batch("left").items()}, num_beams=2)
