"""Damaged bodies get an answer or a refusal, never a crash."""

import contextlib
import json

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnd.api import decode
from attnd.engine.arena import Arena, Block
from attnd.errors import STATUS, ServiceError
from attnd.wire import json_reader, json_writer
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
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=600)


def check_decoding(body):
    block = Block(0, len(body))
    ARENA.view(block)[:] = body
    room = Block(1 << 20, decode.room_needed(ARENA, block))
    try:
        job = decode.decode_slowly(ARENA, block, b"", room)
    except ServiceError as error:
        assert STATUS[error.code] in (400, 413, 422)
        assert len(error.message.encode()) < 600
    else:
        home = room if room.size else block
        for slot in job.inputs.values():
            assert home.offset <= slot.offset <= slot.offset + slot.size <= home.offset + home.size


@seeded
@given(
    st.sampled_from(SEEDS),
    st.lists(
        st.tuples(st.integers(0, 400), st.integers(0, 3), st.sampled_from(PIECES) | st.binary(max_size=2))
    ),
)
def test_damaged_bytes(body, edits):
    for at, length, piece in edits:
        body = body[:at] + piece + body[at + length :]
    check_decoding(body)


@seeded
@given(st.sampled_from(NAMES), VALUES, st.sampled_from([None, *FLAT]))
def test_any_value_in_any_place(name, value, field):
    check_decoding(json.dumps(RICH | {name: FLAT | {field: value} if field else value}).encode())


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
