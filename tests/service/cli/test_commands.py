"""`attnd explain` and `attnd run`, and the files that `run` and `check` read."""

import json
import os
import resource
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import attnd_kernels
from tests.cases import ATTENTION
from tests.service.commands import assert_refused, attnd, write
from tests.service.harness import EXAMPLE, EXAMPLE_OUT, environment, pack, random_qkv

QKV = random_qkv(5, 7, dim=8)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in.safetensors", QKV)


def run(*arguments, **variables):
    outcome = attnd("run", *arguments, "-o", "out.safetensors", **variables)
    assert outcome.status == 0, outcome
    return safetensors.torch.load(Path("out.safetensors").read_bytes())


def command(*arguments, flags=(), **keywords):
    line = [sys.executable, *flags, "-m", "attnd", *arguments]
    return subprocess.run(line, capture_output=True, env=environment(), **keywords)


def test_explain_draws_the_mask():
    assert attnd("explain", "b:1,0", "--sq", 2, "--sk", 4, "--bias", "a:1").out.splitlines() == [
        "mask     b(1:0), the band g:0,3",
        "bias     alibi[1]",
        "visible  4 of 2 x 4 pairs (50.0%)",
        "",
        "   0     3",
        "0  . # # .",
        "1  . . # #",
        "",
        "Rows run down and keys across. # is visible.",
    ]
    assert "6 of 3 x 3" in attnd("explain", "causal", "--sk", 3).out
    assert "0 of 0 x 5" in attnd("explain", "b", "--sq", 0, "--sk", 5).out
    tiled = attnd("explain", "b", "--sq", 128, "--tile", "64x32").out
    assert "2 skipped, 4 edge, 2 interior" in tiled and " 0  + + . .\n64  # # + +\n" in tiled


def test_explain_gives_the_servers_answers(server, tmp_path):
    query = {"mask": "b:128,0,4", "sq": 512, "sk": 1024}
    arguments = "explain", query["mask"], "--sq", 512, "--sk", 1024
    wanted = server.http.get("/v1/explain", params=query).json()
    wanted["tiles"] = server.http.get("/v1/tiles", params=query).json()
    assert json.loads(attnd(*arguments, "--tile", 64, "--format", "json").out) == wanted
    assert attnd(*arguments, "-o", "mask.svg") == (0, "", "")
    drawn = server.http.get("/v1/explain", params=query, headers={"accept": "image/svg+xml"})
    assert (tmp_path / "mask.svg").read_text() == drawn.text


def test_only_computing_loads_torch(server):
    for arguments, status, printed in [
        (["--help"], 0, b"check"),
        (["explain", "b:128,0", "--sq", "512", "--sk", "1024"], 0, b"66,048 of 512 x 1,024"),
        (["check", "in.safetensors"], 2, b""),
        (["run", "in.safetensors", "-o", "out.safetensors", "--url", str(server.http.base_url)], 0, b""),
    ]:
        result = command(*arguments, flags=["-X", "importtime"])
        assert result.returncode == status and printed in result.stdout
        assert b"attnd.cli" in result.stderr and b" torch" not in result.stderr


