"""Callers that are slow, that leave, or that are too many."""

import contextlib
import fcntl
import select
import socket
import termios
import time
from collections import Counter

import psutil
import pytest

from attnd.api.http.slow_clients import SWEEP_SECONDS, StallPolicy, StallTracker
from tests.service.faults import GOOD, WINDOW, assert_echoed, assert_good, chunks_by_slot, echo, long_job
from tests.service.harness import (
    assert_error,
    assert_near,
    expected,
    pack,
    random_qkv,
    read_answer,
    read_to_end,
    request,
    tensors_of,
    wait_until,
)

STALL_SECONDS = 3  # of the `fragile` server
STEADY_SECONDS = STALL_SECONDS + 1


def has_spoken(connection, seconds):
    return bool(select.select([connection], [], [], seconds)[0])


def idle(server):
    with server.connect() as connection:
        assert not has_spoken(connection, STALL_SECONDS / 2)
        assert read_to_end(connection) == b""


def stalled_head(server):
    with server.connect() as connection:
        connection.sendall(request(GOOD))
        assert_good(read_answer(connection))
        connection.sendall(request(GOOD)[:30])
        assert read_to_end(connection) == b""


def stalled_upload(server, sent=100):
    with server.open_request(bytes(sent), declared=1 << 20) as connection:
        assert not has_spoken(connection, STALL_SECONDS / 2)
        assert_error(read_answer(connection), 400, "unreadable_body", "stalled")
        assert read_to_end(connection) == b""


def stalled_direct_upload(server):
    stalled_upload(server, 500_000)


def trickled_upload(server):
    with server.open_request(b"", declared=1000) as connection:
        for _ in range(300):
            if has_spoken(connection, 0.1):
                break
            connection.sendall(b" ")
        assert_error(read_answer(connection), 400, "unreadable_body", "slowly")


def stalled_reader(server):
    body, out = echo(12)
    with server.connect(WINDOW) as connection:
        connection.sendall(request(body))
        assert has_spoken(connection, 60)
        server.wait_queued(0)
        assert len(read_to_end(connection)) < out.nbytes


def steady_upload(server):
    with server.open_request(b"", declared=len(GOOD)) as connection:
        step = len(GOOD) // (10 * STEADY_SECONDS)
        for start in range(0, len(GOOD), step):
            connection.sendall(GOOD[start : start + step])
            time.sleep(0.1)
        assert_good(read_answer(connection))


