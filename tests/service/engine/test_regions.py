"""Shared memory for NVIDIA's client: the system's, and on a GPU CUDA's."""

import base64
import contextlib
import json
import os
import secrets
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from tests.service.harness import assert_error, assert_near, expected, random_qkv
from tests.service.triton_client import (
    MODEL,
    as_array,
    as_tensor,
    connect,
    described,
    http,
    inputs_of,
    refused,
)

KINDS = ["system", pytest.param("cuda", marks=pytest.mark.gpu)]
MB = 1 << 20


class Region:
    """It is registered under its name from `start` on."""

    def __init__(self, client, kind, size, start):
        self.client, self.kind, self.size, self.start = client, kind, size, start
        self.name = f"attnd-test-{secrets.token_hex(8)}"
        self.key = f"/{self.name}"
        if kind == "system":
            self.module = pytest.importorskip("tritonclient.utils.shared_memory")
            self.handle = self.module.create_shared_memory_region(self.name, self.key, start + size)
        else:
            self.module, self.start = pytest.importorskip("tritonclient.utils.cuda_shared_memory"), 0
            self.handle = self.module.create_shared_memory_region(self.name, size, 0)
        self.fill(np.full(size, 0xFF, np.uint8))

    def register(self, size=None):
        if self.kind == "system":
            self.client.register_system_shared_memory(self.name, self.key, size or self.size, self.start)
        else:
            handle = self.module.get_raw_handle(self.handle)
            self.client.register_cuda_shared_memory(self.name, handle, 0, size or self.size)

    def unregister(self, client=None):
        getattr(client or self.client, f"unregister_{self.kind}_shared_memory")(self.name)

    def status(self, name=""):
        return getattr(self.client, f"get_{self.kind}_shared_memory_status")(name)

    def fill(self, content):
        self.module.set_shared_memory_region(
            self.handle, [np.zeros(self.start, np.uint8), content][not self.start :]
        )

    def content(self):
        return self.module.get_contents_as_numpy(self.handle, np.uint8, [self.start + self.size])[
            self.start :
        ].copy()

    def put(self, tensors, offset=0):
        """Their inputs."""
        content, inputs = self.content(), []
        for name, tensor in tensors.items():
            content[offset : offset + tensor.nbytes] = as_array(tensor).reshape(-1).view(np.uint8)
            inputs.append(described(name, tensor).set_shared_memory(self.name, tensor.nbytes, offset))
            offset += tensor.nbytes
        self.fill(content)
        return inputs

    def output(self, name, size, offset=0):
        output = http.InferRequestedOutput(name)
        output.set_shared_memory(self.name, size, offset)
        return output

    def get(self, like, offset=0):
        content = self.content()[offset : offset + like.nbytes].copy()
        return as_tensor(content.view(as_array(like).dtype).reshape(like.shape))


@pytest.fixture
def client(server):
    with connect(server) as its_client:
        yield its_client


@pytest.fixture
def make(client):
    with contextlib.ExitStack() as stack:

        def make_region(kind, size=MB, start=24):
            region = Region(client, kind, size, start)
            stack.callback(region.module.destroy_shared_memory_region, region.handle)
            region.register()
            stack.callback(region.unregister)
            return region

        yield make_region


