"""Large bodies pass the HTTP parser by, and large answers leave from the shared memory."""

import contextlib
import http.client
import json
import socket
import struct

import httpx
import pytest

from tests.service.faults import GOOD, WINDOW, assert_echoed, assert_good, echo
from tests.service.harness import (
    EXAMPLE,
    EXAMPLE_OUT,
    assert_answer,
    assert_error,
    read_answer,
    read_to_end,
    request,
    wait_until,
)

BODY, OUT = echo(2)
OTHER_BODY, OTHER_OUT = echo(1, seed=1)


def read_answers(connection, count):
    """`read_answer` may read past the end of its answer."""
    with connection.makefile("rb") as stream:
        for _ in range(count):
            status, headers = int(stream.readline().split()[1]), http.client.parse_headers(stream)
            content = stream.read(int(headers["content-length"]))
            yield httpx.Response(status, headers=headers.items(), content=content)


def test_a_connection_serves_on_after_large_bodies(server):
    with server.connect() as connection:
        for _ in range(2):
            connection.sendall(request(BODY))
            assert_echoed(read_answer(connection), OUT)
            connection.sendall(request(json.dumps(EXAMPLE).encode().rjust(1_000_000)))
            assert_answer(read_answer(connection), out=EXAMPLE_OUT)
            connection.sendall(request(GOOD))
            assert_good(read_answer(connection))


@pytest.mark.parametrize("first", [0, 3, 8, 100_000, len(BODY) - 65_536, len(BODY) - 65_535, len(BODY) - 1])
def test_a_body_may_pause_anywhere(server, first):
    with server.open_request(BODY[:first], len(BODY)) as connection:
        server.wait_queued(1)
        connection.sendall(BODY[first:])
        assert_echoed(read_answer(connection), OUT)
    server.wait_idle()


def test_pipelined_requests_are_answered_in_order(server):
    bodies = [GOOD, BODY, OTHER_BODY, GOOD, bytes(1_000_000), BODY]
    with server.connect() as connection:
        sending = server.threads.submit(connection.sendall, b"".join(map(request, bodies)))
        answers = list(read_answers(connection, len(bodies)))
        sending.result()
    for n in 0, 3:
        assert_good(answers[n])
    for n, out in (1, OUT), (2, OTHER_OUT), (5, OUT):
        assert_echoed(answers[n], out)
    assert_error(answers[4], 400, "unreadable_body")


def test_a_caller_that_leaves_a_pipeline_is_no_failure(server):
    body, _ = echo(12)
    logged = len(server.log())
    with server.connect(WINDOW) as connection:
        connection.sendall(request(body) + request(GOOD))
        connection.recv(1)
    server.wait_idle()
    assert "Traceback" not in server.log()[logged:]


def test_expect_continue(server):
    with server.connect() as connection:
        connection.sendall(request(declared=len(BODY), expect="100-continue"))
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(BODY)
        assert_echoed(read_answer(connection), OUT)
        connection.sendall(request(declared=1 << 31, expect="100-continue"))
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


def test_connection_close(server):
    with server.connect(WINDOW) as connection:
        connection.sendall(request(BODY, connection="close"))
        assert_echoed(read_answer(connection), OUT)
        assert read_to_end(connection) == b""


def test_the_body_of_an_early_refusal_is_skipped(server):
    with server.connect() as connection:
        connection.sendall(request(BODY, **{"x-attnd-replica": "another"}))
        assert_error(read_answer(connection), 421, "wrong_replica")
        connection.sendall(request(OTHER_BODY))
        assert_echoed(read_answer(connection), OTHER_OUT)


@pytest.mark.parametrize("resets", [False, True], ids=["close", "reset"])
@pytest.mark.parametrize("sent", [len(BODY) // 2, len(BODY)], ids=["uploading", "waiting"])
def test_a_caller_that_leaves_is_noticed(server, sent, resets):
    left, launched = (
        server.metric("attnd_requests_total", status="499"),
        server.metric("attnd_batch_requests_sum"),
    )
    with server.paused():
        with server.open_request(BODY[:sent], len(BODY)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
            server.wait_queued(1)
        wait_until(lambda: server.metric("attnd_requests_total", status="499") == left + 1)
    server.wait_idle()
    assert server.metric("attnd_batch_requests_sum") == launched


def test_an_answer_never_shows_the_next_user_of_its_block(server):
    """Each is read only until the server lets go of it, and the rest once others have used the memory."""
    for megabytes in 1, 3, 4, 5, 8:
        (body, out), (other, other_out) = echo(megabytes), echo(megabytes + 1, seed=1)
        with (
            server.connect(WINDOW) as connection,
            contextlib.closing(http.client.HTTPResponse(connection)) as answer,
        ):
            connection.sendall(request(body))
            answer.begin()
            content = b""
            while server.metric("attnd_queue_requests"):
                content += answer.read(128 << 10)
            for worker in server.workers():
                with server.connect_to(worker) as second:
                    second.sendall(request(other))
                    assert_echoed(read_answer(second), other_out)
            assert_echoed(
                httpx.Response(200, headers=answer.getheaders(), content=content + answer.read()), out
            )
