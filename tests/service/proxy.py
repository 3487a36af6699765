"""A proxy on loopback that routes by X-Attnd-Replica, and misbehaves when it is told to."""

import collections
import contextlib
import http.client
import http.server
import itertools
import socket
import threading
from typing import NamedTuple


class Seen(NamedTuple):
    path: str
    headers: http.client.HTTPMessage
    port: int  # the caller's


class Proxy(http.server.ThreadingHTTPServer):
    """Each request takes the next of `faults`, a function of its `Handler`; or else is passed on."""

    request_queue_size = 512

    def __init__(self, *servers, tls=None, prefix=""):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.ports = {s.http.get("/health/live").headers["x-attnd-replica"]: s.port for s in servers}
        self.turns, self.prefix = itertools.cycle(self.ports), prefix
        self.faults, self.seen, self.ended = collections.deque(), [], threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}{prefix}"
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def __exit__(self, *_):
        self.ended.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Callers leave on purpose."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        self.server.seen.append(Seen(self.path, self.headers, self.client_address[1]))
        (self.server.faults.popleft() if self.server.faults else relay)(self)

    do_GET = do_DELETE = do_POST

    def log_message(self, *_):
        pass

    def body(self):
        if "content-length" in self.headers:
            return self.rfile.read(int(self.headers["content-length"]))
        pieces = []
        while not pieces or pieces[-1]:
            pieces.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(pieces)

    def ask(self):
        """The replica's status, headers and body."""
        port = self.server.ports[self.headers["x-attnd-replica"] or next(self.server.turns)]
        headers = {
            n: text for n, text in self.headers.items() if n not in ("transfer-encoding", "content-length")
        }
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as replica:
            replica.request(self.command, self.path.removeprefix(self.server.prefix), self.body(), headers)
            answer = replica.getresponse()
            return (
                answer.status,
                {n: text for n, text in answer.getheaders() if n != "content-length"},
                answer.read(),
            )

    def reply(self, status, headers, body):
        lines = "".join(f"{name.title()}: {text}\r\n" for name, text in headers.items())
        self.wfile.write(f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + body)

    def hang_up(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)


def relay(handler):
    status, headers, body = handler.ask()
    handler.reply(status, headers | {"content-length": len(body)}, body)


def chunked(handler):
    status, headers, body = handler.ask()
    pieces = [body[at : at + 999] for at in range(0, len(body), 999)] + [b""]
    handler.reply(103, {}, b"")
    framed = b"".join(b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    handler.reply(status, headers | {"transfer-encoding": "chunked"}, framed)


def until_closed(handler):
    handler.reply(*handler.ask())
    handler.hang_up()


def lose_answer(handler):
    handler.ask()
    handler.hang_up()


def cut_answer(handler):
    status, headers, body = handler.ask()
    handler.reply(status, headers | {"content-length": len(body)}, body[: len(body) // 2])
    handler.hang_up()


def withhold_answer(handler):
    handler.ask()
    handler.server.seen.append("withheld")
    handler.server.ended.wait()


def answer(status, body=b"", **headers):
    def fault(handler):
        handler.body()
        named = {name.replace("_", "-"): text for name, text in headers.items()}
        handler.reply(status, named | {"content-length": len(body)}, body)

    return fault


def refuse_unread(then_hang_up):
    def fault(handler):
        handler.reply(413, {"content-length": 7}, b"too big")
        handler.close_connection = True
        if not then_hang_up:
            handler.server.ended.wait()

    return fault
