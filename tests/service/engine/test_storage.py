"""Caches that store fp8, or k alone; and the stored formats, which every later release must open."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

import attnd
from attnd_kernels import reference
from tests.service.caches import Shape
from tests.service.harness import assert_error, assert_near, pack
from tests.service.tiers import Lasting

DATA = Path(__file__).parents[1] / "data"
FP8 = "float8_e4m3fn"
SIZES = {"layers": 2, "kv_heads": 1, "head_dim": 8, "dtype": "float16", "ttl_seconds": 1e9}
KINDS = {
    "plain": {},
    "window": {"window": [20, None], "sink_tokens": 3},
    "latent": {"v_from_k": 6},
    "fp8": {"storage_dtype": FP8},
    "all": {"window": [20, None], "sink_tokens": 3, "v_from_k": 6, "storage_dtype": FP8},
}
LENGTHS, LAST_APPEND = [300, 5], 4


def tokens(length, step):
    index = torch.arange(length * 8).reshape(length, 1, 8)
    return ((index * step + index // 8) % 23 - 11).half() / 8


def filled(client, fields, **more):
    cache = client.create_cache(**SIZES, **fields, **more)
    for layer, length in enumerate(LENGTHS):
        k, v = tokens(length, 7), tokens(length, 5)
        for part in slice(length - LAST_APPEND), slice(length - LAST_APPEND, None):
            cache.append(k[part], None if "v_from_k" in fields else v[part], layer=layer, layout="shd")
    return cache


def quantised(x):
    scale = (x.float().abs().amax(2, keepdim=True) / 448).clamp(min=2**-126)
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def stored_parts(fields, length):
    """As docs/caches.md defines them, and the k and v that attention is then over."""
    n, k, v = fields.get("v_from_k"), tokens(length, 7), tokens(length, 5)
    if "storage_dtype" not in fields:
        return ({"k": k}, k, k[..., :n]) if n else ({"k": k, "v": v}, k, v)
    (k8, k_scale), (v8, v_scale) = quantised(k[..., :n]), quantised(v)
    if n:
        latent = k8.double() * k_scale
        parts = {"k": k8.view(torch.uint8), "k_rotary": k[..., n:], "k_scale": k_scale}
        return parts, torch.cat([latent, k[..., n:]], 2), latent
    parts = {"k": k8.view(torch.uint8), "v": v8.view(torch.uint8), "k_scale": k_scale, "v_scale": v_scale}
    return parts, k8.double() * k_scale, v8.double() * v_scale


def write_file(fields, **changes):
    """Version 2, with none of the server's code."""
    starts, tensors = [LENGTHS[0] - LAST_APPEND - 20 if "window" in fields else 0, 0], {}
    for layer, (length, start) in enumerate(zip(LENGTHS, starts, strict=True)):
        kept = [n for n in range(length) if n < 3 or n >= start]
        tensors |= {f"{name}.{layer}": part[kept] for name, part in stored_parts(fields, length)[0].items()}
    metadata = {"format": "attnd-cache", "version": 2, "layers": 2, "kv_heads": 1, "head_dim": 8}
    metadata |= {"v_head_dim": fields.get("v_from_k", 8), "dtype": "float16", "ttl_seconds": 1e9}
    metadata |= {"storage_dtype": "float16", "v_from_k": None, "window": None, "sink_tokens": 0} | fields
    metadata |= {"lengths": LENGTHS, "starts": starts} | changes
    metadata = {n: v if type(v) is str else json.dumps(v, separators=(",", ":")) for n, v in metadata.items()}
    lines = [f"{name}={text}\n" for name, text in metadata.items()]
    lines += [f"{n}={len(t)},{hashlib.sha256(t.numpy().tobytes()).hexdigest()}\n" for n, t in tensors.items()]
    checksum = torch.tensor(list(hashlib.sha256("".join(lines).encode()).digest()), dtype=torch.uint8)
    return pack(tensors | {"sha256": checksum}, **metadata)


def assert_attends(cache, fields, lengths=LENGTHS):
    mask = {"type": "window", "left": 20, "right": 0, "sink_tokens": 3, "align": "bottom_right"}
    options = {"mask": mask if "window" in fields else "b", "scale": 0.3, "layout": "shd"}
    q = tokens(2, 3).expand(-1, 2, -1)
    assert cache.lengths == lengths
    for layer, length in enumerate(lengths):
        _, k, v = stored_parts(fields, length)
        wanted = reference.attention(q.double(), k.double(), v.double(), **options)
        assert_near(cache.attention(q, layer=layer, **options), wanted)


def exported(cache, folder):
    cache.export(folder / "exported")
    return (folder / "exported").read_bytes()


@pytest.fixture
def client(server):
    with attnd.Client(str(server.http.base_url)) as its_client:
        yield its_client


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_the_file_of_version_2_is_as_documented(client, tmp_path, kind):
    fields = KINDS[kind]
    with filled(client, fields) as cache, client.import_cache(write_file(fields)) as twin:
        assert exported(cache, tmp_path) == exported(twin, tmp_path)
        checksums = (
            safetensors.torch.load(file)["sha256"] for file in (exported(cache, tmp_path), write_file(fields))
        )
        assert torch.equal(*checksums)
        assert fields.items() <= twin.describe().items()
        assert_attends(cache, fields)
        assert_attends(twin, fields)


