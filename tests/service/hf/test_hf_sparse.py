"""Models whose masks or biases are no structured mask still send nothing of shape [sq, sk]."""

import numpy as np
import pytest
import torch
import transformers
from transformers import masking_utils

import attnd.hf
import attnd_kernels
from attnd.hf import sparse
from attnd.hf.attention import forward
from attnd.hf.masks import make_mask
from tests.service import transformers_kit
from tests.service.hf import architectures
from tests.service.transformers_kit import batch, cache_argument, generate, small, using

remote = transformers_kit.remote

LENGTHS = 40, 23, 31


def assert_as_eager(model, inputs, **options):
    rows = (
        options["decoder_input_ids"] >= 0 if "decoder_input_ids" in options else inputs["attention_mask"] > 0
    )
    wanted, came = (using(model, name)(**inputs, **options).logits for name in ("eager", "attnd"))
    rows = rows[:, -came.shape[1] :]
    torch.testing.assert_close(came[rows], wanted[rows], atol=2e-4, rtol=2e-4)


def carriers(remote):
    return {name for call in remote.sent for name in call} & {"mask_values", "bias_values", "key_ranges"}


def tiny(kind, class_name, **changes):
    config = architectures.shrink(transformers.AutoConfig.for_model(kind))
    config.get_text_config().update({"initializer_range": 0.4} | changes)
    return architectures.build(class_name, config, "eager")


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("has_images", [False, True])
def test_gemma_3_with_token_type_ids(remote, padding, has_images):
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    model = tiny("gemma3", "Gemma3ForConditionalGeneration", layer_types=layers)
    inputs = batch(padding, LENGTHS) | {"token_type_ids": torch.zeros(3, 40, dtype=torch.long)}
    inputs["token_type_ids"][:2, 20:27] = inputs["token_type_ids"][0, 30:33] = int(has_images)
    assert_as_eager(model, inputs)
    wanted = generate(using(model, "eager"), inputs, 3)
    assert generate(using(model, "attnd"), inputs, 3) == wanted
    with attnd.hf.ServerCache(model.config) as cache:
        assert generate(model, inputs, 3, **cache_argument(cache)) == wanted
    assert carriers(remote) == ({"key_ranges"} if has_images else set())
    assert all(call["key_ranges"] == (3, 1, 40, 1, 2) for call in remote.sent if "key_ranges" in call)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("logits_to_keep", [0, 1, 5])
def test_gemma_4s_shared_layers(remote, padding, logits_to_keep):
    model = small("gemma4_text")
    with torch.inference_mode(padding == "left"):
        assert_as_eager(model, batch(padding, LENGTHS), logits_to_keep=logits_to_keep)
    assert [call["mask"] for call in remote.sent] == ["b:3,0", "b"] * 2 and not carriers(remote)


def test_a_change_to_some_rows_of_a_mask_shows_in_the_whole(remote):
    mask, eye = make_mask(batch_size=1, q_length=2, kv_length=2), torch.eye(2)[None, None]
    last = mask[:, :, 1:]
    last[..., 0] = torch.finfo(torch.float32).min
    for q, its_mask in (eye, mask), (eye[:, :, 1:], last):
        assert forward(remote.attention, torch.nn.Identity(), q, eye, eye, its_mask)[0][0, -1, 0, 1] == 1


def test_any_mask_of_a_few_runs_goes_as_ranges(monkeypatch):
    monkeypatch.setattr(sparse, "PIECE_PAIRS", 300)
    rng, sent = np.random.default_rng(0), []

    def attend(*tensors, **options):
        sent.append("key_ranges" in options)
        return attnd_kernels.attention(*tensors, **options)

    for runs in [1, 2, 3, 4, 9] * 4:
        edges = np.sort(rng.integers(0, 51, (2, 1, 7, 2 * runs)))
        visible = torch.from_numpy((edges[..., None] <= np.arange(50)).sum(3) % 2 == 1)
        q, k, v = (torch.from_numpy(rng.standard_normal((2, 2, n, 4))) for n in (7, 50, 50))
        function = masking_utils.and_masks(lambda b, h, i, j, visible=visible: visible[b, 0, i, j])
        lazy = make_mask(batch_size=2, q_length=7, kv_length=50, mask_function=function)
        wanted = attnd_kernels.attention(q, k, v, mask_values=visible).transpose(1, 2)
        for mask, first in (visible, 0), (lazy, 0), (lazy[:, :, 2:], 2):
            out, _ = forward(attend, torch.nn.Identity(), q[:, :, first:], k, v, mask)
            torch.testing.assert_close(out, wanted[:, first:])
            assert sent[-1] == (runs <= 4)
        assert not lazy.is_built()