def test_run_gives_every_known_answer_and_check_agrees(tmp_path):
    for case in ATTENTION:
        (tmp_path / "in.json").write_text(json.dumps(case["request"]))
        tensors = run("in.json")
        for name, wanted in case["answer"].items():
            came, wanted = tensors[name].double().numpy(), np.array(wanted, float)
            np.testing.assert_allclose(came.ravel(), wanted.ravel(), 1e-4, 1e-4, err_msg=case["name"])
        outcome = attnd("check", "out.safetensors")
        assert outcome.status == 0, (case["name"], outcome)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_flags_win_over_metadata_here_and_on_a_server(server, tmp_path, dtype):
    tensors = random_qkv(6, 6, heads=6, batch=2, dim=6, dtype=dtype) | {"sink_logits": torch.ones(6)}
    in_file = {"mask": "t", "softcap": 9, "scale": 2, "return_probs": True, "format": "pt"}
    write(tmp_path / "in.safetensors", tensors | in_file | {"q_lens": torch.tensor([6, 4])})
    flags = [
        "--mask",
        "b:2,0",
        "--bias",
        "alibi",
        "--layout",
        "bshd",
        "--v-layout",
        "bhds",
        "--scale",
        "null",
    ]
    flags += ["--kv-lens", "3, 5", "--return-lse", "--no-return-probs"]
    options = {"mask": "b:2,0", "bias": "alibi", "layout": "bshd", "v_layout": "bhds", "softcap": 9}
    options |= {"q_lens": [6, 4], "kv_lens": [3, 5], "return_lse": True}
    here = run("in.safetensors", *flags, "--device", "cpu", "--backend", "cpu")
    assert here.keys() == {*tensors, "out", "lse"}
    assert all(torch.equal(here[name], tensor) for name, tensor in tensors.items())
    assert all(map(torch.equal, (here["out"], here["lse"]), attnd_kernels.attention(**tensors, **options)))

    there = run(
        "in.safetensors", *flags, "--url", server.http.base_url, "--timeout-ms", 1e5, "--outputs-only"
    )
    wanted = server.attend(tensors, **{name: json.dumps(value) for name, value in options.items()})
    assert there.keys() == wanted.keys() and all(torch.equal(there[name], wanted[name]) for name in wanted)
    assert attnd("check", "in.safetensors", "out.safetensors").status == 0


def test_run_uses_a_servers_caches_and_resident_tensors(server, pool, tmp_path):
    cache = pool.create(kv_heads=2, head_dim=8, v_head_dim=8, dtype="float32")
    url, wanted = ["--url", server.http.base_url], server.attend(QKV)["out"]
    appended = run("in.safetensors", *url, "--caches", cache.id, "--positions", 0, "--layer", 0)
    torch.testing.assert_close(appended["out"], wanted)
    assert_refused(attnd("check", "out.safetensors"), "caches came")
    write(tmp_path / "q.safetensors", {"q": QKV["q"]})
    torch.testing.assert_close(run("q.safetensors", *url, "--caches", cache.id)["out"], wanted)
    refs = server.http.post("/v1/tensors", content=pack({name: QKV[name] for name in "kv"})).json()["refs"]
    assert torch.equal(run("q.safetensors", *url, "--refs", json.dumps(refs))["out"], wanted)
    for ref in refs.values():
        server.http.delete(f"/v1/tensors/{ref}")
    stale = attnd("run", "in.safetensors", "-o", "x", *url, "--caches", cache.id, "--positions", 3)
    assert_refused(stale, "positions")
    late = attnd("run", "in.safetensors", "-o", "x", *url, "--timeout-ms", 1e-6)
    assert late.status == 1 and "timeout_ms" in late.err and not (tmp_path / "x").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "in.json").write_text(json.dumps(EXAMPLE, indent=1), encoding, newline="\r\n")
    np.testing.assert_allclose(run("in.json")["out"], EXAMPLE_OUT, rtol=1e-6)
    assert run("in.json", "--dtype", "bfloat16")["out"].dtype == torch.bfloat16
    assert attnd("check", "out.safetensors").status == 0


def test_a_servers_answer_is_checked_beside_its_request(server, tmp_path):
    request = EXAMPLE | {"return_lse": True, "return_probs": True}
    (tmp_path / "in.json").write_text(json.dumps(request))
    (tmp_path / "answer.json").write_bytes(server.post(request).content)
    assert attnd("check", "in.json", "answer.json").status == 0


def test_pipes_are_read_and_written_and_links_are_followed(tmp_path):
    for name in "source", "sink":
        os.mkfifo(name)
    content, received = pack(QKV), []
    threading.Thread(target=(tmp_path / "source").write_bytes, args=[content], daemon=True).start()
    reader = threading.Thread(target=lambda: received.append((tmp_path / "sink").read_bytes()), daemon=True)
    reader.start()
    assert attnd("run", "source", "-o", "sink").status == 0
    reader.join()
    (tmp_path / "in.safetensors").chmod(0o600)
    (tmp_path / "out.safetensors").symlink_to("in.safetensors")
    run("in.safetensors")  # over its own input
    assert (tmp_path / "sink").is_fifo() and (tmp_path / "out.safetensors").is_symlink()
    assert [(tmp_path / "in.safetensors").read_bytes()] == received
    assert (tmp_path / "in.safetensors").stat().st_mode & 0o777 == 0o600