def steady_reader(server):
    """It takes less in all that time than the system's buffer holds."""
    body, out = echo(12)
    with server.connect(WINDOW // 4) as connection:
        connection.sendall(request(body, connection="close"))
        received = bytearray()
        for _ in range(10 * STEADY_SECONDS):
            received += connection.recv(WINDOW // 4)
            time.sleep(0.1)
        assert len(received + read_to_end(connection)) > out.nbytes


def idle_between_requests(server):
    with server.connect() as connection:
        for seconds in STEADY_SECONDS, 0:
            connection.sendall(request(GOOD))
            assert_good(read_answer(connection))
            assert not has_spoken(connection, seconds)


def shows_unsent_bytes():
    """Some sandboxes do not."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as sender,
        contextlib.suppress(OSError),
    ):
        sender.send(bytes(8 << 20), socket.MSG_DONTWAIT)
        return any(fcntl.ioctl(sender, termios.TIOCOUTQ, bytes(4)))
    return False


def test_stalled_callers_are_cut_off_and_steady_ones_are_not(fragile):
    server, folder = fragile

    def waiting_for_the_server(server):
        """Half of its next request has come, but it is not the one that keeps the other waiting."""
        with server.connect() as connection:
            connection.sendall(request(long_job()) + request(GOOD)[:30])
            assert not has_spoken(connection, STEADY_SECONDS)
            (folder / "release").touch()
            assert read_answer(connection).status_code == 200

    stalled = idle, stalled_head, stalled_upload, stalled_direct_upload, trickled_upload, stalled_reader
    steady = steady_upload, idle_between_requests, waiting_for_the_server
    callers = [*stalled, *steady, *[steady_reader] * shows_unsent_bytes()]

    def counts():
        kinds = ("/v1/attention", "400"), ("unmatched", "400"), ("/v1/attention", "499")
        return [server.metric("attnd_requests_total", route=route, status=status) for route, status in kinds]

    before = counts()
    for future in [server.threads.submit(caller, server) for caller in callers]:
        future.result(60)
    server.wait_queued(0)
    # Each upload counts once, under its route. Only the stalled reader counts as having left.
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [3, 0, 1]


def test_a_stalled_upload_cannot_keep_the_whole_queue(fragile):
    server, _ = fragile
    with server.open_request(bytes(100_000), declared=500_000_000) as hog:
        wait_until(lambda: server.metric("attnd_queue_bytes") >= 500_000_000)
        # It is not silent for long enough to count as stalled on a calm server.
        assert_good(server.post(GOOD))  # small requests always have room
        refused, (body, v) = 0, echo(1)
        while (response := server.post(body)).status_code == 429:
            refused += 1
            assert refused < 300
            with contextlib.suppress(ConnectionError):
                hog.sendall(bytes(10_000))
            time.sleep(0.05)
        assert refused
        assert_echoed(response, v)
        assert_error(read_answer(hog), 400, "unreadable_body", "slowly")


@pytest.mark.parametrize(
    ("pace", "held", "is_pressed", "cut_after"),
    [
        (0, 100, False, 30),
        (512, 100, False, 60),
        (1024, 10**9, False, None),
        (0, 100, True, 5),
        (1024, 100, True, None),
        (5_000_000, 6 * 10**8, True, 10),
        (10_000_000, 6 * 10**8, True, None),
    ],
)
def test_how_long_a_pace_is_borne(pace, held, is_pressed, cut_after):
    lag, patience = StallTracker(), StallPolicy(30, is_pressed)
    cuts = (n for n in range(1000) if lag.is_too_slow(pace * SWEEP_SECONDS, held, patience))
    assert next((n * SWEEP_SECONDS for n in cuts), None) == cut_after


@pytest.mark.parametrize("how", ["disconnect", "timeout_ms"])
def test_abandoned_work_ends_between_its_slices(fragile, how):
    server, folder = fragile
    line = "POST /v1/attention" + "?timeout_ms=1000" * (how == "timeout_ms")
    with server.connect() as connection:
        connection.sendall(request(long_job(), line=line))
        if how == "timeout_ms":
            assert_error(read_answer(connection), 504, "timed_out")
            server.wait_idle()
        else:
            wait_until((folder / "entered").exists)
    server.wait_idle()
    assert max(chunks_by_slot(server).values()) <= 64


def test_overload_gets_quick_refusals_and_takes_no_memory(fragile):
    """An open loop: requests come on time, whatever becomes of those before."""
    server, _ = fragile
    tensors = random_qkv(300)
    sent, wanted = request(pack(tensors)), expected(tensors)
    processes = [psutil.Process(server.process.pid), *server.workers()]

    def wave():
        with contextlib.ExitStack() as stack:
            connections = []
            with server.paused():
                for _ in range(160):
                    connections.append(stack.enter_context(server.connect()))
                    connections[-1].sendall(sent)
                wait_until(lambda: len(select.select(connections, [], [], 0)[0]) >= 160 - 16)
                assert server.http.get("/health/ready").status_code == 200
                assert server.metric("attnd_queue_requests") <= 16
            answers = [read_answer(connection) for connection in connections]
        for answer in answers:
            if answer.status_code == 200:
                assert_near(tensors_of(answer)["out"], wanted)
            else:
                assert_error(answer, 429, "overloaded")
        assert Counter(answer.status_code for answer in answers) == {200: 16, 429: 144}
        return sum(process.memory_info().rss for process in processes)

    sizes = [wave() for _ in range(4)]
    assert sizes[-1] - sizes[0] < 100 * len(sent)  # of 480 that came
    wait_until(lambda: all(process.num_fds() < 50 for process in processes))
