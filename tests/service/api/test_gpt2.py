"""Every attention layer of a real GPT-2 forward pass, through the server."""

import pytest
import torch

from tests.activations import assert_matches
from tests.service import gpt2_activations
from tests.service.harness import pack, tensors_of


@pytest.fixture(scope="module")
def layers():
    loaded = gpt2_activations.load()
    lengths = {out.shape[1] for _, out in loaded}
    assert len(loaded) == 36 and len(lengths) == 3 and max(lengths) > 128
    return loaded


def test_float32_matches_the_model(server, layers):
    for tensors, wanted in layers:
        out = server.attend({n: t.float() for n, t in tensors.items()}, layout="hsd", mask="causal")["out"]
        assert out.dtype == torch.float32
        assert_matches(out, wanted)


def test_concurrent_float16_matches_the_model_in_shared_launches(server, info, layers, capsys):
    def batches():
        return [
            server.metric(f"attnd_batch_requests_{part}", backend=info["backend"])
            for part in ("sum", "count")
        ]

    rounds = 8
    bodies = [pack(tensors, layout="hsd", mask="causal") for tensors, _ in layers]
    before = batches()
    answers = [answer for _ in range(rounds) for answer in server.post_together(bodies)]
    requests, launches = (after - earlier for after, earlier in zip(batches(), before, strict=True))

    for answer, (_, wanted) in zip(answers, layers * rounds, strict=True):
        out = tensors_of(answer)["out"]
        assert out.dtype == torch.float16
        assert_matches(out, wanted)
    with capsys.disabled():
        print(f"\nGPT-2 in float16 on {info['backend']}: mean batch size {requests / max(launches, 1):.2f}")
    if torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0):
        assert info["backend"] == "hopper"
    assert requests == len(answers)
    assert requests / launches > 1
