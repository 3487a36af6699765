"""The Dockerfile, as far as it can be checked with no container engine."""

import json
import re
import socket
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import PurePath

import pytest

from attnd_kernels.backends.gpu.compiler import PREBUILT
from tests.deploy.settings import DOCKERFILE, image_stage, image_variables, settings_in
from tests.deploy.tools import ROOT, attempt, check_health, new_host, tool


def test_hadolint_finds_nothing():
    done = attempt(tool("hadolint"), "--failure-threshold", "style", ROOT / "Dockerfile")
    assert (done.returncode, done.stdout) == (0, "")


def test_torch_is_pinned_as_in_a_clone():
    pins = [
        set(re.findall(r"torch==[\w.+]+", text))
        for text in (DOCKERFILE, (ROOT / "scripts/install.sh").read_text())
    ]
    assert pins[0] == pins[1]
    assert len(pins[0]) == 2


def test_the_context_holds_all_that_the_build_reads():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = [
        path for line in re.findall(r"^COPY (?!--from)(.*) \S+$", DOCKERFILE, re.M) for path in line.split()
    ]
    needed = {path for path in copied if not path.startswith(("--", "."))}
    needed |= {
        project["project"]["readme"],
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
    }
    allowed = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    for path in needed:
        assert (ROOT / path).exists()
        assert any(PurePath(path).is_relative_to(folder) for folder in allowed), path


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_target_serves_on_its_device_and_writes_to_its_volume(target):
    stage, variables, settings = image_stage(target), image_variables(target), settings_in(target, {})
    assert (settings.device, settings.host, settings.port) == (target, "0.0.0.0", int(stage["EXPOSE"]))
    assert stage["USER"] == "10001:10001"
    assert json.loads(stage["ENTRYPOINT"]) + json.loads(stage["CMD"]) == ["tini", "--", "attnd", "serve"]
    for name in ["TMPDIR"] + ["TRITON_CACHE_DIR"] * (target == "cuda"):
        assert PurePath(variables[name]).is_relative_to(stage["VOLUME"])


def test_the_cuda_image_loads_the_kernels_that_it_builds():
    folder = image_variables("cuda")[PREBUILT]
    assert f" -m attnd_kernels.prebuild {folder} " in image_stage("cuda-kernels")["RUN"]
    assert f"COPY --from=cuda-kernels {folder} {folder}\n" in DOCKERFILE
    assert not PurePath(folder).is_relative_to(image_stage("cuda")["VOLUME"])  # a mount would hide them


def test_the_health_check_fails_where_nothing_listens():
    with socket.socket() as bound:
        bound.bind((new_host(), 0))
        done = check_health(*bound.getsockname())
    assert done.returncode == 1
    assert "no answer" in done.stderr


def test_the_health_check_asks_loopback_of_a_server_on_all_addresses():
    class NotReady(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(503, explain=f"asked for {self.path}")

    with HTTPServer(("127.0.0.1", 0), NotReady) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        done = check_health("0.0.0.0", server.server_port)
    assert done.returncode == 1
    assert "asked for /health/ready" in done.stderr
