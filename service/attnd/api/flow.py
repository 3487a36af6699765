"""Stops reading from a caller that sends requests faster than they are answered."""

import asyncio
from collections.abc import Sized

from uvicorn.protocols.http.flow_control import FlowControl


class Flow(FlowControl):
    """uvicorn reads on after each answer, so a pipeline grows by thousands of requests for each that ends."""

    def __init__(self, transport: asyncio.Transport, waiting: Sized) -> None:
        super().__init__(transport)
        self._waiting = waiting

    def resume_reading(self) -> None:
        if self.read_paused and len(self._waiting) <= 1:
            super().resume_reading()
