"""Options in the body and in the query string."""

import pytest

from tests.service.caches import plain
from tests.service.harness import EXAMPLE, EXAMPLE_OUT, assert_answer, assert_error


@pytest.mark.parametrize("mask", ["t", "1", "T(-1:0)", '"causal"', '{"type":"window","left":null,"right":0}'])
def test_the_query_string_wins(server, mask):
    assert_answer(server.post(EXAMPLE | {"mask": "n"}, params={"mask": mask}), out=EXAMPLE_OUT)


def test_every_kind_of_value_in_the_query_string(server):
    query = (
        "kv_lens=[1]&scale=.5&softcap=0&return_lse=True&return_probs=0&dtype=float64&layout=sd&mask=n&bias="
    )
    assert_answer(server.post(EXAMPLE, params=query), out=[[1, 2], [1, 2]], lse=[0.5, 0])


def test_whole_floats_are_integers_in_the_query_string_as_in_the_body(server):
    options = {"kv_lens": "[2.0]", "mask": '{"type":"window","left":1e1,"right":0.0}'}
    assert_answer(server.post(EXAMPLE | {"mask": "n"}, params=options), out=EXAMPLE_OUT)


def test_explain_reads_a_spec_as_attention_does(server):
    answer = server.http.get("/v1/explain", params={"mask": '"t"', "bias": '"a"', "sq": 1, "sk": 1}).json()
    assert (answer["mask"], answer["bias"]) == ("t(-1:0)", "alibi")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("is_causal", "use mask"),
        ("attn_mask", "mask_values"),
        ("window_size", "b:127,0"),
        ("query", "use q"),
        ("Q", "did you mean q?"),
        ("retrun_lse", "did you mean return_lse?"),
        ("zzz", "the names are q, k, v"),
        ("past_key_values", "use caches"),
        ("position", "did you mean positions?"),
    ],
)
def test_unknown_names_get_advice(server, name, advice):
    assert_error(server.post(EXAMPLE | {name: [[0.5] * 1000]}), 422, "invalid_request", name, advice)
    assert_error(server.post(EXAMPLE, params={name: "1"}), 422, "invalid_request", name, advice)


@pytest.mark.parametrize(
    ("options", "fragment"),
    [
        ({"q": None}, "q is missing"),
        ({"scale": "0.5"}, 'scale is "0.5", but must be a finite number'),
        ({"scale": True}, "scale is true"),
        ({"scale": [[0.5] * 1000]}, "scale is a list"),
        ({"softcap": -1}, "softcap is -1"),
        ({"dtype": "int8"}, 'dtype is "int8"'),
        ({"return_lse": "yes"}, "true or false"),
        ({"timeout_ms": 0}, "timeout_ms is 0"),
        ({"q_lens": 2}, "q_lens is 2"),
        ({"q_lens": [1.5]}, "q_lens holds 1.5"),
        ({"layout": 3}, "layout is 3"),
        ({"mask": True}, "invalid mask value: true"),
        ({"mask": 3}, "invalid mask value: 3"),
        ({"mask": [[1, 0], [1, 1]]}, "invalid mask value: "),
        ({"mask": [[1, 0], [1, 1]]}, "belongs in mask_values"),
        ({"bias": {"dtype": "float32", "shape": [1], "data": [0]}}, "belongs in bias_values"),
        ({"bias": "relative"}, '{"type":"relative"}'),
        ({"mask": "chunked"}, "are objects"),
        ({"mask_values": ["true", "false"]}, "may hold only true, false and integers"),
        ({"layer": 0}, "layer came, but means nothing without caches"),
        ({"positions": [0]}, "positions came"),
        ({"mask_span": "new"}, "mask_span came"),
        ({"caches": "a"}, 'caches is "a", but must be a list'),
        ({"caches": [1]}, "caches holds 1"),
        ({"caches": ["a", "a"]}, 'caches lists "a" twice'),
        ({"caches": ["a", "b"]}, "must list 1"),
        ({"caches": ["a"], "layer": -1}, "layer is -1"),
        ({"caches": ["a"], "positions": [0, 0]}, "positions lists 2 lengths, but must list 1"),
        ({"caches": ["a"], "mask_span": "all"}, 'mask_span is "all"'),
        ({"refs": ["a"]}, "must be an object of ids"),
        ({"refs": {"q": 1}}, "must be an object of ids"),
        ({"refs": {"q_lens": "a"}}, "refs names q_lens"),
        ({"refs": {"bias_value": "a"}}, "did you mean bias_values?"),
        ({"refs": {"q": "a"}}, "the q beside it has the id"),
        ({"scale\0": 2}, "is not a known name"),
        ({"mask": {"type": "causal", "align\0": "top_left"}}, "is not a known name"),
        ({"mask": "x" * 10_000}, "invalid mask value: xxx"),
        ({"mask": {"type": "window", "left": 1}}, "mask.right"),
        ({"mask": {"type": "causal", "left": 1}}, "left"),
        ({"mask": {"type": "chunked", "size": 0}}, "mask.size"),
        ({"bias": {"type": "relative"}}, "bias_values is missing"),
        ({"bias": {"type": "relative", "max_distance": 128.5}}, "bias.max_distance is 128.5"),
        ({"bias": {"type": "relative", "bidirectional": 1}}, "bias.bidirectional is 1"),
        ({"bias": {"type": "relative"}, "bias_values": [1, 2, 3, 4]}, "needs [buckets, 1]"),
        ({"bias": {"type": "relative"}, "bias_values": [[1], [2]]}, "needs at least 4"),
    ],
)
def test_bad_options(server, options, fragment):
    assert_error(server.post(EXAMPLE | options), 422, "invalid_request", fragment)


