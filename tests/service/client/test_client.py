"""The client's calls without caches, against a real server."""

import inspect
import pickle
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import attnd
import attnd_kernels
from attnd import AsyncClient, Client
from attnd.client.errors import BY_CODE
from attnd.client.options import Options
from attnd.errors import STATUS
from attnd.parsing.schemas import Options as ServerOptions
from tests.service import client_kit
from tests.service.client_kit import attention_of, tokens, url_of
from tests.service.harness import assert_near, expected, random_qkv

client, connect = client_kit.client, client_kit.connect


def test_it_is_loaded_on_first_use_and_imports_no_torch(server):
    program = f"""
import sys, attnd
assert "attnd.client" not in sys.modules and "numpy" not in sys.modules
print(attnd.Client("{url_of(server)}").attention([[1, 0]], [[1, 0]], [[3, 4]]).tolist())
assert not {{"torch", "fastapi", "pydantic", "attnd.api"}} & sys.modules.keys()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[[3.0, 4.0]]\n"


def test_it_keeps_up_with_the_server_and_with_its_twin():
    assert ServerOptions.model_fields.keys() - Options.__annotations__.keys() == {
        "return_lse",
        "return_probs",
    }
    assert BY_CODE.keys() == STATUS.keys() and len(set(BY_CODE.values())) == len(STATUS)
    assert attnd.__all__ == attnd.client.__all__ and set(attnd.__all__) <= set(dir(attnd))
    for blocking, twin in (Client, AsyncClient), (attnd.Cache, attnd.AsyncCache):
        names = [{name for name in dir(each) if name[0] != "_"} for each in (blocking, twin)]
        assert names[0] == names[1]
        assert all(inspect.iscoroutinefunction(getattr(twin, name)) for name in names[1] - {"lengths"})


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64"])
def test_what_goes_in_comes_out(client, dtype):
    tensors = random_qkv(5, 7, dim=8, dtype=getattr(torch, dtype))
    out = client.attention(**tensors)
    assert out.dtype == tensors["q"].dtype
    assert_near(out, expected(tensors))
    numpy_dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    array = client.attention(*(tensor.double().numpy().astype(numpy_dtype) for tensor in tensors.values()))
    assert type(array) is np.ndarray and array.dtype == numpy_dtype and array.flags.writeable
    assert np.array_equal(array.astype(np.float64), out.double().numpy())


def test_any_strides_and_byte_order(client):
    wide = torch.randn(1, 9, 2, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    q, k, v = (
        wide.transpose(1, 2)[..., ::2],
        wide[:, 2:, :1, 8:].transpose(1, 2),
        wide[:, :1, :1, :8].expand(1, 1, 7, 8),
    )
    assert client.attention(q, k, v).equal(client.attention(q.contiguous(), k.contiguous(), v.contiguous()))
    q, k, v = step = tokens(4)
    odd = np.asfortranarray(q), k[:, :, ::-1].astype(">f4"), v[:, :, ::-1]
    assert client.attention(*odd) == attention_of(q, step)
    assert client.attention(q[:, :, :0], k, v).shape == (1, 2, 0, 8)
    assert not client.attention(*map(torch.from_numpy, (q, k[:, :, :0], v[:, :, :0]))).any()


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "b:2,0", "bias": "alibi", "scale": np.float32(0.5), "softcap": 2, "return_lse": True},
        {"mask": {"type": "window", "left": 2**70, "right": None, "align": "top_left"}, "return_probs": True},
        {"mask": 2, "alibi_slopes": torch.tensor([0.5, 1]), "sink_logits": torch.tensor([1.0, -1])},
        {"mask_values": torch.eye(4, dtype=torch.int64), "return_lse": True, "return_probs": True},
        {"bias": {"type": "relative"}, "bias_values": torch.arange(16.0).view(8, 2), "mask": None},
        {"q_lens": torch.tensor([4, 1]), "kv_lens": (np.int64(2), 3), "layout": "bhsd", "return_lse": True},
        {"layout": "bshd", "v_layout": "bdhs"},
    ],
)
def test_options_mean_what_they_do_in_process(client, options):
    tensors = random_qkv(4, dim=2, batch=2)
    wanted = attnd_kernels.attention(**tensors, **options)
    torch.testing.assert_close(
        client.attention(**tensors, **options, timeout_ms=1e6), wanted, atol=1e-5, rtol=1e-5
    )


def test_nested_lists(client):
    out = client.attention(
        [[0]], [[0], [0]], [[1], [3]], mask_values=[[0, 1]], sink_logits=[0], dtype=np.float16
    )
    assert out.dtype == np.float16 and out.tolist() == [[1.5]]


def test_contiguous_tensors_are_not_copied(client):
    q, kv = np.ones((1, 1, 1, 64), np.float32), np.ones((1, 1, 1 << 15, 64), np.float32)  # 8 MiB
    client.info()  # the answers come on a connection that has been used
    for tensors, allowed in ((q, kv, kv), 0), ((kv, q, q), kv.nbytes):
        tracemalloc.start()
        try:
            out = client.attention(*tensors)
            assert tracemalloc.get_traced_memory()[1] < allowed + (1 << 20)
            assert np.allclose(out, 1)
            del out
            assert tracemalloc.get_traced_memory()[0] < 1 << 20  # nor is the answer held on to
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"is_causal": True}, 422, "is_causal.*use mask"),
        ({"attn_mask": torch.ones(4, 4)}, 422, "use mask_values"),
        ({"format": "pt"}, 422, "format"),
        ({"scale": float("nan")}, 422, "scale is NaN"),
        ({"mask": "b:"}, 422, "invalid mask value"),
        ({"v": None}, 422, "v is missing"),
        ({"mask": object()}, None, "mask holds a object"),
        ({"mask": torch.ones(4, 4).bool()}, None, "pass it as mask_values"),
        ({"bias": np.ones((4, 4))}, None, "pass it as bias_values"),
        ({"mask": "\ud800"}, None, "mask holds a lone surrogate"),
        ({"return_lse": "false"}, None, "return_lse is a str, but must be True or False"),
        ({"q": [torch.ones(2).bfloat16()]}, None, "q must be one tensor"),
        ({"q": "q"}, None, "q is a str"),
        ({"q": [[1], [1, 2]]}, None, "q is ragged"),
        ({"k": np.ones(2, complex)}, None, "k has dtype complex128"),
        ({"k": torch.ones(2, dtype=torch.float8_e5m2)}, None, "k has dtype torch.float8_e5m2"),
        ({"v": torch.ones(2, requires_grad=True)}, None, "v requires a gradient"),
        ({"v": torch.ones(2, device="meta")}, None, "v is on the meta device"),
        ({"caches": ["a.b"]}, None, r"client.cache\(id\)"),
        ({"replica": "a\r\nb: c"}, None, "one line of ASCII"),
    ],
)
def test_bad_input(server, changes, status, words):
    with pytest.raises(attnd.InvalidRequest, match=words) as raised:
        Client(url_of(server)).attention(**random_qkv(4, dim=2) | changes)
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, ValueError) and error.status == status
    assert not status or (error.code == "invalid_request" and error.request_id and error.replica)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"url": "localhost:8000"}, "must be like 'http://"),
        ({"url": "http://localhost:port"}, "url is not valid"),
        ({"url": "http://me:secret@localhost"}, "use api_key"),
        ({"api_key": b"key"}, "api_key is a bytes"),
        ({"url": "https://localhost", "ssl_context": False}, "must be a SSLContext"),
        ({"timeout": 0}, "timeout is 0"),
        ({"retries": -1}, "retries is -1"),
        ({"api_key": "a\nb"}, "one line of ASCII"),
        ({"headers": {"Content-Length": "1"}}, "sets that itself"),
    ],
)
def test_bad_settings(arguments, words):
    with pytest.raises(attnd.InvalidRequest, match=words):
        Client(**arguments)


def test_merge(client):
    q, k, v = random_qkv(3, 10, dim=8).values()
    outs, lses = zip(
        *(client.attention(q, k[:, :, at], v[:, :, at], return_lse=True) for at in np.s_[:4, 4:]), strict=True
    )
    whole = client.attention(q, k, v, return_lse=True)
    torch.testing.assert_close(client.merge(outs, lses), whole)
    torch.testing.assert_close(client.merge(client.upload(torch.stack(outs)), torch.stack(lses)), whole)
    with pytest.raises(attnd.InvalidRequest, match=r"out\[1\] is float32 in shape \[2, 3, 8\]"):
        client.merge([outs[0], outs[1][0]], lses)


def test_explain_and_info(client, info):
    wanted = {"mask": "b(1:0)", "bias": "alibi[1]", "y": 0, "x": 3, "area": 4, "picture": [".##.", "..##"]}
    assert client.explain("b:1,0", "a:1", sq=2, sk=4) == wanted
    assert client.explain({"type": "chunked", "size": 2}, sq=4, sk=4)["area"] == 6
    assert client.draw("b", sq=2, sk=4).startswith("<svg")
    assert client.info().items() >= info.items() and client.is_ready()
    with pytest.raises(attnd.WrongReplica):
        client.info(replica="elsewhere")


def test_a_resident_tensor_is_sent_again_after_a_404(client, server):
    tensors, bias = random_qkv(4, dim=8), torch.randn(4, 4, generator=torch.Generator().manual_seed(5))
    wanted = client.attention(**tensors, bias_values=bias)
    resident, q = client.upload(bias), client.upload(tensors.pop("q"))
    bias.zero_()
    for drops in 0, 1, 0:
        for _ in range(2 * drops):
            client.drop(resident)
        misses = server.metric("attnd_requests_total", route="/v1/attention", status="404")
        assert client.attention(q, **tensors, bias_values=resident).equal(wanted)
        assert server.metric("attnd_requests_total", route="/v1/attention", status="404") <= misses + drops
    client.drop(resident.id)
    with pytest.raises(attnd.InvalidRequest, match="resident is a Tensor"):
        client.drop(bias)
    with pytest.raises(attnd.InvalidRequest, match="refs is a list"):
        client.attention(q, **tensors, refs=[resident.id])
    with pytest.raises(attnd.RefNotFound) as raised:
        client.attention(q, **tensors, refs={"bias_values": resident.id})
    assert raised.value.ids == [resident.id]
    mask = client.upload(np.eye(4, dtype=np.int32))
    client.drop(mask)
    torch.testing.assert_close(client.attention(q, **tensors, mask_values=mask), tensors["v"])
    client.drop(q), client.drop(mask)


def random_sdpa_call(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    def normal(*shape):
        return torch.from_numpy(rng.standard_normal(shape)).to(dtype)

    def thinned(axes):
        return [pick(n, n, 1) for n in axes][pick(0, 0, rng.integers(len(axes) + 1)) :]

    dtype, sq, sk, dim = pick(torch.float32, torch.float64), pick(1, 3, 6), pick(1, 3, 7), pick(1, 4)
    lead, options = [pick(1, 2, 3) for _ in range(rng.integers(5))], {"scale": pick(None, 0.3, -1.0, 0.0)}
    leads = [thinned(lead) for _ in range(3)]
    if lead and rng.random() < 0.4:
        options["enable_gqa"] = True
        leads = [[*thinned(lead[:-1]), heads] for heads in (6, pick(1, 2, 3, 6), pick(1, 2, 3, 6))]
    tensors = normal(*leads[0], sq, dim), normal(*leads[1], sk, dim), normal(*leads[2], sk, pick(dim, 5))
    scores = torch.broadcast_shapes(leads[0], [*leads[1][:-1], 1] if "enable_gqa" in options else leads[1])
    values = normal(*thinned(scores), pick(sq, sq, 1), pick(sk, sk, 1))
    mask = pick(None, None, values > 0, values, values.masked_fill(values < 0, -torch.inf))
    if mask is not None and rng.random() < 0.3:
        mask = mask.expand(*scores, sq, sk)
    return tensors, options | {"attn_mask": mask, "is_causal": mask is None and rng.random() < 0.6}


def test_sdpa_is_pytorchs(server):
    rng, empty_rows, ranks = np.random.default_rng(0), 0, set()
    with Client(url_of(server)) as client:
        for _ in range(150):
            tensors, options = random_sdpa_call(rng)
            with sdpa_kernel(SDPBackend.MATH):
                wanted = F.scaled_dot_product_attention(*tensors, **options)
            came = client.scaled_dot_product_attention(*tensors, **options)
            torch.testing.assert_close(came, wanted, atol=2e-5, rtol=2e-5)
            empty_rows += bool((wanted == 0).all(-1).any())
            ranks.add(wanted.ndim)
    assert empty_rows > 10 and ranks == {2, 3, 4, 5, 6}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sdpa_follows_autocast(client, dtype):
    q, k, v, bias = torch.randn(4, 2, 8, 8, dtype=dtype, generator=torch.Generator().manual_seed(0))
    v = v.bfloat16() if dtype == torch.float32 else v  # as when only q and k are rotated in float32
    with torch.autocast("cpu", torch.bfloat16):
        theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
        ours = client.scaled_dot_product_attention(q, k, v, bias)
    torch.testing.assert_close(ours, theirs, atol=4 * torch.finfo(theirs.dtype).eps + 1e-12, rtol=0)


def test_sdpa_at_its_edges(client):
    sdpa, (q, k, v) = client.scaled_dot_product_attention, random_qkv(3, 5, dim=8).values()
    for mask in causal_lower_right(3, 5), causal_upper_left(3, 5):
        torch.testing.assert_close(sdpa(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask))
    both = F.scaled_dot_product_attention(q, k, v, torch.ones(3, 5).tril().bool() & (torch.arange(5) != 1))
    torch.testing.assert_close(sdpa(q, k, v, torch.arange(5) != 1, 0.0, True), both)
    array = sdpa(q.numpy(), k.numpy(), v.numpy(), np.arange(5) != 1, is_causal=True)
    torch.testing.assert_close(torch.from_numpy(array), both)
    for empty in np.s_[:0], np.s_[:, :0], np.s_[:, :, :0]:
        assert sdpa(q[empty], k[empty], v[empty]).shape == q[empty].shape
    assert sdpa(q, k[:, :, :0], v[:, :, :0]).equal(torch.zeros_like(q))
    learned = q.clone().requires_grad_()
    with torch.no_grad():
        assert sdpa(learned, k, v).equal(sdpa(q, k, v))
    for arguments, options, words in [
        ((q, k, v), {"dropout_p": 0.1}, "dropout_p is 0.1"),
        ((q, k, v), {"is_causal": "false"}, "is_causal is a str"),
        ((learned, k, v), {}, "query requires a gradient"),
        ((q[0, 0, 0], k, v), {}, "query has 1 axes"),
        ((q.repeat(1, 2, 1, 1), k, v), {}, "pass enable_gqa=True"),
        ((q[:, :1], k, v), {"enable_gqa": True}, "whole multiple"),
        ((q, k, v, torch.ones(3, 4)), {}, r"must broadcast to \[1, 2, 3, 5\]"),
        ((q, k, v, torch.ones(3, 5, dtype=torch.int64)), {}, "attn_mask is int64"),
    ]:
        with pytest.raises(attnd.InvalidRequest, match=words):
            sdpa(*arguments, **options)


@pytest.mark.gpu
def test_results_come_back_on_the_gpu(client):
    tensors = random_qkv(33, dtype=torch.bfloat16)
    q, k, v = (tensor.cuda().mT.contiguous().mT for tensor in tensors.values())
    mask = torch.ones(33, 33, dtype=torch.bool, device="cuda").tril().expand(1, 2, 33, 33)
    out, lse = client.attention(resident := client.upload(q), k, v, mask="t", return_lse=True)
    client.drop(resident)
    for result in out, client.scaled_dot_product_attention(q, k, v, mask), client.merge([out], [lse])[0]:
        assert result.device == lse.device == q.device and result.dtype == torch.bfloat16
        assert_near(result.cpu(), expected(tensors, is_causal=True))
