"""KServe's own client and NVIDIA's perf_analyzer. `scripts/install-tools.sh --slow` installs them."""

import json
from pathlib import Path

import pytest
import torch

from tests.deploy.tools import output, tool
from tests.service.harness import assert_near, expected, random_qkv

pytestmark = pytest.mark.slow


def test_kserves_client_in_json_and_binary(server):
    tensors = random_qkv(3, 5, dim=8)
    text = json.dumps({name: tensor.tolist() for name, tensor in tensors.items()})
    script = Path(__file__).with_name("kserve_calls.py")
    came = json.loads(output(tool("kserve-python"), script, f"http://127.0.0.1:{server.port}", text))
    assert came["health"] == [True, True, True, False]
    wanted = server.attend(tensors, mask="t", return_lse=True)
    for form in "json", "binary":
        assert all(torch.tensor(came[form][name]).equal(wanted[name]) for name in ("out", "lse"))
    halves = {name: tensor.half() for name, tensor in tensors.items()}
    assert_near(torch.tensor(came["half"]["out"]).half(), expected(halves, is_causal=True))
    assert "invalid mask value: wrong" in came["error"]


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("attention_fp16", ""),
        ("attention_bf16", "--async --concurrency-range 4"),
        ("attention_fp32", "--shared-memory system --output-shared-memory-size 16384"),
    ],
)
def test_perf_analyzer(server, model, flags):
    def count():
        return server.metric("attnd_requests_total", route=f"/v2/models/{model}/infer", status="200")

    before, shapes = count(), [f"--shape={name}:1,2,64,32" for name in "qkv"]
    line = "-m", model, "-u", f"127.0.0.1:{server.port}", "--request-count", 20, *shapes, *flags.split()
    assert "Request count: 20" in output(tool("perf_analyzer"), *line)
    assert count() - before == 20
