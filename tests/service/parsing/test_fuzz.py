"""Damaged bodies get an answer or a refusal, never a crash."""

import contextlib
import hashlib
import json
import math
import pickle
import zlib
from unittest import mock
from urllib.parse import quote_plus

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnd.api import cache_ids
from attnd.api.http import negotiation
from attnd.api.routes import explain
from attnd.api.templates import TemplateCache
from attnd.errors import STATUS, ServiceError
from attnd.ipc.arena import Arena, Block
from attnd.parsing import cache_file, options, requests
from attnd.parsing.body import parse_fields, room_needed
from attnd.wire import json_reader, json_text, json_writer, tensor_ids
from tests.service.harness import EXAMPLE, pack, random_qkv

ARENA = Arena.create(1 << 24)
FLAT = {"dtype": "float32", "shape": [2, 2], "data": [1, "-inf", 3e5, 4]}
RICH = EXAMPLE | {
    "v": FLAT,
    "mask_values": [True, 0],
    "q_lens": [2],
    "mask": {"type": "prefix", "length": [1]},
}
SEEDS = [
    json.dumps(RICH | {"bias_values": [-float("inf"), 0]}).encode(),
    pack(random_qkv(1, heads=1, dim=2) | {"kv_lens": torch.tensor([1])}, mask="t:1,0", scale="2"),
]
PIECES = [
    b"",
    b"[",
    b"]",
    b"{",
    b"}",
    b",",
    b'"',
    b"\\",
    b"-",
    b"0",
    b"9" * 30,
    b"e999",
    b"NaN",
    b"null",
    b"\0",
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=4)
    | st.sampled_from(["t", "bool"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["type", "left", "dtype", "shape", "data"]), inner)
    ),
    max_leaves=8,
)
NAMES = [*RICH, "bias", "bias_values", "sink_logits", "layout", "scale", "dtype", "timeout_ms", "return_lse"]
NAMES += ["refs", "caches", "layer", "positions", "mask_span"]
EDITS = st.lists(
    st.tuples(st.integers(0, 400), st.integers(0, 3), st.sampled_from(PIECES) | st.binary(max_size=2))
)
SHORT_EDITS = EDITS.map(lambda edits: [(at % 32, *rest) for at, *rest in edits[:3]])
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)


briefly = settings(seeded, max_examples=120)


def damaged(body, edits):
    for at, length, piece in edits:
        body = body[:at] + piece + body[at + length :]
    return body


@contextlib.contextmanager
def clean_refusal():
    try:
        yield
    except ServiceError as error:
        assert STATUS[error.code] in (400, 413, 422) or error.code == "ref_not_found"
        assert len(error.message.encode()) < 600


def check_decoding(body, parser=requests.attention, query=b""):
    block = Block(0, len(body))
    ARENA.view(block)[:] = body
    room = Block(1 << 20, room_needed(ARENA, block))
    with clean_refusal():
        job = requests.parse_offloaded(ARENA, block, query, room, parser)
        home = room if room.size else block
        for slot in job.inputs.values():
            assert home.offset <= slot.offset <= slot.offset + slot.size <= home.offset + home.size


@seeded
@given(st.sampled_from(SEEDS), EDITS)
def test_damaged_bytes(body, edits):
    for parser in requests.attention, requests.upload:
        check_decoding(damaged(body, edits), parser)


@seeded
@given(st.sampled_from(NAMES), VALUES, st.sampled_from([None, *FLAT]))
def test_any_value_in_any_place(name, value, field):
    check_decoding(json.dumps(RICH | {name: FLAT | {field: value} if field else value}).encode())


@briefly
@given(st.sampled_from(["out", "lse", "mask_values", "dtype", "refs", "layers", "kv_heads", "keep"]), VALUES)
def test_any_value_on_the_other_routes(name, value):
    for parser in requests.merge, requests.upload:
        check_decoding(json.dumps({"out": [[1]], "lse": [0], name: value}).encode(), parser)
    for schema in options.CREATE, options.TRUNCATE:
        with clean_refusal():
            parse_fields(json.dumps(json.loads(schema.example) | {name: value}).encode(), {}, schema)


@briefly
@given(EDITS)
def test_a_damaged_header_of_a_cache_file(edits):
    text, _ = cache_file.write_header(cache_file.Cache(2, 4, 8, "bfloat16", 600, [3, 0]))
    with clean_refusal():
        assert cache_file.read_header(damaged(text[8:], edits)).cache[:4] == (2, 4, 8, "bfloat16")


