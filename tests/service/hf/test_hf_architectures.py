"""Every installed architecture matches eager attention through attnd, or warns, or is refused.

`pytest -rP` on this file lists the outcome of each. A skipped one loaded with attnd and holds only layers
that call it, but could not run here: it needs other inputs or sizes, or another package.
"""

import resource
import warnings

import psutil
import pytest
import torch
import transformers

import attnd
from tests.service import transformers_kit
from tests.service.hf import architectures
from tests.service.transformers_kit import batch, cache_argument, generate

remote = transformers_kit.remote

CLASSES = architectures.model_classes()
KNOWN = {
    "llama": "matching, with a server cache too",
    "t5gemma": "matching, with a server cache too",
    "deepseek_v32": "matching, and a server cache is refused",
    "moshi": "matching, with a server cache too",
    "deberta-v2": "warned",
    "gpt_neo": "warned",
    "mamba": "warned",
}


@pytest.fixture(autouse=True)
def bounded_memory(remote):
    """A size that `shrink` does not know may ask for more memory than the machine has."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + (2 << 30), limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, limits)


def first_output(model, inputs):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)  # some models mask or sample at random
        outputs = torch.utils._pytree.tree_leaves(model(**inputs))
    out = next(out for out in outputs if torch.is_tensor(out) and out.is_floating_point())
    real = inputs.get("attention_mask")
    return out[real.bool()] if real is not None and out.shape[:2] == real.shape else out


def load(kind):
    """The eager model, attnd's, and attnd's warnings. They are on the meta device if they cannot be tiny."""
    name, failure = CLASSES[kind], None
    for resize in architectures.shrink, lambda config: config:
        try:
            config = resize(transformers.AutoConfig.for_model(kind))
            eager = architectures.build(name, config, "eager", "meta")
            device = "meta" if eager.num_parameters() > architectures.MOST_PARAMETERS else "cpu"
            eager = architectures.build(name, config, "eager", device)
        except Exception as error:
            failure = error
            continue
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours = architectures.build(name, config, "attnd", device)
        return eager, ours, [str(each.message) for each in caught if "attnd is not used" in str(each.message)]
    pytest.skip(f"not built, even with eager attention: {failure!r:.100}")


def with_server_cache(eager, ours):
    from attnd.hf import EncoderDecoderServerCache, ServerCache

    inputs = batch("none")
    try:
        wanted = generate(eager, inputs, 3)
    except Exception:
        return ""
    try:
        with (EncoderDecoderServerCache if ours.config.is_encoder_decoder else ServerCache)(
            ours.config
        ) as cache:
            assert generate(ours, inputs, 3, **cache_argument(cache)) == wanted
    except attnd.InvalidRequest:
        return ", and a server cache is refused"
    return ", with a server cache too"


def outcome_of(kind, remote):
    eager, ours, warned = load(kind)
    assert len(warned) <= 1
    try:
        assert eager.device.type == "cpu", "too large"
        inputs = architectures.inputs_for(eager)
        wanted = first_output(eager, inputs)
    except Exception as error:
        return "warned" if warned else pytest.skip(f"not run, even with eager attention: {error!r:.100}")
    try:
        came = first_output(ours, inputs)
    except attnd.InvalidRequest as error:
        return f"refused: {error}"
    size = float(wanted.nan_to_num(0, 0, 0).abs().max())
    torch.testing.assert_close(came, wanted, atol=2e-4 * size, rtol=0, equal_nan=True)
    if warned:
        assert not remote.sent or warned[0].endswith("there"), "it warns, but does call attnd"
        return "warned" + (", and the other layers match" if remote.sent else "")
    assert remote.sent, "it neither calls attnd nor warns"
    return "matching" + (with_server_cache(eager, ours) if ours.can_generate() else "")


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=() if k in KNOWN else pytest.mark.slow) for k in CLASSES]
)
def test_an_architecture_uses_attnd_or_says_that_it_does_not(remote, kind):
    outcome = outcome_of(kind, remote)
    print(f"{kind}: {outcome}")
    assert outcome == KNOWN.get(kind, outcome)
