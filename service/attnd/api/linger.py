"""Lets an early refusal reach a client that is still sending.

Closing a socket with unread bytes resets it, and a client such as urllib then sees a broken pipe instead of
the answer. On a connection that stays open, uvicorn discards the rest of the body by itself.
"""

import asyncio
import contextlib

from starlette.types import Message, Receive, Send

LINGER_SECONDS = 5


def lingering(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """The same pair, but the answer's end, which closes the connection, waits for the request's."""
    unread = True

    async def receive_watched() -> Message:
        nonlocal unread
        message = await receive()
        unread = unread and message.get("more_body", False)
        return message

    async def send_lingering(message: Message) -> None:
        if unread and message["type"] == "http.response.body" and not message.get("more_body"):
            await send({**message, "more_body": True})
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LINGER_SECONDS):
                    while unread:
                        await receive_watched()
            message = {"type": "http.response.body"}
        await send(message)

    return receive_watched, send_lingering
