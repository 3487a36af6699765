"""A forward pass that fails leaves a `ServerCache` as it was before that pass."""

import contextlib

import pytest
import torch

import attnd
from tests.service import transformers_kit
from tests.service.hf.test_hf_cache import all_are_freed, new_cache  # noqa: F401
from tests.service.transformers_kit import batch, cache_argument, generate, small, using

remote = transformers_kit.remote


@contextlib.contextmanager
def failing(module, error=MemoryError):
    def fail(*_):
        raise error

    with module.register_forward_hook(fail), pytest.raises(error):
        yield


def step(model, cache, inputs, start, stop):
    tokens, mask = inputs["input_ids"][:, start:stop], inputs["attention_mask"][:, :stop]
    return model(tokens, attention_mask=mask, **cache_argument(cache)).logits


def assert_goes_on(model, cache, inputs, start):
    """The cache holds the first `start` tokens, and with the rest gives eager attention's logits."""
    assert cache.get_seq_length() == start
    wanted = using(model, "eager")(**inputs).logits[:, start:]
    came = step(using(model, "attnd"), cache, inputs, start, None)
    real = inputs["attention_mask"][:, start:].bool()
    torch.testing.assert_close(came[real], wanted[real], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("start", [0, 7])
@pytest.mark.parametrize(
    ("place", "error"),
    [("model.layers.0.mlp", MemoryError), ("model.layers.0", KeyboardInterrupt), ("lm_head", MemoryError)],
)
def test_a_failure_anywhere_in_the_model(remote, place, error, start):
    model, inputs = small("mistral"), batch("left")
    with new_cache(model) as cache:
        if start:
            step(model, cache, inputs, 0, start)
        with failing(model.get_submodule(place), error):
            step(model, cache, inputs | {"input_ids": inputs["input_ids"].flip(1)}, start, 9)
        assert [each.refresh() for each in cache.caches] == ([[7, 7], [2, 2], [5, 5]] if start else [])
        assert_goes_on(model, cache, inputs, start)


def test_generate_goes_on_from_the_tokens_so_far(remote):
    model, prompt = small("llama"), batch("none", (5,))
    wanted = generate(using(model, "eager"), prompt)

    def fail_at_the_third_token(*_):
        if cache.get_seq_length() == 7:
            raise MemoryError

    with new_cache(model) as cache:
        with model.model.layers[0].register_forward_hook(fail_at_the_third_token), pytest.raises(MemoryError):
            generate(model, prompt, **cache_argument(cache))
        assert cache.get_seq_length() == 6
        so_far = {"input_ids": torch.tensor(wanted)[:, :7]}
        assert generate(model, so_far, 4, **cache_argument(cache)) == wanted


def test_a_full_pool(remote, cramped):
    from attnd.hf import ServerCache

    model, inputs = using(small("llama"), "attnd"), batch("none", (140,))
    with attnd.Client(str(cramped.http.base_url)) as client, ServerCache(model.config, client) as cache:
        step(model, cache, inputs, 0, 120)
        with client.create_cache(kv_heads=2, head_dim=8, dtype="float32") as other:
            page = torch.zeros(2, 128, 8)
            with pytest.raises(attnd.CacheFull):
                for _ in range(100):
                    other.append(page, page, layout="hsd")
            other.truncate(other.lengths[0] - 128)  # room for the first layer's next page alone
            passed = []
            hook = model.model.layers[0].register_forward_hook(lambda *_: passed.append(0))
            with hook, pytest.raises(attnd.CacheFull):
                step(model, cache, inputs, 120, 140)
            assert passed == [0]
            assert cache.caches[0].refresh() == [120, 120]
        assert_goes_on(model, cache, inputs, 120)


def test_an_append_whose_answer_was_lost_with_the_connection(remote, monkeypatch):
    model, inputs = small("llama"), batch("none")
    attention = remote.attention

    def unreachable(*_):
        raise attnd.ConnectionFailed("no connection")

    def unanswered(*tensors, caches, **options):
        attention(*tensors, caches=[remote.cache(each.id) for each in caches], **options)
        unreachable()

    with new_cache(model) as cache:
        step(model, cache, inputs, 0, 5)
        with monkeypatch.context() as patch:
            patch.setattr(remote, "attention", unanswered)
            patch.setattr(attnd.Cache, "truncate", unreachable)
            with pytest.raises(attnd.ConnectionFailed):
                step(model, cache, inputs, 5, 7)
        assert remote.cache(cache.caches[0].id).lengths == [7, 5]
        assert_goes_on(model, cache, inputs, 5)


def test_an_encoder_and_a_decoder(remote):
    model, inputs, tokens = small("t5"), batch("right"), batch("none", (3, 3, 3))["input_ids"]
    wanted = using(model, "eager")(**inputs, decoder_input_ids=tokens).logits
    with new_cache(model) as cache:
        for place in range(3):
            given = inputs | {"decoder_input_ids": tokens[:, place, None]} | cache_argument(cache)
            with failing(model.decoder.block[0]):
                model(**given)
            torch.testing.assert_close(model(**given).logits[:, 0], wanted[:, place], atol=2e-4, rtol=2e-4)


def test_a_compiled_model(remote):
    model, inputs = small("llama"), batch("none")
    with new_cache(model) as cache:
        step(model, cache, inputs, 0, 5)
        with failing(model.lm_head):
            step(torch.compile(model, backend="eager"), cache, inputs, 5, 7)
        assert_goes_on(model, cache, inputs, 5)
