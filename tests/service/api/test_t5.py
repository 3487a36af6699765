"""Every self-attention layer of a real T5, through the server."""

import json

import pytest
import torch

from tests import t5_activations
from tests.activations import assert_matches


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_matches_the_model(server, stack, dtype):
    for layer in range(t5_activations.LAYERS):
        for tensors, options, wanted in t5_activations.calls(stack, layer, dtype):
            out = server.attend(tensors, **options | {"bias": json.dumps(options["bias"])})["out"]
            assert out.dtype == dtype
            assert_matches(out, wanted)