@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("kind", ["t5", "umt5"])
def test_t5_sends_its_table(remote, kind, padding):
    model = small("t5") if kind == "t5" else tiny(kind, "UMT5ForConditionalGeneration")
    inputs = batch(padding, LENGTHS)
    assert_as_eager(model, inputs, decoder_input_ids=batch("none", LENGTHS)["input_ids"][:, :20])
    for options in {}, {"cache_implementation": "static", "disable_compile": True}:
        wanted = generate(using(model, "eager"), inputs, 3, **options)
        assert generate(using(model, "attnd"), inputs, 3, **options) == wanted
    assert {call.get("bias_values") for call in remote.sent} == {(32, 4), None}


@pytest.mark.parametrize("spans", [[(9, 40), (0, 34)], [(3, 36), (5, 30)], [(0, 40), (7, 8)]])
def test_t5_sends_its_table_where_removing_the_padding_would_move_the_keys(remote, spans):
    shown = torch.tensor([[start <= key < stop for key in range(40)] for start, stop in spans])
    inputs = {"input_ids": batch("none", LENGTHS)["input_ids"][:2], "attention_mask": shown.long()}
    wanted = using(small("t5"), "eager").encoder(**inputs).last_hidden_state
    came = using(small("t5"), "attnd").encoder(**inputs).last_hidden_state
    torch.testing.assert_close(came, wanted, atol=2e-4, rtol=2e-4)
    assert {(call["bias_values"], call["mask_values"]) for call in remote.sent} == {((32, 4), (2, 1, 1, 40))}


def test_a_position_bias_that_is_not_the_tables_is_sent_whole(remote):
    layer = using(small("t5"), "attnd").encoder.block[0].layer[0].SelfAttention
    hidden, bias = torch.randn(1, 9, 32), layer.compute_bias(9, 9)
    bias[0, 1, 4, 2] += 1
    came = layer(hidden, position_bias=bias)[0]
    using(small("t5"), "eager")
    torch.testing.assert_close(came, layer(hidden, position_bias=bias)[0], atol=2e-4, rtol=2e-4)
    assert remote.sent[0]["bias_values"] == (1, 4, 9, 9)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_deepseek_v3_2_sends_only_its_selected_keys(remote, padding):
    model = tiny("deepseek_v32", "DeepseekV32ForCausalLM", index_topk=6, index_n_heads=2, index_head_dim=16)
    inputs = batch(padding, LENGTHS)
    assert_as_eager(model, inputs)
    assert remote.sent[0]["key_indices"] == (3, 1, 40, 6)
    if padding != "right":
        assert generate(using(model, "attnd"), inputs, 3) == generate(using(model, "eager"), inputs, 3)
    assert not carriers(remote)


@pytest.mark.parametrize("form", ["lazy", "dense", "bias"])
def test_indices_count_padded_columns_and_each_key_once(remote, form):
    torch.manual_seed(0)
    real, indices = batch("left")["attention_mask"].bool(), torch.randint(-1, 12, (3, 11, 6))
    q, k, v = torch.randn(3, 3, 2, 11, 8)
    mask = make_mask(batch_size=3, q_length=11, kv_length=11, attention_mask=real)
    added = make_mask(batch_size=3, q_length=11, kv_length=11, attention_mask=real) + 0
    added = added + torch.randn(11, 11) * (form == "bias")
    listed = (indices[..., None] == torch.arange(11)).any(2)[:, None]
    wanted = attnd_kernels.attention(q, k, v, bias_values=added, mask_values=listed & (added > -1e30))
    layer, mask = torch.nn.Identity(), mask if form == "lazy" else added
    out = forward(remote.attention, layer, q, k, v, mask, indices=indices)[0].transpose(1, 2)
    rows = (listed & (added > -1e30)).any(3).expand(-1, 2, -1)
    torch.testing.assert_close(out[rows], wanted[rows])
    assert carriers(remote) == ({"bias_values"} if form == "bias" else set())