@briefly
@given(st.lists(st.integers(0, 2**18), max_size=3).map(tuple), st.integers(0, 75), st.sampled_from("0fAg"))
def test_an_id_tells_its_tensors_shape_unless_it_is_damaged(shape, at, digit):
    sound = tensor_ids.identify(shape, "bfloat16", b"")
    assert tensor_ids.describe(sound) == (shape, "bfloat16")
    for other in {sound[:at] + digit + sound[at + 1 :], sound[:at], sound + digit * 2} - {sound}:
        assert tensor_ids.describe(other) is None


def test_ids_stay_the_same_from_release_to_release():
    description = bytes([0, 2, 0xAC, 2, 1])
    wanted = (hashlib.sha256(description + bytes(1200)).digest() + description).hex()
    assert tensor_ids.identify((300, 1), "float32", bytes(1200)) == wanted + "fa5bce08"


TEMPLATES = TemplateCache(ARENA)
STEP = random_qkv(1, heads=1, dim=2) | {"mask_values": torch.tensor([True])}
SPELLINGS = {
    "caches": ['["a.b"]', '[ "c" ]', '["a+%41"]', '["a","a"]', "[1]", "a", "null", "[]", f'["{"a" * 2000}"]'],
    "layer": ["0", " 7", "7.0", "-1", "true", "null", "9" * 30, ""],
    "positions": ["[5]", "[0]", "[1,2]", "[-1]", "[true]", "[1.5]", "null", "5"],
    "scale": ["2", "3"],
}
PAIRS = st.lists(
    st.one_of(
        *(
            st.tuples(st.just(name), st.sampled_from(texts[:2] * 4 + texts))
            for name, texts in SPELLINGS.items()
        )
    ),
    max_size=3,
)


def parse_step(block, query):
    return requests.parse_offloaded(ARENA, block, query, Block(0, 0), requests.attention)


def comparable(request):
    """Equal problems need not pickle alike."""
    template = pickle.loads(request.template.for_engine)
    for_engine = template._replace(problem=(template.problem.new.scale, template.problem.mask))
    return request._replace(template=request.template._replace(for_engine=for_engine))


@settings(seeded, max_examples=300)
@given(PAIRS, PAIRS, st.integers(0, 64), st.booleans())
def test_a_remembered_step_is_what_decoding_gives(metadata, pairs, offset, escaped):
    body = pack(STEP, **{"caches": '["x"]'} | dict(metadata))
    query = "&".join(f"{name}={quote_plus(text) if escaped else text}" for name, text in pairs).encode()
    block = Block(offset, len(body))
    ARENA.view(block)[:] = body
    if seen := TEMPLATES.key_of_step(block, query):
        recalled, job = TEMPLATES.get(seen), None
        with clean_refusal():
            job = parse_step(block, query)
            TEMPLATES.put(seen, job)
            assert TEMPLATES.get(seen) == job
        if recalled:
            assert comparable(recalled) == comparable(job)


def shape_of(value):
    """None if it is ragged."""
    if not isinstance(value, list):
        return ()
    inner = set(map(shape_of, value)) or {()}
    return None if None in inner or len(inner) > 1 else (len(value), *inner.pop())


@seeded
@given(st.recursive(st.floats(), lambda inner: st.lists(inner, max_size=2), max_leaves=8))
def test_a_nested_list_is_read_exactly_or_refused(value):
    array = None
    with contextlib.suppress(ServiceError):
        array = json_reader.read(json.dumps({"x": value}).encode(), ["x"], [], print).tensors["x"]
    assert (None if array is None else array.shape) == shape_of(value)
    if array is not None:
        assert repr(array.tolist()) == repr(value)
        if array.ndim:
            written = json_writer.write({"x": array}, "nested")
            assert len(written) <= json_writer.size_bound(array.shape, "float64", "nested")
            assert repr(json_reader.read(written, ["x"], [], print).tensors["x"].tolist()) == repr(value)


SPECS = ["t:1,0,2", "xb:3", "g(1:2)", "a:1", '{"type":"prefix","length":[1]}', '{"type":"relative"}']
TEXTS = st.one_of(
    st.builds(damaged, st.sampled_from(SPECS).map(str.encode), SHORT_EDITS),
    VALUES.map(lambda value: json.dumps(value).encode()),
    st.sampled_from([b"9" * 400, b"9" * 5000, b"[" * 2000, b"[1e999]", b'["\\ud800"]', "²".encode()]),
)


