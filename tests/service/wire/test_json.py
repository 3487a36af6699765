"""JSON bodies and answers."""

import base64
import json
import math
import time

import orjson
import pytest
import torch

from tests.service.harness import (
    EXAMPLE,
    EXAMPLE_OUT,
    SAFETENSORS,
    assert_answer,
    assert_error,
    assert_near,
    expected,
    random_qkv,
    tensors_of,
    wait_until,
)

DTYPES = ["float32", "float16", "bfloat16", "float64"]
TWO_KEYS = {"q": [[0]], "k": [[0], [0]], "v": [[0], [1]]}


def as_json(tensor, form):
    if form == "nested":
        return tensor.tolist()
    raw = base64.b64encode(tensor.view(torch.uint8).numpy().tobytes()).decode()
    data = tensor.flatten().tolist() if form == "flat" else raw
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": list(tensor.shape), "data": data}


def from_json(value, form, dtype):
    if form == "nested":
        return torch.tensor(value, dtype=dtype)
    assert getattr(torch, value["dtype"]) == dtype
    if form == "flat":
        return torch.tensor(value["data"], dtype=dtype).view(value["shape"])
    return torch.frombuffer(bytearray(base64.b64decode(value["data"])), dtype=dtype).view(value["shape"])


def two_keys(members):
    return (json.dumps(TWO_KEYS)[:-1] + ", " + members + "}").encode()