def test_a_failed_write_leaves_the_old_file_and_no_other(server, tmp_path):
    (tmp_path / "out.safetensors").write_text("old")
    arguments = "run", "-", "-o", "out.safetensors", "--url", str(server.http.base_url)
    result = command(
        *arguments, input=pack(QKV), preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
    )
    assert (result.returncode, result.stderr) == (
        1,
        b"attnd run: cannot write out.safetensors: File too large\n",
    )
    assert {file.name for file in tmp_path.iterdir()} == {"in.safetensors", "out.safetensors"}
    assert (tmp_path / "out.safetensors").read_text() == "old"


RUN = "run in.safetensors -o out.safetensors"


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ("explain b:1", "invalid mask value: b:1"),
        ("explain b --bias a:7", "invalid bias rank"),
        ("explain causal --sq 2 --sk 3", "top_left"),
        ("explain b --sq 1.5", "--sq"),
        ("explain b --tile 0", "--tile"),
        ("explain b --sq 1e6 --tile 64", "at least 977"),
        ("explain b --tile 4 --format svg", "--tile"),
        ("explain b -o mask.png", ".svg"),
        ("run in.safetensors", "--output"),
        ("run in.safetensors -o nowhere/out", "a folder that exists"),
        ("run in.safetensors -o out.json", "safetensors"),
        ("run absent -o out", "cannot read absent: No such file"),
        ("run . -o out", "Is a directory"),
        (f"{RUN} --mask causal", "top_left"),
        (f"{RUN} --mask=", "mask is empty"),
        (f"{RUN} --scale big", 'scale is "big"'),
        (f"{RUN} --q-lens 1,2", "q_lens lists 2"),
        (f"{RUN} --q-lens one", "q_lens is"),
        (f"{RUN} --dtype float16", "q came as float32"),
        (f"{RUN} --caches a.b", "--url"),
        (f"{RUN} --api-key k", "--url"),
        (f"{RUN} --device cuda:99", "--device cpu"),
        (f"{RUN} --device cpu --backend hopper", "hopper"),
    ],
)
def test_bad_arguments(tmp_path, line, fragment):
    assert_refused(attnd(*line.split()), fragment)
    assert [file.name for file in tmp_path.iterdir()] == ["in.safetensors"]


@pytest.mark.parametrize(
    ("content", "fragment"),
    [
        (b"", "bad: the file is empty"),
        (pack(QKV)[:-1], "bytes of data"),
        (pack(QKV)[:20], "cut short"),
        (b"PK\x03\x04" + bytes(range(1, 99)), "torch.save, but is damaged"),
        (b"PK\x03\x04\0\0\0\0" + bytes(99), "torch.save"),
        (b"\x1f\x8b\x08\0\0\0\0\0" + bytes(99), "gzip"),
        (b"version https://git-lfs", "Git LFS"),
        (b'{"q": [[1]],}', "trailing comma"),
        (json.dumps(EXAMPLE | {"mask": ""}).encode(), "mask is empty"),
        (pack({"query": QKV["q"]}), "use q"),
        (pack(QKV | {"o": QKV["q"]}), "use out"),
        (pack(QKV | {"expected": QKV["q"]}), "the names are q, k, v, out, lse, probs, bias_values"),
        (pack(QKV, is_causal="true"), "use mask"),
        (pack(QKV | {"scale": torch.ones(1)}), "is an option"),
        (pack(QKV | {"q_lens": torch.ones(1)}), "integers on one axis"),
        (pack(QKV | {"mask_values": torch.full((7,), 2)}), "other than 0 and 1"),
        (pack(QKV | {"k": QKV["k"].half()}), "q's dtype"),
        (pack({"q": QKV["q"].to(torch.float8_e5m2)}), "F8_E5M2"),
        (pack({}), "q is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(tmp_path, content, fragment):
    (tmp_path / "bad").write_bytes(content)
    assert_refused(attnd("run", "bad", "-o", "out"), fragment)
    assert_refused(attnd("check", "bad"), fragment)