@seeded
@given(st.sampled_from([*NAMES, "softcap", "kv_lens", "v_layout"]), TEXTS, st.booleans())
def test_any_text_in_the_query_string_or_the_metadata(name, text, in_query):
    if in_query:
        check_decoding(SEEDS[1], query=f"{name}={quote_plus(text)}".encode())
    else:
        check_decoding(pack(random_qkv(1, heads=1, dim=2), **{name: text.decode(errors="replace")}))


@settings(seeded, max_examples=300)
@given(st.sampled_from(["mask", "bias", "sq", "layers", "ttl_seconds", "dtype", "length", "keep"]), TEXTS)
def test_any_text_in_the_query_string_of_the_other_routes(name, text):
    query = f"{name}={quote_plus(text)}".encode()
    with clean_refusal():
        explain._explain(query + b"&sk=3" + b"&sq=3" * (name != "sq"))
    for schema in options.CREATE, options.TRUNCATE, options.NOTHING:
        with clean_refusal():
            overrides = options.from_text(options.query_pairs(query), schema)
            parse_fields(schema.example.removesuffix(" or no body").encode(), overrides, schema)


@briefly
@given(SHORT_EDITS)
def test_damaged_fields_headers_and_cache_ids(edits):
    with clean_refusal():
        parse_fields(damaged(b'{"length": 1, "keep": [2, 3]}', edits), {}, options.TRUNCATE)
    assert negotiation.choose(damaged(b"a/b;q=0.5, c/d; q=1", edits), "a/b", "c/d") in ("a/b", "c/d")
    cache_id = damaged(b"here.0123", edits).decode(errors="replace")
    try:
        cache_ids.require_local("here", [cache_id])
    except ServiceError as error:
        assert error.code == "wrong_replica" and not cache_id.startswith("here.")


@briefly
@given(st.integers(0, 14), st.integers(0, 5), st.binary(max_size=12), st.sampled_from(["q", "mask_values"]))
def test_a_forged_id_with_a_sound_check(dtype, axes, sizes, name):
    raw = bytes(32) + bytes([dtype, axes]) + sizes
    forged = (raw + zlib.crc32(raw).to_bytes(4, "little")).hex()
    check_decoding(json.dumps(EXAMPLE | {name: None, "refs": {name: forged}}).encode())
    check_decoding(json.dumps(EXAMPLE | {"refs": {name: forged}}).encode())
    check_decoding(json.dumps({"refs": {"out": forged, "lse": forged}}).encode(), requests.merge)


@settings(seeded, max_examples=300)
@given(EDITS, st.integers(0, 1))
def test_a_damaged_step_is_never_recalled_as_a_sound_one(edits, in_query):
    sound = pack(STEP, caches='["x"]', positions="[0]", mask="b"), b"layer=1&scale=2"
    templates, parts = TemplateCache(ARENA), list(sound)
    header = parts[0][8 : 8 + int.from_bytes(parts[0][:8], "little")]
    if in_query:
        parts[1] = damaged(parts[1], [(at % 16, *rest) for at, *rest in edits[:2]])
    else:
        text = damaged(header, edits[:2])
        parts[0] = len(text).to_bytes(8, "little") + text + parts[0][8 + len(header) :]
    for body, query in sound, parts:
        block = Block(0, len(body))
        ARENA.view(block)[:] = body
        seen = templates.key_of_step(block, query)
        if (body, query) == sound:
            templates.put(seen, parse_step(block, query))
        elif seen and (recalled := templates.get(seen)):
            job = parse_step(block, query)
            assert comparable(recalled) == comparable(job)


TOKENS = [b"NaN", b"-Infinity", b"Infinity", b"9" * 25, b"-" + b"9" * 19, b"0." + b"1" * 25, b"1e999", b"2"]
TOKENS += [
    b'"NaN,Infinity"',
    b'"\\\\"',
    b'"\\"NaN"',
    b'"' + b"9" * 25 + b'"',
    b"[]",
    b"[1e" + b"0" * 25 + b"]",
]


@seeded
@given(st.lists(st.sampled_from(TOKENS), max_size=6), SHORT_EDITS, st.sampled_from([1, 7, 1000]))
def test_respelled_json_means_what_it_does_to_python(tokens, edits, run_bytes):
    def finite(digits):
        if math.isinf(float(digits)):
            raise ValueError
        return float(digits)

    text = b'{"x":[%b]}' % damaged(b",".join(tokens), edits[:1])
    wanted = came = None
    with contextlib.suppress(ValueError):
        wanted = json.loads(text.decode(), parse_constant=str, parse_int=finite, parse_float=finite)
    with clean_refusal(), mock.patch.object(json_text, "_RUN_BYTES", run_bytes):
        came = json.loads(json_text.parse(text)[1], parse_int=float)
    assert came == wanted
