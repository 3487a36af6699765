"""Clients that are slow to send a request or to read its response."""

import asyncio
import contextlib
from typing import NamedTuple

from starlette.types import Message, Receive, Send

SWEEP_SECONDS = 0.25
PRESSURE_SHARE = 1 / 6  # of --stall-seconds, that a client may fall behind under pressure
SLOWEST = 1024  # bytes a second; a trickle below it counts as a stall
PRESSURE_SECONDS = 60  # under pressure, a transfer must be fast enough to end within this long
LINGER_SECONDS = 5


class StallPolicy(NamedTuple):
    seconds: float
    is_under_pressure: bool  # the queue is filling up, or the server is draining


class StallTracker:
    """How many seconds a client has fallen behind the slowest rate that is allowed."""

    _behind = _behind_under_pressure = 0.0

    def clear(self) -> None:
        self._behind = self._behind_under_pressure = 0.0

    def is_too_slow(self, moved: int, held: int, policy: StallPolicy) -> bool:
        """Call it at each sweep. `moved` bytes have passed since the last, and the lease has `held` bytes."""
        rate_under_pressure = max(held / PRESSURE_SECONDS, SLOWEST)
        self._behind = max(self._behind + SWEEP_SECONDS - moved / SLOWEST, 0)
        self._behind_under_pressure = max(
            self._behind_under_pressure + SWEEP_SECONDS - moved / rate_under_pressure, 0
        )
        hogs = policy.is_under_pressure and self._behind_under_pressure > policy.seconds * PRESSURE_SHARE
        return hogs or self._behind > policy.seconds


def lingering(receive: Receive, send: Send) -> tuple[Receive, Send]:
    """A lingering close: holds back the end of the response until the request has been read.

    Closing a socket with unread bytes resets it, and a client such as urllib then sees a broken pipe instead
    of an early error. On a connection that stays open, uvicorn discards the rest of the body by itself.
    """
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
