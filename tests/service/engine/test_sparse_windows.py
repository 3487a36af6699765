"""Sparse masks over a cache with a window: refused just when they show a token that is not kept."""

import pytest
import torch

from attnd import Client, InvalidRequest
from attnd_kernels import reference
from tests.kernels.draws import MIXES, Draw
from tests.kernels.jobs import checked
from tests.service.client_kit import url_of

OLD, WINDOW, SINKS = 400, 150, 3


@pytest.mark.parametrize("names", MIXES, ids="+".join)
def test_a_step_is_right_or_names_the_window(server, names):
    outcomes = set()
    with Client(url_of(server)) as client:
        for seed in range(10):
            draw, latent = Draw(seed), {"v_from_k": 8} if seed % 2 else {}
            q, k, v = draw.qkv(torch.float32, heads=4, kv_heads=2, sq=3, sk=OLD + 3).values()
            v = None if latent else v
            options = {"mask": draw.choice(["b", "b:120,0,3", "b:149,0", "b:200,0"]), "scale": 0.2}
            request = {"q": q, "k": k} | (latent or {"v": v}) | options
            options |= draw.sparse(checked(request)[0], names)
            wanted, probs = reference.attention(**request | options, return_probs=True)
            is_refused = bool(probs[..., SINKS : OLD - WINDOW].any())
            outcomes.add(is_refused)

            def tokens(span, parts=(k, v)):
                return [part[:, :, span] for part in parts if part is not None]

            sizes = {"kv_heads": 2, "head_dim": 16, "dtype": "float32"} | latent
            with client.create_cache(**sizes, window=WINDOW, sink_tokens=SINKS) as cache:
                cache.append(*tokens(slice(OLD)))
                if is_refused:
                    with pytest.raises(InvalidRequest, match="window"):
                        cache.attention(q, *tokens(slice(OLD, None)), **options)
                else:
                    out = cache.attention(q, *tokens(slice(OLD, None)), **options)
                    torch.testing.assert_close(out.double(), wanted, atol=1e-5, rtol=0)
                assert cache.refresh() == [OLD if is_refused else OLD + 3]
    assert outcomes == {False, True}
