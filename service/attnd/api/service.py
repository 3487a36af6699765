"""The parts that the routes share."""

from dataclasses import dataclass, field

from starlette.types import Scope

from attnd.api.codec_pool import CodecPool
from attnd.api.codecs import Codecs
from attnd.api.connection import connection_of
from attnd.api.spinner import Spinner
from attnd.api.stalls import Patience
from attnd.engine.board import DRAINING, RETIRING
from attnd.engine.client import EngineClient
from attnd.engine.queue import Lease, Queue, draining
from attnd.errors import ServiceError
from attnd.metrics import Metrics
from attnd.settings import Settings


@dataclass(frozen=True, slots=True)
class Service:
    settings: Settings
    replica: str
    queue: Queue
    engine: EngineClient
    codecs: Codecs | CodecPool
    metrics: Metrics
    spinner: Spinner = field(default_factory=Spinner)

    def admit(self, scope: Scope, bounded: bool = True) -> Lease:
        self.engine.require_ready()
        lease = connection_of(scope).lease = self.queue.admit(bounded)
        self.stay_awake_if_alone()
        return lease

    def stay_awake_if_alone(self) -> None:
        if self.spinner.seconds and self.queue.requests == 1:  # with more, the cores have better things to do
            self.spinner.stay_awake()

    def require_ready(self) -> None:
        """As a proxy should see it. A server that is retiring is not ready, and yet answers."""
        if self.queue.board.server[DRAINING]:
            raise draining()
        self.require_staying()
        self.engine.require_ready()

    def require_staying(self) -> None:
        if self.queue.board.server[RETIRING]:
            raise ServiceError("unavailable", "the server is shutting down and makes no caches: try another")

    def patience(self) -> Patience:
        return Patience(self.settings.stall_seconds, self.queue.is_pressed())