@pytest.mark.parametrize("kind", ["latent", "fp8", "all"])
def test_steps_retries_forks_and_drafts(client, kind):
    fields, k, v = KINDS[kind], tokens(8, 7), tokens(8, 5)

    def step(cache, token, source=None, **options):
        new = slice(source or token, (source or token) + 1)
        pair = k[new], None if "v_from_k" in fields else v[new]
        return cache.attention(k[new], *pair, layer=1, layout="shd", scale=0.3, **options)

    with filled(client, fields) as cache, cache.fork() as fork:
        assert torch.equal(step(cache, 5), step(cache, 5, positions=[5]))
        with pytest.raises(attnd.PositionMismatch):
            step(cache, 5, source=6, positions=[5])
        assert_attends(cache, fields, [300, 6])
        assert_attends(fork, fields)
    with client.create_cache(
        **SIZES | {"layers": 1} | {n: fields[n] for n in fields.keys() - KINDS["window"].keys()}
    ) as cache:
        order = [0, 1, 7, 2, 7, 3]
        cache.append(k[order], None if "v_from_k" in fields else v[order], layout="shd")
        cache.truncate(2, [3, 5])
        assert_attends(cache, fields, [4])


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ({"storage_dtype": "int8"}, "storage_dtype is"),
        ({"storage_dtype": "float32"}, "storage_dtype is float32"),
        ({"storage_dtype": FP8, "dtype": "float64"}, "dtype must not be float64"),
        ({"v_from_k": 65}, "v_from_k is 65"),
        ({"v_from_k": 32}, "v_head_dim is 64"),
        ({"head_dim": 576}, "head_dim is 576"),
        ({"head_dim": 577, "v_from_k": 64}, "head_dim is 577"),
    ],
)
def test_fields_that_do_not_fit_are_named(pool, fields, fragment):
    assert_error(pool.try_create(Shape(), **fields), 422, "invalid_request", fragment)


def test_a_step_that_does_not_fit_the_stored_form_names_the_field(client):
    q = tokens(2, 7).reshape(2, 1, 1, 8)
    with filled(client, {}) as plain, filled(client, KINDS["fp8"]) as fp8:
        with pytest.raises(attnd.InvalidRequest, match=f"storage_dtype is {FP8}, but .* first's: absent"):
            client.attention(q, q, q, caches=[plain, fp8])
        assert plain.describe()["lengths"] == fp8.describe()["lengths"] == LENGTHS
    with filled(client, KINDS["latent"]) as latent, pytest.raises(attnd.InvalidRequest, match="v_layout"):
        latent.attention(q[:1], q[:1], scale=1.0, v_layout="bhds")


@pytest.mark.parametrize(
    ("changes", "status", "fragment"),
    [
        ({"starts": [301, 0]}, 400, "starts at 301"),
        ({"starts": [276, 2]}, 400, "layer 1 starts at 2"),
        ({"starts": [275, 0]}, 400, "k.0 is"),
        ({"lengths": [300]}, 400, "lengths in its metadata has 1 entries"),
        ({"lengths": [2**31, 5], "starts": [2**31 - 24, 0]}, 413, "2147483648 tokens"),
        ({"window": "wide"}, 400, "window in its metadata"),
        ({"storage_dtype": "bfloat16"}, 400, "storage_dtype in its metadata"),
        ({"v_head_dim": 8}, 422, "v_head_dim is 8"),
    ],
)
def test_a_bad_file_of_version_2_is_named(server, changes, status, fragment):
    response = server.http.post("/v1/caches/import", content=write_file(KINDS["all"], **changes))
    assert (response.status_code, fragment in response.text) == (status, True), response.text


def test_the_stored_file_of_version_2_still_imports(client, tmp_path):
    with client.import_cache(DATA / "cache-v2.safetensors") as cache:
        assert_attends(cache, KINDS["all"])
        assert exported(cache, tmp_path) == (DATA / "cache-v2.safetensors").read_bytes()


def test_the_stored_folder_of_version_1_still_opens(tmp_path):
    """It has a cache of each of KINDS under its name, and a fork of "plain" that crashed after a truncate."""
    folder = shutil.copytree(DATA / "state-folder-v1", tmp_path / "state")
    with Lasting(folder) as lasting, attnd.Client(lasting.url) as client:
        caches = {cache.name: cache for cache in client.list_caches()}
        assert {name: cache.recovered for name, cache in caches.items()} == dict.fromkeys(KINDS, False) | {
            "fork": True
        }
        for kind, fields in KINDS.items():
            assert_attends(caches[kind], fields)
        k, v = (tokens(5, step)[-LAST_APPEND:] for step in (7, 5))
        caches["plain"].attention(k, k, v, layer=1, layout="shd", positions=[5 - LAST_APPEND])
        assert_attends(client.cache(caches["fork"].id, recovered=True), {}, [200, 5])
        assert lasting.server.metric("attnd_state_errors_total") == 0
        tables = sum(cache.describe()["bytes"] % 4096 for cache in caches.values())
        assert lasting.server.metric("attnd_cache_total_bytes") - tables == lasting.held("disk")
