"""/openapi.json agrees with what the server takes and gives."""

import re

import pytest

from attnd.errors import STATUS
from tests.cases import ATTENTION
from tests.service.harness import EXAMPLE, SAFETENSORS

jsonschema = pytest.importorskip("jsonschema")

FLAT = {"dtype": "float16", "shape": [1, 1], "data": [1]}
TABLE = {"bias_values": [[0], [1], [2], [3]]}
ACCEPTED = [
    *(case["request"] for case in ATTENTION),
    dict.fromkeys("qkv", FLAT)
    | {"mask_values": {"dtype": "bool", "shape": [1], "data": [False]}, "return_lse": True},
    dict.fromkeys("qkv", FLAT | {"data": "ADw="}) | {"return_probs": True, "bias": {"type": "alibi"}},
    EXAMPLE | {"mask": {"type": "window", "left": None, "right": 0, "sink_tokens": 1, "align": None}},
    EXAMPLE | {"mask": {"type": "generic", "y": 1, "x": 1}, "bias": None, "timeout_ms": 100_000},
    EXAMPLE | TABLE | {"bias": {"type": "relative"}},
    EXAMPLE | TABLE | {"bias": {"type": "relative", "max_distance": None, "bidirectional": False}},
    EXAMPLE | TABLE | {"bias": {"type": "relative", "max_distance": 2**63 - 1, "bidirectional": True}},
]
REFUSED = [
    {"q": [[1]], "k": [[1]]},
    EXAMPLE | {"is_causal": True},
    EXAMPLE | {"v": [[1, 2], [3, None]]},
    EXAMPLE | {"v": [[1, 2], [3, "4"]]},
    EXAMPLE | {"v": FLAT | {"dtype": "int8"}},
    EXAMPLE | {"mask_values": [0.5, 1]},
    EXAMPLE | {"mask": 3},
    EXAMPLE | {"mask": {"type": "window", "left": 1}},
    EXAMPLE | TABLE | {"bias": {"type": "relative", "max_distance": 1}},
    EXAMPLE | TABLE | {"bias": {"type": "relative", "max_distance": 2**63}},
    EXAMPLE | TABLE | {"bias": {"type": "relative", "bidirectional": "true"}},
    EXAMPLE | TABLE | {"bias": {"type": "relative", "num_buckets": 4}},
    EXAMPLE | {"softcap": -1},
    EXAMPLE | {"key_ranges": [[[0, 0.5]]]},
    EXAMPLE | {"key_indices": [[True], [False]]},
    EXAMPLE | {"block_mask": [[True]], "block_size": [2]},
    EXAMPLE | {"q_lens": [-1]},
]


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def validator(document, described):
    schema = described["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": document["components"]})


def check_answer(document, response, template=None):
    operation = document["paths"][template or response.request.url.path][response.request.method.lower()]
    described = operation["responses"][str(response.status_code)]
    if response.status_code == 204:
        assert "content" not in described and not response.content
        return
    media_type = response.headers["content-type"].partition(";")[0]
    assert media_type in described["content"]
    if media_type == "application/json":
        validator(document, described).validate(response.json())


@pytest.mark.parametrize(
    ("requests", "status"), [(ACCEPTED, 200), (REFUSED, 422)], ids=["accepted", "refused"]
)
def test_requests_and_their_answers(server, document, requests, status):
    body = validator(document, document["paths"]["/v1/attention"]["post"]["requestBody"])
    for request in requests:
        response = server.post(request)
        assert (response.status_code, body.is_valid(request)) == (status, status == 200), request
        check_answer(document, response)