def infer_later(server, *arguments, **keywords):
    def infer():
        with connect(server) as client:
            return client.infer(MODEL, *arguments, **keywords)

    return infer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dtype", "offset"), [(torch.bfloat16, 0), (torch.float16, 3), (torch.float32, 4), (torch.float64, 1)]
)
def test_the_answer_is_in_the_region_and_nothing_else_changes(server, client, make, kind, dtype, offset):
    tensors = random_qkv(19, 70, dim=40, dtype=dtype) | {"mask_values": torch.arange(70) % 3 > 0}
    wanted = server.attend(tensors, mask="b", return_lse=True)
    source, target = make(kind), make(kind)
    outputs = [target.output("out", wanted["out"].nbytes + 50, offset), http.InferRequestedOutput("lse")]
    inputs = source.put(tensors, offset)
    before = source.content()
    result = client.infer(MODEL, inputs, outputs=outputs, parameters={"mask": "b"})

    assert torch.equal(target.get(wanted["out"], offset), wanted["out"])
    assert torch.equal(as_tensor(result.as_numpy("lse")), wanted["lse"])
    assert result.get_output("out")["shape"] == [1, 2, 19, 40]
    assert result.get_output("out")["parameters"]["shared_memory_byte_size"] == wanted["out"].nbytes
    assert (np.delete(target.content(), slice(offset, offset + wanted["out"].nbytes)) == 0xFF).all()
    assert np.array_equal(source.content(), before)


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_request_reads_the_region_afresh_and_may_answer_in_place(client, make, kind):
    region = make(kind)
    for seed in range(3):
        tensors = random_qkv(9, seed=seed)
        client.infer(MODEL, region.put(tensors), outputs=[region.output("out", tensors["q"].nbytes)])
        assert_near(region.get(tensors["q"]), expected(tensors))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("dim", "offset", "options"),
    [
        (64, 0, {"mask": "b", "bias": "alibi"}),
        (64, 2, {}),  # the inputs are copied
        (60, 0, {}),  # and padded
        (64, 0, {"q_lens": "[50]"}),  # the padding must be cleared
    ],
)
def test_a_repeated_request_follows_the_memory_and_its_name(server, client, make, kind, dim, offset, options):
    def check(region, seed):
        tensors = random_qkv(70, dim=dim, dtype=torch.float16, seed=seed)
        wanted = server.attend(tensors, return_lse=True, **options)
        places = {"out": MB // 2, "lse": MB // 4}
        outputs = [region.output(name, wanted[name].nbytes, at) for name, at in places.items()]
        region.fill(np.full(MB, 0xFF, np.uint8))
        client.infer(MODEL, region.put(tensors, offset), outputs=outputs, parameters=options)
        assert all(torch.equal(region.get(wanted[name], at), wanted[name]) for name, at in places.items())
        assert (region.content()[MB // 2 + wanted["out"].nbytes :] == 0xFF).all()

    first, second = make(kind), make(kind)
    replays = server.metric("attnd_engine_requests_total", path="replay")
    for seed in range(3):
        check(first, seed)
    if kind == "cuda" and "mask" in options:
        assert server.metric("attnd_engine_requests_total", path="replay") == replays + 2
    first.unregister()
    second.unregister()
    second.name = first.name
    second.register()
    check(second, 3)


@pytest.mark.parametrize("kind", KINDS)
def test_large_tensors_beside_one_in_the_body(client, make, kind):
    tensors, region = random_qkv(24_000, 3, heads=4), make(kind, 50 * MB)
    inputs = region.put({name: tensors[name] for name in "qv"}) + inputs_of({"k": tensors["k"]})
    client.infer(MODEL, inputs, outputs=[region.output("out", 25 * MB, 25 * MB)])
    assert_near(region.get(tensors["q"], 25 * MB), expected(tensors))


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_on_a_cache(server, client, make, kind):
    made = server.http.post("/v1/caches", json={"kv_heads": 2, "head_dim": 64, "dtype": "float32"}).json()
    whole, region, options = random_qkv(6), make(kind), {"caches": json.dumps([made["id"]]), "mask": "b"}
    try:
        client.infer(MODEL, region.put({n: t[:, :, :5] for n, t in whole.items()}), parameters=options)
        last = {name: tensor[:, :, 5:] for name, tensor in whole.items()}
        out = region.output("out", 512, 4096)
        with refused(422, "takes 8, and more for the keys in the caches"):
            client.infer(MODEL, region.put(last), "", [region.output("probs", 7, 8192)], parameters=options)
        with refused(422, "probs.shared_memory_byte_size is 47", "takes 48"):
            client.infer(
                MODEL, region.put(last), "", [out, region.output("probs", 47, 8192)], parameters=options
            )
        client.infer(MODEL, region.put(last), "", [out, region.output("probs", 48, 8192)], parameters=options)
        assert_near(region.get(last["q"], 4096), expected(whole, is_causal=True)[:, :, 5:])
        assert region.get(torch.empty(2, 6), 8192).sum(-1).tolist() == pytest.approx([1, 1])
        assert server.http.get(f"/v1/caches/{made['id']}").json()["lengths"] == [6]
    finally:
        server.http.delete(f"/v1/caches/{made['id']}")


@pytest.mark.parametrize("kind", KINDS)
def test_every_offset_and_size_is_checked(client, make, kind):
    region, tensors = make(kind, 4096), random_qkv(2)
    inputs = region.put(tensors)
    before = region.content()
    for size, offset, fragment in [
        (1024, 3073, "has 4096 bytes"),
        (1024, 2**63 - 1, "has 4096 bytes"),
        (1024, 2**64 - 1024, "shared_memory_offset of q"),
        (1024, -1, "shared_memory_offset of q"),
        (1023, 0, "takes 1024"),
    ]:
        inputs[0] = described("q", tensors["q"]).set_shared_memory(region.name, size, offset)
        with refused(422, fragment):
            client.infer(MODEL, inputs)
    inputs = region.put(tensors)
    for outputs, fragment in [
        ([region.output("out", 1024, 3073)], "has 4096 bytes"),
        ([region.output("out", 1023, 3072)], "takes 1024"),
        ([region.output("out", 1024), region.output("lse", 16, 1023)], "overlap"),
    ]:
        with refused(422, fragment):
            client.infer(MODEL, inputs, outputs=outputs)
    with refused(422, "other than 0 and 1"):  # the region's other bytes are 255
        mask = http.InferInput("mask_values", [2], "BOOL").set_shared_memory(region.name, 2, 4000)
        client.infer(MODEL, [*inputs, mask])
    with refused(422, "q_lens is in shared memory"):
        client.infer(
            MODEL, [*inputs, http.InferInput("q_lens", [1], "INT8").set_shared_memory(region.name, 1)]
        )
    assert np.array_equal(region.content(), before)
    client.infer(MODEL, inputs, outputs=[region.output("out", 1024, 3072)])
    assert_near(region.get(tensors["q"], 3072), expected(tensors))


@pytest.mark.parametrize("kind", KINDS)
def test_registering(client, make, kind):
    region, other = make(kind, 2 * MB), "cuda" if kind == "system" else "system"
    own = {"key": f"/{region.name}", "offset": 24} if kind == "system" else {"device_id": 0}
    assert (
        region.status() == region.status(region.name) == [{"name": region.name, "byte_size": 2 * MB, **own}]
    )
    assert getattr(client, f"get_{other}_shared_memory_status")() == []
    with refused(422, "registered already"):
        region.register()
    with refused(422, f"is {kind} memory"):
        getattr(client, f"unregister_{other}_shared_memory")(region.name)
    getattr(client, f"unregister_{other}_shared_memory")()
    assert region.status()

    getattr(client, f"unregister_{kind}_shared_memory")()
    with refused(404, "register it"):
        client.infer(MODEL, region.put(random_qkv(2)))
    with refused(404, "register it"):
        region.status(region.name)
    with refused(422, "byte_size"):
        region.register(2 * MB + 1)
    assert region.status() == []


def test_a_key_names_a_file_of_shared_memory_and_nothing_else(client, tmp_path):
    (tmp_path / "file").write_bytes(bytes(8))
    link = f"/dev/shm/attnd-test-{secrets.token_hex(8)}"
    os.symlink(tmp_path / "file", link)
    try:
        for key in f"../..{tmp_path}/file", os.path.basename(link), "..", "/", "/attnd-test-absent", "a\0":
            with refused(422, "key is"):
                client.register_system_shared_memory("r", key, 8)
    finally:
        os.unlink(link)


def test_a_handle_that_is_none(server):
    path, fields = "/v2/cudasharedmemory/region/r/register", {"device_id": 0, "byte_size": 8}
    answer = server.http.post(path, json=fields | {"raw_handle": {"b64": "AAAA"}})
    assert_error(answer, 422, "invalid_request", "raw_handle", "64 bytes")
    fields["raw_handle"] = {"b64": base64.b64encode(bytes(64)).decode()}
    has_gpu = torch.cuda.is_available()
    answer = server.http.post(path, json=fields)
    assert_error(answer, 422, "invalid_request", "IPC and PID namespaces" if has_gpu else "runs on the CPU")
    answer = server.http.post(path, json=fields | {"device_id": 9})
    assert_error(answer, 422, "invalid_request", "device_id is 9" if has_gpu else "runs on the CPU")


def test_a_region_that_shrinks_harms_only_its_own_requests(client, make):
    region, tensors = make("system"), random_qkv(2)
    inputs = region.put(tensors)
    os.truncate(f"/dev/shm/{region.name}", 1500)
    with refused(422, "has shrunk"):
        client.infer(MODEL, inputs)
    with refused(422, "has shrunk"):
        client.infer(MODEL, inputs_of(tensors), outputs=[region.output("out", 1024, 1024)])
    assert os.path.getsize(f"/dev/shm/{region.name}") == 1500


@pytest.mark.parametrize("kind", KINDS)
def test_unregistering_waits_for_the_request_under_way(server, make, kind):
    tensors, region = random_qkv(16384 if torch.cuda.is_available() else 2048, heads=4), make(kind, 64 * MB)
    wanted, offset = server.attend(tensors)["out"], 48 * MB
    inputs, outputs = region.put(tensors), [region.output("out", wanted.nbytes, offset)]

    def unregister():
        with connect(server) as client:
            region.unregister(client)
        return region.get(wanted, offset)

    with server.paused():
        early, found, late = server.line_up(
            infer_later(server, inputs, outputs=outputs), unregister, infer_later(server, inputs)
        )
    assert torch.equal(found.result(), wanted)
    assert early.result().get_output("out")
    with refused(404, "register it"):
        late.result()
    assert not any(region.name in file.path for file in server.engine().open_files())


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_is_written_after_a_timeout(server, client, make, kind):
    region, tensors = make(kind), random_qkv(2)
    inputs = region.put(tensors)
    before = region.content()
    with server.paused(), refused(504):
        client.infer(MODEL, inputs, outputs=[region.output("out", 1024, 4096)], timeout=20_000)
    server.wait_idle()
    assert np.array_equal(region.content(), before)


@pytest.mark.gpu
def test_a_caller_that_dies_with_its_region_registered(server, client):
    script = f"""
import os, tritonclient.http as http, tritonclient.utils.cuda_shared_memory as memory
handle = memory.create_shared_memory_region("orphan", {2 * MB}, 0)
client = http.InferenceServerClient("127.0.0.1:{server.port}")
client.register_cuda_shared_memory("orphan", memory.get_raw_handle(handle), 0, {2 * MB})
os._exit(0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    time.sleep(1)  # for the driver to tear the process down
    inputs = [described(n, t).set_shared_memory("orphan", t.nbytes) for n, t in random_qkv(2).items()]
    assert client.infer(MODEL, inputs).as_numpy("out").shape == (1, 2, 2, 64)
    client.unregister_cuda_shared_memory("orphan")
    assert server.metric("attnd_engine_restarts_total") == 0


def test_it_is_off_unless_the_flag_is_given(cramped):
    with connect(cramped) as client:
        assert not any("shared_memory" in name for name in client.get_server_metadata()["extensions"])
        with refused(422, "--shared-memory system"):
            client.register_system_shared_memory("r", "/r", 8)
        with refused(422, "--shared-memory cuda"):
            client.register_cuda_shared_memory("r", base64.b64encode(bytes(64)), 0, 8)
        with refused(422, "--shared-memory is off"):
            client.infer(
                MODEL, [described(n, t).set_shared_memory("r", 1024) for n, t in random_qkv(2).items()]
            )
        client.unregister_system_shared_memory()
        assert client.get_system_shared_memory_status() == []
