"""Starting and stopping."""

import contextlib
import os
import signal
import socket
import subprocess

import psutil
import pytest
import torch

from attnd.cli import parse_settings
from attnd.settings import Settings
from tests.service.harness import (
    COMMAND,
    EXAMPLE,
    EXAMPLE_OUT,
    Server,
    assert_answer,
    assert_error,
    environment,
    wait_until,
)


def run(*flags):
    return subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=120, env=environment())


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


def test_flags_win_over_the_environment():
    variables = {"ATTND_PORT": "1", "ATTND_HOST": "::1", "ATTND_MAX_FLOPS": "1.5e12", "ATTND_DEVICE": "bad"}
    settings = parse_settings(["serve", "--port", "2", "--device", "cuda:1"], variables)
    assert settings == Settings(host="::1", port=2, device="cuda:1", max_flops=15 * 10**11)


def test_the_port_that_kubernetes_injects_is_ignored():
    assert parse_settings(["serve"], {"ATTND_PORT": "tcp://10.0.0.7:80"}).port == 8000


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("port", "65536"),
        ("port", "http"),
        ("device", "gpu"),
        ("max-body-bytes", "1GB"),
        ("max-flops", "0.5"),
        ("max-queue-bytes", "0"),
        ("max-queue-requests", "-1"),
        ("replica", "a.b"),
        ("api-key", ""),
    ],
)
def test_bad_settings_are_named(capsys, name, value):
    variable = f"ATTND_{name.upper().replace('-', '_')}"
    for flags, variables, named in [
        ([f"--{name}={value}"], {}, f"--{name}:"),
        ([], {variable: value}, variable),
    ]:
        with pytest.raises(SystemExit, match="2"):
            parse_settings(["serve", *flags], variables)
        assert named in capsys.readouterr().err


def test_an_unknown_flag_fails():
    result = run("--max-body", "5")
    assert result.returncode == 2 and "--max-body" in result.stderr


def test_a_taken_port_fails():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = run("--port", port)
    assert result.returncode == 1
    assert (
        f"--port {port}" in result.stderr and "in use" in result.stderr and "Traceback" not in result.stderr
    )


def test_a_missing_gpu_fails():
    device = "cuda:99" if torch.cuda.is_available() else "cuda"
    result = run("--port", "0", "--device", device)
    assert result.returncode == 1
    assert f"--device is {device}, but" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_finishes_the_admitted_requests(number):
    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", server.port)) != 0

    with Server("--device", "cpu") as server:
        children = server.children()
        # A terminal sends Ctrl-C to a whole process group.
        assert all(os.getpgid(child.pid) != os.getpgid(server.process.pid) for child in children)
        with server.paused():
            admitted = server.pile_up([EXAMPLE] * 3)
            server.process.send_signal(number)
            wait_until(refuses_connections)
        for future in admitted:
            assert_answer(future.result(), out=EXAMPLE_OUT)
        assert server.process.wait(30) == 0
        assert len(children) == 2 and all(map(is_gone, children))
        assert "Traceback" not in server.log() and "ERROR" not in server.log()


def test_while_starting_it_is_live_but_not_ready_and_can_be_stopped():
    with Server(ready=False) as server:
        assert server.http.get("/health/live").status_code == 200
        assert_error(server.http.get("/health/ready"), 503, "unavailable")
        assert_error(server.post(EXAMPLE), 503, "unavailable")
        children = server.children()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert children and all(map(is_gone, children))


@pytest.mark.parametrize("ready", [False, True], ids=["starting", "ready"])
def test_nothing_outlives_sigkill(ready):
    with Server("--device", "cpu", ready=ready) as server:
        children = wait_until(lambda: len(found := server.children("attnd.")) == 2 and found)
        # Shared memory with no name ends with the last process that maps it.
        mapped = [region.path for region in psutil.Process(server.process.pid).memory_maps()]
        assert any("memfd:attnd" in path for path in mapped) and not any(
            "/dev/shm" in path for path in mapped
        )
        server.process.kill()
        wait_until(lambda: all(map(is_gone, children)))