def test_other_answers(server, document):
    responses = [
        *(server.http.get(path) for path, operations in document["paths"].items() if "get" in operations),
        server.http.get("/v1/explain?mask=t:1,0,1&sq=4&sk=4"),
        server.http.get("/v1/explain?sq=4&sk=4", headers={"accept": "image/svg+xml"}),
        server.post(EXAMPLE, headers={"accept": SAFETENSORS}),
        server.post(EXAMPLE, headers={"x-attnd-replica": "other"}),
        server.post(EXAMPLE | {"timeout_ms": 1e-6}),
        server.post(b"{"),
        server.post(b"[" * 2000 + b"]" * 2000),
    ]
    assert {response.status_code for response in responses} == {200, 400, 404, 413, 421, 422, 504}
    for response in responses:
        check_answer(document, response)


def test_caches_tensors_and_merges(server, document):
    called = set()

    def call(method, template, status, body=None, id=""):
        sent = {"content" if isinstance(body, bytes) else "json": body}
        response = server.http.request(method, template.format(id=id), **sent)
        assert response.status_code == status, response.text
        check_answer(document, response, template)
        if isinstance(body, dict):
            validator(document, document["paths"][template]["post"]["requestBody"]).validate(body)
        called.add((template, method))
        return response

    examples = {
        name: s["examples"][0] for name, s in document["components"]["schemas"].items() if "examples" in s
    }
    assert call("post", "/v1/merge", 200, examples["MergeRequest"]).json()["out"] == [[2, 3]]
    refs = call("post", "/v1/tensors", 200, examples["UploadRequest"]).json()["refs"]
    call("post", "/v1/attention", 200, EXAMPLE | {"refs": refs})
    for status in 204, 404:
        call("delete", "/v1/tensors/{id}", status, id=refs["bias_values"])

    made = [call("post", "/v1/caches", 201, examples["CacheRequest"] | {"kv_heads": 1, "head_dim": 2})]
    cache = made[0].json()["id"]
    step = EXAMPLE | {"caches": [cache], "dtype": "bfloat16"}
    call("post", "/v1/attention", 409, step | {"positions": [1]})
    call("post", "/v1/attention", 200, step | {"positions": [0], "layer": 0})
    call("post", "/v1/attention", 200, {"q": [[1, 0]], "caches": [cache], "dtype": "bfloat16"})
    call("post", "/v1/caches/{id}/truncate", 200, {"length": 0, "keep": [1]}, cache)
    made.append(call("post", "/v1/caches/{id}/fork", 201, id=cache))
    file = call("get", "/v1/caches/{id}/export", 200, id=cache).content
    made.append(call("post", "/v1/caches/import", 201, file))
    for response in made:
        call("get", "/v1/caches/{id}", 200, id=response.json()["id"])
        call("delete", "/v1/caches/{id}", 204, id=response.json()["id"])
    call("get", "/v1/caches/{id}", 421, id="elsewhere.1")
    described = {(path, method) for path, operations in document["paths"].items() for method in operations}
    left = [(path, method) for path, method in described - called if path.startswith("/v1/")]
    assert all(method == "get" and "{" not in path for path, method in left)


def test_the_open_inference_example_runs_and_is_answered_as_described(server, document):
    (example,) = document["components"]["schemas"]["InferRequest"]["examples"]
    answer = server.http.post("/v2/models/attention/infer", json=example).json()
    for name, content in ("InferRequest", example), ("InferAnswer", answer):
        jsonschema.validate(content, document | {"$ref": f"#/components/schemas/{name}"})


def test_each_error_has_its_own_example_and_each_route_a_group(document):
    for operations in document["paths"].values():
        for operation in operations.values():
            assert len(operation["tags"]) == 1
            for status, described in operation["responses"].items():
                if int(status) >= 400:
                    examples = described["content"]["application/json"]["examples"]
                    assert list(examples) == re.findall(r"(\w+): ", described["description"])
                    for code, example in examples.items():
                        assert (example["value"]["code"], STATUS[code]) == (code, int(status))
                        validator(document, described).validate(example["value"])


def test_the_schemas_are_valid_and_the_example_runs(server, document):
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        jsonschema.Draft202012Validator.check_schema(schema)
    assert server.post(schemas["AttentionRequest"]["examples"][0]).status_code == 200
