"""Options in the body and in the query string."""

import pytest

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
        *[(name, "not supported yet") for name in ("refs", "caches", "layer", "positions", "mask_span")],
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
        ("q=[[1]]", "is a tensor"),
    ],
)
def test_bad_query_strings(server, query, fragment):
    assert_error(server.http.post(f"/v1/attention?{query}", json=EXAMPLE), 422, "invalid_request", fragment)
