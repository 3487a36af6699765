"""The Open Inference Protocol, driven by NVIDIA's own client."""

import gzip
import json
import random
import zlib

import pytest
import torch

import attnd
from tests.service.harness import assert_error, assert_near, expected, random_qkv
from tests.service.triton_client import MODEL, as_tensor, assert_right, connect, http, inputs_of, refused

INFER = "/v2/models/attention/infer"
LENGTH = "inference-header-content-length"


@pytest.fixture
def client(server):
    with connect(server) as its_client:
        yield its_client


def listed(name, data=(1, 0, 0, 1), **fields):
    return {"name": name, "datatype": "FP32", "shape": [2, 2], "data": list(data)} | fields


def plain(**fields):
    return {"inputs": [listed(name) for name in "qkv"]} | fields


def with_q(**fields):
    return {"inputs": [listed("q") | fields, listed("k"), listed("v")]}


def test_health_and_metadata(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(MODEL) and client.is_model_ready(MODEL, "1")
    assert not client.is_model_ready("other") and not client.is_model_ready(MODEL, "2")
    about = client.get_server_metadata()
    assert (about["name"], about["version"]) == ("attnd", attnd.__version__)
    assert {"binary_tensor_data", "system_shared_memory", "cuda_shared_memory"} <= set(about["extensions"])
    model, config = client.get_model_metadata(MODEL, "1"), client.get_model_config(MODEL)
    assert [tensor["name"] for tensor in model["outputs"]] == ["out", "lse", "probs"]
    assert [tensor["name"] for tensor in model["inputs"]] == [tensor["name"] for tensor in config["input"]]
    assert [tensor["name"] for tensor in config["input"] if not tensor["optional"]] == ["q", "k", "v"]
    assert client.get_model_repository_index() == [{"name": MODEL, "version": "1", "state": "READY"}]
    with refused(404, "the one model is attention"):
        client.get_model_metadata("other")
    with refused(404, "/metrics"):
        client.get_inference_statistics()


def test_health_has_the_fields_that_kserve_reads(server):
    for path, fields in {
        "health/live": {"live": True},
        "health/ready": {"ready": True},
        "models/attention/ready": {"name": MODEL, "ready": True},
    }.items():
        assert server.http.get(f"/v2/{path}").json() == {"status": "ok"} | fields


@pytest.mark.parametrize("datatype", ["FP16", "BF16", "FP32"])
def test_an_alias_lists_only_what_a_plain_call_needs(server, client, datatype):
    alias = f"attention_{datatype.lower()}"
    model = client.get_model_metadata(alias, "1")
    tensors = [(tensor["name"], tensor["datatype"]) for tensor in model["inputs"] + model["outputs"]]
    assert tensors == [(name, datatype) for name in ("q", "k", "v", "out")]
    assert client.is_model_ready(alias) and client.get_model_config(alias)["name"] == alias
    for name in alias, MODEL:
        answer = server.http.post(f"/v2/models/{name}/infer", json=plain(model_name=name, model_version="1"))
        assert answer.json()["model_name"] == name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_binary_tensors_get_the_bits_of_the_native_route(server, client, dtype):
    tensors = random_qkv(33, 47, dim=24, dtype=dtype)
    result = client.infer(MODEL, inputs_of(tensors), parameters={"mask": "t"}, request_id="é 1")
    assert_right(result, tensors, is_causal=True)
    assert torch.equal(as_tensor(result.as_numpy("out")), server.attend(tensors, mask="t")["out"])
    assert result.get_response()["id"] == "é 1"
    assert "binary_data_size" in result.get_output("out")["parameters"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("as_json", "rows"), [("qkv", 5), ("k", 5), ("qv", 300)])
def test_json_tensors_alone_or_beside_binary_ones(client, dtype, as_json, rows):
    tensors = random_qkv(rows, dtype=dtype)
    outputs = [http.InferRequestedOutput("lse"), http.InferRequestedOutput("out", binary_data=False)]
    result = client.infer(MODEL, inputs_of(tensors, as_json), "1", outputs)
    assert_right(result, tensors)
    assert "data" in result.get_output("out")
    scores = tensors["q"].double() @ tensors["k"].double().mT / 8
    torch.testing.assert_close(
        as_tensor(result.as_numpy("lse")), scores.logsumexp(-1).float(), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("binary", [True, False])
def test_every_tensor_and_kind_of_parameter(server, client, binary):
    tensors = random_qkv(3, 7, batch=2) | {
        "mask_values": torch.rand(3, 7, generator=torch.Generator().manual_seed(0)) < 0.8,
        "bias_values": torch.tensor([0.5, -torch.inf, 0, 1, 2, 3, 4]),
        "sink_logits": torch.tensor([0.1, -0.3]),
        "kv_lens": torch.tensor([7, 0], dtype=torch.int32),
    }
    options = {"mask": '{"type": "prefix", "length": 2, "align": "top_left"}', "q_lens": "[2, 3]"}
    options |= {"scale": 0.25, "softcap": 30, "return_probs": True}
    wanted = server.attend(tensors, return_lse=True, **options)
    outputs = [http.InferRequestedOutput(name, binary) for name in ("lse", "out")]
    result = client.infer(
        MODEL, inputs_of(tensors, () if binary else tensors), "", outputs, parameters=options
    )
    assert [output["name"] for output in result.get_response()["outputs"]] == ["lse", "out", "probs"]
    assert wanted["lse"].isinf().any()
    for name, tensor in wanted.items():
        assert torch.equal(as_tensor(result.as_numpy(name)), tensor)


def test_only_the_outputs_that_are_asked_for_come(client):
    result = client.infer(MODEL, inputs_of(random_qkv(4)), outputs=[http.InferRequestedOutput("probs")])
    assert result.as_numpy("out") is None
    assert result.as_numpy("probs").sum(-1) == pytest.approx(1)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
@pytest.mark.parametrize(("rows", "as_json"), [(3, "qkv"), (3, ""), (2500, "")])
def test_compression(client, coding, rows, as_json):
    tensors = random_qkv(rows, 9) | {"v": torch.ones(1, 2, 9, 64).cumsum(2)}
    codings = {"request_compression_algorithm": coding, "response_compression_algorithm": coding}
    assert_right(client.infer(MODEL, inputs_of(tensors, as_json), **codings), tensors)


def test_only_a_coding_that_is_named_alone_is_used(server):
    for accepted, coding in ("gzip", "gzip"), ("deflate", "deflate"), ("gzip, deflate", None), ("br", None):
        answer = server.http.post(INFER, json=plain(), headers={"accept-encoding": accepted})
        assert answer.headers.get("content-encoding") == coding
        assert answer.json()["outputs"][0]["shape"] == [2, 2]


def test_a_body_that_inflates_far_is_read_whole_or_refused(cramped):
    def send(spaces):
        body = gzip.compress(json.dumps(plain()).encode() + b" " * spaces)
        return cramped.http.post(INFER, content=body, headers={"content-encoding": "gzip"})

    for spaces in (1 << 17) - len(json.dumps(plain())), 3_000_000:
        assert send(spaces).status_code == 200
    assert_error(send(40_000_000), 413, "too_large", "inflated")
    cramped.wait_idle()


@pytest.mark.parametrize(
    ("coding", "change", "fragment"),
    [
        ("deflate", lambda body: body[:-6], "cut short"),
        ("deflate", lambda body: body + b"x", "goes on after its end"),
        ("gzip", lambda body: body, "not sound gzip"),
        ("br", lambda body: body, "gzip or deflate"),
    ],
)
def test_broken_compression(server, coding, change, fragment):
    body = change(zlib.compress(json.dumps(plain()).encode()))
    answer = server.http.post(INFER, content=body, headers={"content-encoding": coding})
    assert_error(answer, 400, "unreadable_body", fragment)


def test_requests_in_flight_together(server):
    with http.InferenceServerClient(f"127.0.0.1:{server.port}", concurrency=4) as client:
        sent = [random_qkv(n + 1, seed=n) for n in range(8)]
        for tensors, pending in [(each, client.async_infer(MODEL, inputs_of(each))) for each in sent]:
            assert_right(pending.get_result(), tensors)


def test_caches_and_resident_tensors(server, client):
    made = server.http.post("/v1/caches", json={"kv_heads": 2, "head_dim": 64, "dtype": "float32"}).json()
    whole = random_qkv(6)
    bias = server.http.post("/v1/tensors", json={"bias_values": [[0.5]]}).json()["refs"]
    try:
        for start, stop in (0, 5), (5, 6):
            new = {name: tensor[:, :, start:stop] for name, tensor in whole.items()}
            options = {"caches": json.dumps([made["id"]]), "positions": f"[{start}]", "mask": "causal"}
            options |= {"refs": json.dumps(bias), "return_probs": "true"}
            result = client.infer(MODEL, inputs_of(new), parameters=options)
            assert_near(as_tensor(result.as_numpy("out")), expected(whole, is_causal=True)[:, :, start:stop])
            assert result.as_numpy("probs").shape == (1, 2, stop - start, stop)
        with refused(409, "positions"):
            client.infer(MODEL, inputs_of(new), parameters=options | {"positions": "[2]"})
    finally:
        server.http.delete(f"/v1/caches/{made['id']}")
        server.http.delete(f"/v1/tensors/{bias['bias_values']}")


def test_timeout_is_in_microseconds(server, client):
    tensors = random_qkv(2)
    assert_right(client.infer(MODEL, inputs_of(tensors), timeout=60_000_000), tensors)
    with server.paused(), refused(504, "timeout_ms is 50,"):
        client.infer(MODEL, inputs_of(tensors), timeout=50_000)


def test_the_client_shows_our_errors(client):
    inputs = inputs_of(random_qkv(2, 3))
    with refused(422, "top", "bottom"):
        client.infer(MODEL, inputs, parameters={"mask": "causal"})
    with refused(422, "is_causal", "use mask"):
        client.infer(MODEL, inputs, parameters={"is_causal": True})
    with refused(422, "priority"):
        client.infer(MODEL, inputs, priority=2)
    with refused(422, "sequence_id", "caches"):
        client.infer(MODEL, inputs, sequence_id=7)
    with refused(422, "classification"):
        client.infer(MODEL, inputs, outputs=[http.InferRequestedOutput("out", class_count=2)])
    with refused(404, "the one model"):
        client.infer("resnet", inputs)


def test_nested_data_and_the_query_string(server):
    body = with_q(data=[[1, 0], [0, 1]]) | {"parameters": {"mask": "n"}}
    (out,) = server.http.post(INFER, json=body, params={"mask": "t"}).json()["outputs"]
    assert out["data"] == pytest.approx([1, 0, 0.330238, 0.669762], abs=1e-5)


@pytest.mark.parametrize(
    ("body", "fragment"),
    [
        ([], "must be an object"),
        ({}, "inputs is missing"),
        ({"inputs": {}}, "inputs must be a list"),
        ({"inputs": [3]}, "inputs[0] must be an object"),
        ({"inputs": [{}]}, "inputs[0].name is null"),
        ({"inputs": [listed("q")]}, "k is missing"),
        ({"inputs": [listed("q"), listed("q")]}, '"q" appears twice'),
        ({"inputs": [listed("query")]}, "use q"),
        ({"inputs": [listed("scale")]}, "put it in the parameters"),
        (plain(input=[]), '"input" in the request'),
        (plain(id=7), "id is 7"),
        (plain(model_name="resnet"), 'model_name is "resnet", but must be "attention"'),
        (plain(model_version=1), "model_version is 1"),
        (plain(outputs=[{"name": "ouy"}]), "did you mean out"),
        (plain(outputs=[{"name": "out", "parameters": {"binary_data": 1}}]), "true or false"),
        (plain(parameters={"scale": "big"}), "scale is"),
        (plain(parameters={"timeout": -1}), "microseconds"),
        (plain(parameters={"timeout": 9, "timeout_ms": 9}), "only one"),
        (plain(parameters={"dtype": "float16"}), "q came as float32"),
        (with_q(datatype="BYTES"), "q.datatype"),
        (with_q(datatype="INT32"), "int32"),
        (with_q(shape=[-1, 2]), "q.shape"),
        (with_q(data=[1, 2, 3]), "4 numbers"),
        (with_q(data=[1, [2], 3, 4]), "ragged"),
        (with_q(data=[1, None, 3, 4]), "null"),
        (with_q(data="AAAA"), "q.data"),
        (with_q(data=None), "just one of"),
        (with_q(parameters={"binary_data_size": 16}), "just one of"),
        (with_q(data=None, parameters={"binary_data_size": 15}), "takes 16"),
        (with_q(data=None, parameters={"shared_memory_offset": 0}), "shared_memory_region of q"),
    ],
)
def test_a_wrong_request_is_told_its_field(server, body, fragment):
    assert_error(server.http.post(INFER, json=body), 422, "invalid_request", fragment)


def test_the_header_length_must_fit_the_body(server):
    header = json.dumps(with_q(data=None, parameters={"binary_data_size": 16})).encode()
    for length, extra, fragment in [
        (len(header), 15, "add up to 16, but 15"),
        (len(header), 17, "add up to 16, but 17"),
        (len(header) + 17, 16, "the body has"),
        ("-1", 16, "must be the bytes of JSON"),
    ]:
        answer = server.http.post(INFER, content=header + bytes(extra), headers={LENGTH: str(length)})
        assert_error(answer, 400, "unreadable_body", fragment)


def test_limits(cramped):
    def wide(rows, **parameters):
        empty = [listed(name, [], shape=[0, 512 if name == "v" else 1]) for name in "kv"]
        return {"inputs": [listed("q", [0] * rows, shape=[rows, 1]), *empty], "parameters": parameters}

    assert_error(cramped.http.post(INFER, json=wide(1000)), 413, "too_large", "as JSON")
    assert cramped.http.post(INFER, json=wide(1000, binary_data_output=True)).status_code == 200
    assert_error(cramped.http.post(INFER, json=wide(2000, binary_data_output=True)), 413, "too_large")
    assert_error(cramped.http.post(INFER, json=with_q(shape=[2**40, 2**40])), 413, "too_large")


def test_no_change_to_a_request_gives_a_500(server):
    values = [
        None,
        True,
        -1,
        0,
        2,
        2**63,
        2**64,
        1e300,
        "",
        "q",
        "lse",
        "BOOL",
        "[1]",
        [],
        [[]],
        [0],
        {},
        {"a": []},
    ]
    shared = {"shared_memory_region": "r", "shared_memory_offset": 0, "shared_memory_byte_size": 16}
    choose, statuses = random.Random(0), set()
    for _ in range(400):
        body = plain(id="a", parameters={"mask": "t", "timeout": 0, "binary_data_output": False})
        body["inputs"].append(listed("kv_lens", [2], shape=[1], datatype="INT64"))
        body["outputs"] = [
            {"name": "out", "parameters": choose.choice([{"binary_data": True}, dict(shared)])}
        ]
        node = body
        while True:
            key = choose.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or choose.random() < 0.2:
                break
            node = node[key]
        node[key] = choose.choice(values)
        answer = server.http.post(INFER, json=body)
        assert answer.status_code != 500, body
        statuses.add(answer.status_code)
    assert {200, 404, 422} <= statuses
