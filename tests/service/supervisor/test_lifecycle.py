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
from tests.service.caches import Pool
from tests.service.faults import HOLDS_THE_GIL, WINDOW, Load, assert_echoed, echo, fault, faulty_server
from tests.service.harness import (
    COMMAND,
    EXAMPLE,
    EXAMPLE_OUT,
    Server,
    assert_answer,
    assert_error,
    environment,
    is_gone,
    read_answer,
    read_to_end,
    request,
    wait_until,
)


def run(*flags):
    return subprocess.run([*COMMAND, *flags], capture_output=True, text=True, timeout=120, env=environment())


def test_flags_win_over_the_environment():
    variables = {"ATTND_PORT": "1", "ATTND_HOST": "::1", "ATTND_MAX_FLOPS": "1.5e12", "ATTND_DEVICE": "bad"}
    settings = parse_settings(["serve", "--port", "2", "--device", "cuda:1"], variables)
    assert settings == Settings(host="::1", port=2, device="cuda:1", max_flops=15 * 10**11)


def test_origins_are_spelled_as_a_browser_sends_them():
    given = "HTTPS://Example.com:443/, http://localhost:5173,http://[::1]:80,https://a.test:80"
    wanted = "https://example.com", "http://localhost:5173", "http://[::1]", "https://a.test:80"
    assert parse_settings(["serve", "--cors-origins", given], {}).cors_origins == wanted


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
        ("cors-origins", "example.com"),
        ("cors-origins", "https://example.com/page"),
        ("cors-origins", "https://*.example.com"),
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


@pytest.mark.slow
def test_a_missing_gpu_fails():
    device = "cuda:99" if torch.cuda.is_available() else "cuda"
    result = run("--port", "0", "--device", device)
    assert result.returncode == 1
    assert f"--device is {device}, but" in result.stderr and "Traceback" not in result.stderr


def test_sigterm_finishes_all_that_was_admitted():
    (body, out), half = echo(8), 1 << 20
    with Server("--device", "cpu", "--stall-seconds", "600") as server, contextlib.ExitStack() as stack:
        cache = Pool(server).create(tokens=40_000)
        exported = server.http.get(f"{cache.path}/export").content
        idle, late, upload = (stack.enter_context(server.connect()) for _ in range(3))
        export, reader = (stack.enter_context(server.connect(WINDOW)) for _ in range(2))
        export.sendall(request(line=f"GET {cache.path}/export"))
        reader.sendall(request(body))
        upload.sendall(request(body[:half], len(body)))
        server.wait_queued(3)

        children = server.children()
        with Load(server, [server.connect() for _ in range(4)]) as load:
            for process in server.process, *children:  # as systemd does
                process.terminate()
            load.wait_closed()
        assert load.statuses.keys() <= {200, 503}
        refusal = server.http.get("/health/ready")
        assert_error(refusal, 503, "unavailable", "shutting down")
        assert refusal.headers["connection"] == "close"
        assert server.http.get("/health/live").status_code == 200
        late.sendall(request(body))
        assert_error(read_answer(late), 503, "unavailable", "shutting down")

        upload.sendall(body[half:])
        assert read_answer(export).content == exported
        assert_echoed(read_answer(reader), out)
        assert_echoed(read_answer(upload), out)
        assert server.process.wait(30) == 0
        assert read_to_end(idle) == b""
        assert all(map(is_gone, children))
        assert "Traceback" not in server.log() and "ERROR" not in server.log()


@pytest.mark.slow
def test_ctrl_c_waits_for_the_engine_and_a_second_does_not():
    with Server("--device", "cpu", "--stall-seconds", "600") as server:
        children = server.children()
        # A terminal sends Ctrl-C to a whole process group.
        assert all(os.getpgid(child.pid) != os.getpgid(server.process.pid) for child in children)
        with server.open_request(b"{", declared=100) as unfinished:
            server.wait_queued(1)
            server.engine().suspend()
            admitted = server.pile_up([EXAMPLE] * 3)
            server.process.send_signal(signal.SIGINT)
            wait_until(lambda: server.http.get("/health/ready").status_code == 503)
            server.engine().resume()
            for future in admitted:
                assert_answer(future.result(), out=EXAMPLE_OUT)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(30) == 1
            assert read_to_end(unfinished) == b""
        assert "a second signal ended" in server.log() and "Traceback" not in server.log()
        assert all(map(is_gone, children))


def test_while_starting_it_is_live_but_not_ready_and_can_be_stopped():
    with Server(ready=False) as server:
        assert server.http.get("/health/live").status_code == 200
        assert_error(server.http.get("/health/ready"), 503, "unavailable")
        assert_error(server.post(EXAMPLE), 503, "unavailable")
        children = server.children()
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert children and all(map(is_gone, children))


@pytest.mark.parametrize("ready", [True, False], ids=["ready", "starting"])
@pytest.mark.sampled(2)
def test_nothing_outlives_sigkill(tmp_path, ready):
    with faulty_server(tmp_path, "--device", "cpu", ready=ready) as server:
        children = wait_until(lambda: len(found := server.children("-P -m attnd.")) == 4 and found)
        # Shared memory with no name ends with the last process that maps it.
        for process in psutil.Process(server.process.pid), *children:
            mapped = " ".join(region.path for region in process.memory_maps())
            assert "/dev/shm" not in mapped and ("memfd:attnd" in mapped or not ready)
        if ready:
            server.post_later(fault(HOLDS_THE_GIL))
            wait_until((tmp_path / "entered").exists)
        server.process.kill()
        wait_until(lambda: all(map(is_gone, children)))
