"""Every route under /v1 that takes a body takes it in gzip or deflate. test_oip.py has those of /v2."""

import gzip
import json
import zlib

import pytest
import torch

from tests.service.harness import EXAMPLE, assert_error, pack, random_qkv, tensors_of

GZIP = {"content-encoding": "gzip"}
PATHS = "attention", "merge", "tensors", "caches"


@pytest.mark.parametrize(("coding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
@pytest.mark.parametrize("rows", [3, 900])
def test_attention_gives_the_same_bits(server, coding, compress, rows):
    tensors, headers = random_qkv(rows, 9), {"content-encoding": coding}
    came = tensors_of(server.post(compress(pack(tensors)), headers=headers))
    assert torch.equal(came["out"], server.attend(tensors)["out"])
    text = json.dumps(EXAMPLE).encode()
    assert server.post(compress(text), headers=headers).json() == server.post(text).json()


def test_the_other_routes(server):
    def post(path, body, status=200):
        content = gzip.compress(body if isinstance(body, bytes) else json.dumps(body).encode())
        response = server.http.post(f"/v1/{path}", content=content, headers=GZIP)
        assert response.status_code == status, response.text
        return response.json()

    assert post("merge", {"out": [[[1, 2]], [[3, 4]]], "lse": [[0], [0]]})["out"] == [[2, 3]]
    ref = post("tensors", {"bias_values": [[0.25]]})["refs"]["bias_values"]
    assert server.http.delete(f"/v1/tensors/{ref}").status_code == 204

    cache = post("caches", {"kv_heads": 2, "head_dim": 64, "dtype": "float32"}, 201)["id"]
    server.attend(random_qkv(300), caches=json.dumps([cache]))
    file = server.http.get(f"/v1/caches/{cache}/export").content
    copy = post("caches/import", file, 201)["id"]
    assert server.http.get(f"/v1/caches/{copy}/export").content == file
    assert post("caches/import", file[:-9], 400)["code"] == "unreadable_body"
    assert post("caches/import", file + bytes(10**7), 400)["code"] == "unreadable_body"
    for each in cache, copy:
        assert server.http.delete(f"/v1/caches/{each}").status_code == 204


@pytest.mark.parametrize("path", PATHS)
def test_what_it_inflates_to_is_limited(cramped, path):
    bomb = gzip.compress(b"{" + b" " * 40_000_000, 1)
    assert_error(cramped.http.post(f"/v1/{path}", content=bomb, headers=GZIP), 413, "too_large", "4000000")
    cramped.wait_idle()


@pytest.mark.parametrize("path", [*PATHS, "caches/import"])
def test_a_broken_or_unknown_coding(server, path):
    for content, coding, fragment in (b"\x1f\x8b", "gzip", "cut short"), (b"{}", "br", "gzip or deflate"):
        response = server.http.post(f"/v1/{path}", content=content, headers={"content-encoding": coding})
        assert_error(response, 400, "unreadable_body", fragment)
