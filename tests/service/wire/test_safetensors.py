"""safetensors bodies and answers, against the real library."""

import json
import time

import pytest
import torch

from tests.service.harness import (
    EXAMPLE,
    EXAMPLE_OUT,
    assert_answer,
    assert_error,
    assert_near,
    expected,
    pack,
    random_qkv,
    tensors_of,
)

QKV = {name: torch.tensor(EXAMPLE[name], dtype=torch.float32) for name in "qkv"}


def rewritten(body, change=lambda header: None, padding=0):
    length = int.from_bytes(body[:8], "little")
    header = json.loads(body[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 16 + padding)
    return len(text).to_bytes(8, "little") + text + body[8 + length :]


def test_all_three_outputs(server):
    tensors = random_qkv(3, 7, heads=1, dim=5, dtype=torch.float16)
    answer = server.attend(tensors, return_lse=True, return_probs=True)
    scores = tensors["q"].double() @ tensors["k"].double().mT / 5**0.5
    assert [answer[name].dtype for name in ("out", "lse", "probs")] == [torch.float16, *[torch.float32] * 2]
    assert_near(answer["out"], expected(tensors))
    torch.testing.assert_close(answer["lse"].double(), scores.logsumexp(-1), atol=2e-3, rtol=0)
    torch.testing.assert_close(answer["probs"].double(), scores.softmax(-1), atol=2e-3, rtol=0)


def test_options_in_the_metadata_yield_to_the_query_string(server):
    tensors = random_qkv(6)
    body = pack(tensors, format="pt", mask='{"type": "causal"}', scale="0.5", return_lse="True")
    answer = tensors_of(server.post(body))
    assert answer.keys() == {"out", "lse"}
    assert_near(answer["out"], expected(tensors, is_causal=True, scale=0.5))

    answer = tensors_of(server.post(body, params={"mask": "n", "return_lse": "false"}))
    assert answer.keys() == {"out"}
    assert_near(answer["out"], expected(tensors, scale=0.5))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8])
def test_lengths_as_tensors(server, dtype):
    tensors = random_qkv(4, 6, batch=2)
    lengths = {"q_lens": torch.tensor([4, 1], dtype=dtype), "kv_lens": torch.tensor([2, 6], dtype=dtype)}
    out = server.attend(tensors | lengths)["out"]
    assert torch.equal(out, server.attend(tensors, q_lens="[4,1]", kv_lens="[2, 6]")["out"])
    assert_near(out[:1], expected({"q": tensors["q"][:1], **{n: tensors[n][:1, :, :2] for n in "kv"}}))
    assert not out[1, :, 1:].any()


@pytest.mark.parametrize("length", [9, 600], ids=["small", "large"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_mask_values(server, dtype, length):
    tensors = random_qkv(length)
    visible = (torch.rand(length, length) < 0.5) | torch.eye(length, dtype=torch.bool)
    out = server.attend(tensors | {"mask_values": visible.to(dtype)})["out"]
    assert_near(out, expected(tensors, attn_mask=visible))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_alignment_changes_no_bit(server, dtype):
    tensors = random_qkv(33, dtype=dtype)
    outs = [tensors_of(server.post(rewritten(pack(tensors), padding=n)))["out"] for n in (0, 1, 2, 7, 8)]
    assert_near(outs[0], expected(tensors))
    assert all(torch.equal(out, outs[0]) for out in outs)


def test_a_body_that_trickles_in_lands_unaligned(server):
    body = rewritten(pack(random_qkv(33)), padding=3)

    def pieces():
        yield body[:2]
        time.sleep(0.1)
        yield body[2:]

    assert tensors_of(server.post(pieces()))["out"].equal(tensors_of(server.post(body))["out"])


def test_layouts_come_back_as_they_went(server):
    tensors = random_qkv(5, 9, batch=3, dtype=torch.float16)
    sent = {"q": tensors["q"].transpose(1, 2), "k": tensors["k"].transpose(1, 2), "v": tensors["v"].mT}
    assert_near(server.attend(sent, layout="bshd", v_layout="bhds")["out"].transpose(1, 2), expected(tensors))


@pytest.mark.parametrize(("batch", "sq", "sk"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_tensors(server, batch, sq, sk):
    out = server.attend(random_qkv(sq, sk, batch=batch))["out"]
    assert torch.equal(out, torch.zeros(batch, 2, sq, 64))


def test_many_sequences(server):
    tensors = random_qkv(1, heads=1, dim=1, batch=70_000)
    assert_near(server.attend(tensors)["out"], tensors["v"].double())


def test_a_chunked_body_of_many_pieces(server):
    tensors = random_qkv(1000, heads=8)
    body = pack(tensors)
    response = server.post(body[start : start + 100_000] for start in range(0, len(body), 100_000))
    assert "content-length" not in response.request.headers
    assert_near(tensors_of(response)["out"], expected(tensors))


def test_accept_picks_json(server):
    assert_answer(server.post(pack(QKV, mask="t"), headers={"accept": "application/json"}), out=EXAMPLE_OUT)


@pytest.mark.parametrize(
    ("body", "fragment"),
    [
        (pack(QKV)[:-1], "47 came"),
        (pack(QKV) + b"\0", "49 came"),
        (pack(QKV)[:30], "claims"),
        (bytes(8), "not JSON"),
        (b"\2" + bytes(7) + b"[]", "JSON object"),
        (rewritten(pack(QKV), lambda h: h["q"].update(data_offsets=h["k"]["data_offsets"])), "overlap"),
        (rewritten(pack(QKV), lambda h: h["q"].update(data_offsets=[-16, 0])), "data_offsets"),
        (rewritten(pack(QKV), lambda h: h["q"].update(shape=[2, 3])), "not the size"),
        (rewritten(pack(QKV), lambda h: h["q"].update(shape=[2**62 + 1, 4])), "not the size"),
        (rewritten(pack(QKV), lambda h: h["q"].update(shape=[2.0, 2])), "shape"),
        (rewritten(pack(QKV), lambda h: h["q"].pop("dtype")), "dtype"),
        (rewritten(pack(QKV), lambda h: h.update(__metadata__={"scale": 1})), "strings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken_files(server, body, fragment):
    assert_error(server.post(body), 400, "unreadable_body", fragment)


@pytest.mark.parametrize(
    ("extra", "metadata", "fragment"),
    [
        ({"query": QKV["q"]}, {}, "use q"),
        ({}, {"is_causal": "true"}, "use mask"),
        ({}, {"bias_values": "[0,1]"}, "is a tensor"),
        ({"scale": torch.ones(1)}, {}, "is an option"),
        ({"q_lens": torch.ones(1)}, {}, "integers on one axis"),
        ({"q_lens": torch.tensor([1])}, {"q_lens": "[1]"}, "both"),
        ({"kv_lens": torch.tensor([-1])}, {}, "kv_lens holds -1"),
        ({"mask_values": torch.tensor([0, 256])}, {}, "0 and 1"),
        ({"mask_values": torch.zeros(2)}, {}, "bias_values"),
        ({"q": QKV["q"].to(torch.float8_e4m3fn)}, {}, "F8_E4M3"),
        ({}, {"dtype": "float16"}, "q came as float32"),
    ],
)
def test_refused_files(server, extra, metadata, fragment):
    assert_error(server.post(pack(QKV | extra, **metadata)), 422, "invalid_request", fragment)
