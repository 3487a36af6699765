"""The programs that deployments are run and checked with. scripts/install-tools.sh installs them."""

import contextlib
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import pytest

from tests.service.harness import wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
INSTALLED = Path(sys.executable).parent, ROOT / ".venv/tools/bin", ROOT / ".venv/tools/npm/node_modules/.bin"
PATH = os.pathsep.join([*map(str, INSTALLED), os.environ["PATH"], "/usr/sbin"])

_hosts = itertools.count()


def tool(name):
    if not (path := shutil.which(name, path=PATH)):
        pytest.skip(f"needs {name}: see scripts/install-tools.sh")
    return path


def attempt(*command, cwd=None, **variables):
    """Runs with no more of the environment than a search path, so that no setting of the user's gets in."""
    variables = {"PATH": PATH, "HOME": "/nonexistent"} | variables
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd, env=variables)


def output(*command, **keywords):
    done = attempt(*command, **keywords)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_health(host, port):
    """As the image does."""
    script = DEPLOY / "image/health.py"
    return attempt(sys.executable, "-I", "-S", script, ATTND_HOST=host, ATTND_PORT=str(port))


def poll(condition, seconds=120):
    """For what is costly to ask, and slow to come."""
    return wait_until(lambda: condition() or time.sleep(0.15), seconds)


def new_host():
    """A loopback address of its own, so that no other test can take a port on it."""
    return f"127.{100 + os.getpid() % 100}.{os.getpid() // 100 % 256}.{1 + next(_hosts) % 254}"


def free_port():
    with socket.create_server((new_host(), 0)) as probe:
        return probe.getsockname()[1]


def certificate(folder, host):
    """A self-signed certificate's file, with its key beside it as HAProxy looks for it."""
    path = folder / "tls.pem"
    key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{path}.key"
    names = "-subj", "/CN=attnd", "-addext", f"subjectAltName=IP:{host}"
    output(tool("openssl"), "req", "-x509", *key, *names, "-out", path)
    return path


class Daemon:
    """A program that runs until the block ends. pytest shows its log after a failure."""

    def __init__(self, *command, **variables):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                env={"PATH": PATH, "TMPDIR": self._folder.name} | variables,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self.log()[-4000:])
        self._folder.cleanup()

    def log(self):
        return self._log.read_text()

    def answers(self, http, url):
        assert self.process.poll() is None, self.log()
        with contextlib.suppress(httpx.TransportError):
            return http.get(url).is_success
