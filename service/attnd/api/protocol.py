"""uvicorn's HTTP/1.1, mended where a request would not reach the gateway whole."""

import asyncio
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from attnd.api.connection import SCOPE_KEY, Connection
from attnd.api.gateway import Gateway
from attnd.errors import unreadable


class Protocol(HttpToolsProtocol):
    """Declines an offer to upgrade, and answers broken HTTP in the error format.

    Java's HttpClient and `curl --http2` offer HTTP/2 beside their body. The parser takes every offer as
    accepted and skips the body, so such a request is parsed again without the offer.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = Connection(self.flow.resume_reading)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._connection.lose()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while True:
            try:
                self.parser.feed_data(data)
                return None
            except httptools.HttpParserUpgrade as upgrade:
                if self.parser.get_method() == b"CONNECT":
                    return self._refuse("this server is no proxy")
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserCallbackError:
                return self._refuse("invalid url")
            except httptools.HttpParserError as error:
                return self._refuse(str(error).lower()[:80])

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        # uvicorn cannot split a URL past 64 KiB. The gateway can say what to do about one.
        self.url, _, query = self.url.partition(b"?")
        super().on_headers_complete()
        self.scope["query_string"] = query
        self.scope[SCOPE_KEY] = self._connection  # type: ignore[literal-required]

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _head_without_offer(self) -> bytes:
        version = self.parser.get_http_version().encode()
        headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
        return b"%b %b HTTP/%b\r\n%b\r\n" % (self.parser.get_method(), self.url, version, headers)

    def _refuse(self, cause: str) -> None:
        error = unreadable(
            f"the request is not valid HTTP ({cause}): send plain HTTP/1.1, with the URL percent-encoded"
        )
        response = cast(Gateway, self.config.app).refuse_unparsed(error)
        headers = b"".join(b"%b: %b\r\n" % header for header in response.raw_headers)
        status = STATUS_LINE[response.status_code]
        self.transport.write(b"%b%bconnection: close\r\n\r\n%b" % (status, headers, bytes(response.body)))
        self.transport.close()