@pytest.mark.parametrize(
    ("query", "fragment"),
    [
        ("scale=0,5", 'scale is "0,5"'),
        ("scale=nan", "finite"),
        ("q_lens=1,1", "list of integers"),
        ("q_lens=[1", "list of integers"),
        ("q_lens=1&q_lens=2", "twice"),
        ("return_lse=maybe", "true or false"),
        ("return_lse", "return_lse"),
        ("is_causal", "use mask"),
        ("mask=%7B", "invalid mask value: {"),
        ("mask=%22%5Cud800%22", "invalid mask value: "),
        ('mask={"type":"chunked","size":1,"size":2}', '"size" appears twice in mask'),
        ('refs={"q":"a","q":"b"}', "twice"),
        ("caches=a.b", "list of cache ids"),
        ("q=[[1]]", "is a tensor"),
    ],
)
def test_bad_query_strings(server, query, fragment):
    assert_error(server.http.post(f"/v1/attention?{query}", json=EXAMPLE), 422, "invalid_request", fragment)


def test_an_id_that_is_half_a_character_is_only_unknown(server):
    for query in 'caches=["\\ud800"]', 'refs={"sink_logits":"\\ud800"}':
        response = server.http.post(f"/v1/attention?{query}", json=EXAMPLE)
        assert (response.status_code, response.json()["ids"]) == (404, ["\ud800"])


def test_cache_routes_read_their_fields_as_attention_does(server):
    body = '{"kv_heads": 2.0, "head_dim": 4, "dtype": "float16", "layers": null}'.encode("utf-16")
    cache = server.http.post("/v1/caches?head_dim=8&ttl_seconds=60.5", content=body).json()
    path = f"/v1/caches/{cache.pop('id')}"
    sizes = {"layers": 1, "kv_heads": 2, "head_dim": 8, "v_head_dim": 8}
    state = {"lengths": [0], "name": None, "bytes": 0, "idle_seconds": 0}
    assert cache == sizes | state | {"dtype": "float16", "ttl_seconds": 60.5} | plain("float16", 1)
    assert server.http.post(f"{path}/truncate?length={10**30}").json()["lengths"] == [0]
    for method, target, sent, status, fragment in [
        ("POST", "/v1/caches", b"", 400, "empty"),
        ("POST", "/v1/caches", b"[]", 400, "kv_heads"),
        ("POST", "/v1/caches", b'{"kv_heads": 1, "head_dim": 1}', 422, "dtype is missing"),
        ("POST", "/v1/caches?ttl_second=1", body, 422, "did you mean ttl_seconds?"),
        ("POST", "/v1/caches?layers=1025", body, 413, "at most 1024"),
        ("POST", "/v1/caches", b" " * (5 << 20), 413, "4194304 bytes"),
        ("POST", "/v1/caches/import?ttl_seconds=1", b"", 422, "the only one is name"),
        ("POST", f"{path}/fork", b'{"length": 1}', 422, "the only one is name"),
        ("POST", f"{path}/truncate", b'{"length": 2, "keep": [1]}', 422, "keep holds 1"),
        ("POST", f"{path}/truncate", b'{"length": 0, "keep": [%b1]}' % (b"1," * 99_999), 422, "ascending"),
        ("POST", f"{path}/truncate?keep=[{10**30}]", b'{"length": 0}', 422, "every layer holds"),
        ("GET", f"{path}/export?layer=0", b"", 422, "takes no options"),
        ("DELETE", f"{path}?force=1", b"", 422, "takes no options"),
    ]:
        response = server.http.request(method, target, content=sent)
        assert (response.status_code, fragment in response.json()["error"]) == (status, True), response.text
    assert server.http.delete(path).status_code == 204


@pytest.mark.parametrize(
    ("name", "called", "values", "uploaded", "used"),
    [
        ("k", "k", [[0.1, 0], [0, 1]], "bfloat16", "bfloat16"),
        ("k", "x", [[0.1, 0], [0, 1]], "bfloat16", "bfloat16"),
        ("bias_values", "bias_values", [0.1, 0], None, "float16"),
        ("bias_values", "bias_values", [0.1, 0], None, "float64"),
        ("bias_values", "x", [0.1, 0], "float16", None),
        ("mask_values", "mask_values", [1, 0], None, None),
        ("mask_values", "x", [True, True], None, None),
        ("mask_values", "mask_values", {"dtype": "int32", "shape": [2], "data": [0, 1]}, None, None),
        ("mask_values", "x", {"dtype": "int32", "shape": [2], "data": [0, 1]}, None, None),
    ],
)
def test_a_tensor_hashes_alike_when_uploaded_and_beside_its_ref(server, name, called, values, uploaded, used):
    ref = server.http.post("/v1/tensors", json={called: values, "dtype": uploaded}).json()["refs"][called]
    request = EXAMPLE | {"dtype": used, "refs": {name: ref}}
    resident = server.post(request | {name: None})
    assert resident.status_code == 200, resident.text
    assert server.http.delete(f"/v1/tensors/{ref}").status_code == 204
    assert server.post(request | {name: values}).json() == resident.json()
    assert server.http.delete(f"/v1/tensors/{ref}").status_code == 204