@pytest.mark.parametrize("length", [5, 300], ids=["small", "large"])
@pytest.mark.parametrize("form", ["nested", "flat", "base64"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_form_gives_the_bits_of_safetensors(server, dtype, form, length):
    tensors = random_qkv(length, dtype=getattr(torch, dtype))
    binary = server.attend(tensors, mask="t", return_lse=True)
    assert_near(binary["out"], expected(tensors, is_causal=True))

    request = {name: as_json(tensor, form) for name, tensor in tensors.items()}
    answer = server.post(request | {"mask": "t", "return_lse": True, "dtype": dtype}).json()
    for name, tensor in binary.items():
        assert torch.equal(from_json(answer[name], form, tensor.dtype), tensor)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_text_as_editors_save_it(server, encoding, line_end):
    text = line_end + json.dumps(EXAMPLE, indent="\t").replace("\n", line_end) + line_end
    assert_answer(server.post(text.encode(encoding)), out=EXAMPLE_OUT)


@pytest.mark.parametrize("content_type", ["application/x-www-form-urlencoded", "text/plain", SAFETENSORS])
def test_the_body_is_recognised_by_its_content(server, content_type):
    response = server.post(json.dumps(EXAMPLE).encode(), headers={"content-type": content_type})
    assert_answer(response, out=EXAMPLE_OUT)


@pytest.mark.parametrize("hidden", ["-Infinity", '"-Infinity"', '"-inf"', '"-Inf"'])
def test_minus_infinity_hides_a_key(server, hidden):
    assert_answer(server.post(two_keys(f'"bias_values": [{hidden}, 1]')), out=[[1]])
    flat = f'"bias_values": {{"dtype": "float16", "shape": [2], "data": [2, {hidden}]}}'
    assert_answer(server.post(two_keys(flat)), out=[[0]])


def test_non_finite_answers_are_strict_json(server):
    body = b'{"q": [[0]], "k": [[0]], "v": [[NaN, Infinity, 3, -Infinity, "nan"]], "dtype": "float64"}'
    assert server.post(body).content == b'{"out":[["NaN","Infinity",3.0,"-Infinity","NaN"]]}'


def test_bare_tokens_are_not_respelled_inside_strings(server):
    response = server.post(two_keys(r'"bias_values": [NaN, 0], "mask": "a\\\"NaN"'))
    assert_error(response, 422, "invalid_request", r"invalid mask value: a\"NaN")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_nested_bias_is_not_narrowed(server, dtype):
    # Both entries would round to one number in either dtype, and to -inf in float16.
    answer = server.post(TWO_KEYS | {"dtype": dtype, "bias_values": [-70001, -70000]}).json()
    assert answer["out"][0][0] == pytest.approx(1 / (1 + math.exp(-1)), abs=1e-2)


@pytest.mark.parametrize("number", [-1e39, -1.7976931348623157e308, -(10**25)])
def test_a_finite_bias_past_float32_hides_nothing(server, number):
    assert_answer(server.post(TWO_KEYS | {"bias_values": [number, "-inf"], "v": [[7], [1]]}), out=[[7]])


def test_nested_slopes_and_sinks_are_not_narrowed(server):
    request = TWO_KEYS | {"dtype": "float16", "return_lse": True}
    assert server.post(request | {"sink_logits": [70001]}).json()["lse"] == [pytest.approx(70001, abs=0.1)]
    assert_answer(server.post(request | {"alibi_slopes": [1e5]}), out=[[1]], lse=[0])


def test_float64_keeps_a_nested_bias_exact(server):
    answer = server.post(TWO_KEYS | {"dtype": "float64", "bias_values": [0, 0.1]}).json()
    assert answer["out"][0][0] == pytest.approx(1 / (1 + math.exp(-0.1)), abs=1e-15)


@pytest.mark.parametrize(
    "visible",
    [
        [0, 1],
        [False, True],
        [False, 1],
        {"dtype": "bool", "shape": [2], "data": [False, True]},
        {"dtype": "uint8", "shape": [1, 2], "data": [0, 1]},
        {"dtype": "int16", "shape": [2], "data": "AAAB\nAA=="},
    ],
)
def test_forms_of_mask_values(server, visible):
    assert_answer(server.post(TWO_KEYS | {"mask_values": visible}), out=[[1]])


def test_scalars_broadcast(server):
    assert_answer(server.post(TWO_KEYS | {"bias_values": 2, "return_lse": True}), out=[[0.5]], lse=[2.693147])
    assert_answer(server.post(TWO_KEYS | {"mask_values": False}), out=[[0]])


def test_empty_tensors(server):
    empty = {"dtype": "float32", "shape": [0, 1], "data": []}
    assert_answer(
        server.post({"q": [[1]], "k": empty, "v": empty, "return_lse": True}), out=[[0]], lse=["-inf"]
    )
    assert server.post(TWO_KEYS | {"q": empty}).json() == {"out": empty}
    assert server.post(dict.fromkeys("qkv", empty | {"data": ""})).json() == {"out": empty | {"data": ""}}


@pytest.mark.parametrize("side", [2**31 - 1, 2**63, 10**40, 5.0])
def test_any_integer_is_a_side(server, side):
    mask = {"type": "window", "left": side, "right": 0}
    assert_answer(server.post(EXAMPLE | {"mask": mask}), out=EXAMPLE_OUT)


def test_integers_past_64_bits_are_read_beside_bare_tokens_in_a_large_body(server):
    body = two_keys(f'"bias_values": [-Infinity, -{10**20}], "mask": "t:{10**30},1"{" " * (2 << 20)}')
    assert server.post(body).json() == server.post(two_keys('"mask_values": [0, 1]')).json()


def test_null_means_absent(server):
    nulls = dict.fromkeys(["bias", "bias_values", "scale", "q_lens", "return_lse", "timeout_ms", "caches"])
    assert_answer(server.post(EXAMPLE | nulls), out=EXAMPLE_OUT)


def test_accept_picks_the_other_encoding(server):
    out = tensors_of(server.post(EXAMPLE, headers={"accept": SAFETENSORS}))["out"]
    torch.testing.assert_close(out, torch.tensor(EXAMPLE_OUT))
    for accept in ("*/*", "text/html", f"{SAFETENSORS};q=0", f"{SAFETENSORS};q=0.5, application/json"):
        assert_answer(server.post(EXAMPLE, headers={"accept": accept}), out=EXAMPLE_OUT)


@pytest.mark.parametrize(
    ("tensor", "fragment"),
    [
        ([[1, 2], [3]], "v[1] has 1 entries"),
        ([[1], [2, 3], []], "v[1] has 2 entries"),
        ([[1, 2], 3], "v[1] is 3"),
        ([[1, 2], [3, [4]]], "v is ragged"),
        ([[1, 2], [[3, 4], []]], "v is ragged"),
        ([[1, 2], None], "v[1] is null"),
        ([[1, 2], [3, None]], "v holds null"),
        ([[1, 2], [3, "4"]], "v holds a string"),
        ([[1, 2], [3, True]], "v holds true or false"),
        ([[1, 2], [3, {}]], "v holds an object"),
        ("1,2,3,4", "v holds a string"),
        ([[1, 2], [3, 1e39]], "v holds a number out of the range of float32"),
        ([[1, 2], [3, 10**400]], '"v" holds a number out of the range of float64'),
        ({"shape": [2, 2], "data": [1, 2, 3, 4]}, "dtype, shape and data"),
        ({"dtype": "fp32", "shape": [2, 2], "data": [1, 2, 3, 4]}, 'v.dtype is "fp32"'),
        ({"dtype": "float32", "shape": [2, -2], "data": []}, "v.shape is [2, -2]"),
        ({"dtype": "float32", "shape": [2, 2], "data": [1, 2, 3]}, "flat list of 4"),
        ({"dtype": "float32", "shape": [2, 2], "data": [[1, 2], [3, 4]]}, "flat list of 4"),
        ({"dtype": "float32", "shape": [2, 2], "data": None}, "v.data is null"),
        ({"dtype": "float32", "shape": [2, 2], "data": "AAAA"}, "has 3 bytes"),
        ({"dtype": "float32", "shape": [2, 2], "data": "é?"}, "base64"),
        ({"dtype": "float16", "shape": [2, 2], "data": [1, 2, 3, 4]}, "q's dtype"),
        ({"dtype": "float16", "shape": [2, 2], "data": [1, 2, 3, 65536]}, "range of float16"),
        ({"dtype": "int8", "shape": [2, 2], "data": [1, 2, 3, 256]}, "range of int8"),
        ({"dtype": "int8", "shape": [2, 2], "data": [1, 2, 3, 0.5]}, "floats"),
    ],
)
def test_bad_tensors(server, tensor, fragment):
    assert_error(server.post(EXAMPLE | {"v": tensor}), 422, "invalid_request", fragment)


@pytest.mark.parametrize(
    ("members", "fragment"),
    [
        ('"mask_values": [0, 2]', "0 and 1"),
        ('"mask_values": [-1, 1]', "0 and 1"),
        ('"mask_values": [0.0, 1.0]', "bias_values"),
        ('"mask_values": [true, null]', "null"),
        ('"mask_values": {"dtype": "bool", "shape": [2], "data": "AAI="}', "0 and 1"),
        ('"bias_values": [0, -1e999]', "out of the range"),
        ('"scale": 1, "scale": 2', "twice"),
        ('"scale": NaN', "scale"),
        ('"mask": {"type": "causal", "align": "top_left", "align": "bottom_right"}', "twice"),
    ],
)
def test_bad_members(server, members, fragment):
    assert_error(server.post(two_keys(members)), 422, "invalid_request", fragment)


@pytest.mark.parametrize(
    ("body", "fragment"),
    [
        (b"", "empty"),
        (b"  ", "line 1, column 3"),
        (b'{"q": [[1]],\n "k": [[1,]]}', "line 2, column 1"),
        (b"{'q': 1}", "double quotes"),
        (b'{"q": [[1]],\n}', "trailing comma"),
        (b'// the request\n{"q": [[1]]}', "comment at line 1"),
        (b'```json\n{"q": [[1]]}\n```', "Markdown"),
        (b'{"q": [[-inf]]}', "Python's spelling"),
        (json.dumps(EXAMPLE).encode()[:-9], "column"),
        (json.dumps(EXAMPLE).encode() * 2, "extra data"),
        (b"[1, 2]", "no object"),
        (b'{"mask": "\xff"}', "UTF-8"),
        (b'{"mask": "\\ud800"}', "Unicode"),
        ('{"q": 1}'.encode("utf-16")[:-1], "utf-16"),
    ],
)
def test_unreadable_bodies(server, body, fragment):
    assert_error(server.post(body), 400, "unreadable_body", fragment)


@pytest.mark.parametrize("depth", [32, 1000, 100_000])
@pytest.mark.parametrize("name", ["bias_values", "mask"])
def test_deep_nesting(server, name, depth):
    response = server.post(two_keys(f'"{name}": {"[" * depth}0{"]" * depth}'))
    assert_error(response, 413, "too_large", "32 levels")


def test_a_large_body_is_checked_like_a_small_one(server):
    request = {name: tensor.tolist() for name, tensor in random_qkv(300).items()}
    request["k"][0][1][299][63] = None
    assert_error(server.post(request), 422, "invalid_request", "k holds null")


def test_health_answers_while_a_large_body_is_parsed(server):
    row = torch.randn(64).tolist()
    keys = b"[%b]" % b",".join([orjson.dumps(row)] * 40_000)
    body = b'{"q": [%b], "k": %b, "v": %b, "bias_values": [-Infinity]}' % (orjson.dumps(row), keys, keys)
    assert len(body) > 90e6
    answer, waits = server.post_later(body), []
    while not answer.done():
        began = time.perf_counter()
        assert server.http.get("/health/live").is_success
        waits.append(time.perf_counter() - began)
        time.sleep(0.01)
    assert_answer(answer.result(), out=[[0] * 64])
    decode_seconds = float(answer.result().headers["server-timing"].split(", ")[1].partition("=")[2]) / 1000
    assert max(waits) < decode_seconds / 2


def test_an_offload_process_gives_its_memory_back_once_it_is_idle(server):
    def held():
        return sum(
            offload.memory_info().rss - offload.memory_info().shared
            for offload in server.children("attnd.offload.main")
        )

    zeros = [[[[0.5] * 64] * 2000] * 8]
    body = json.dumps({"q": [[[[0.5] * 64]] * 8], "k": zeros, "v": zeros}).encode()
    assert server.post(body).status_code == 200
    warm = held()
    wait_until(lambda: held() < warm - 2 * len(body))
