"""Tests that download a pretrained model skip where there is no model hub."""

from functools import cache

import httpx
import pytest

PROBE = "openai-community/gpt2", "config.json"
PROBE_SECONDS = 5


def require_hub():
    if obstacle := _obstacle():
        pytest.skip(f"needs a model hub: {obstacle}")


@cache
def _obstacle():
    """Asks once, since `from_pretrained` would retry each file of each model."""
    import huggingface_hub as hub

    if hub.is_offline_mode():  # the models may have been downloaded before
        cached = isinstance(hub.try_to_load_from_cache(*PROBE), str)
        return None if cached else "HF_HUB_OFFLINE is set, and the models are not in the cache"
    url = hub.hf_hub_url(*PROBE)
    try:
        response = httpx.head(url, timeout=PROBE_SECONDS)
    except httpx.TransportError as error:
        return f"{url} gave {error!r}"
    return f"{url} gave status {response.status_code}" if response.is_error else None
