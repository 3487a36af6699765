"""Every self-attention layer of a real T5, on every back end."""

import pytest

from tests import t5_activations
from tests.activations import assert_matches
from tests.kernels.targets import F16, F32, each_target


@each_target
@pytest.mark.parametrize("stack", ["encoder", "decoder"])
@pytest.mark.parametrize("layer", range(t5_activations.LAYERS))
def test_matches_the_model(target, stack, layer):
    dtypes = [dtype for dtype in target.dtypes if dtype in (F32, F16)]  # these hold the captured numbers
    for dtype in [dtypes[layer % 2]] if target.interpreted else dtypes:
        heads = 1 if target.interpreted else t5_activations.HEADS
        for tensors, options, wanted in t5_activations.calls(stack, layer, dtype, heads):
            assert_matches(target.attention(**tensors, **options), wanted)
