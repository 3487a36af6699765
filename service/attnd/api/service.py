"""The parts that the routes share."""

from dataclasses import dataclass, field

from starlette.types import Scope

from attnd.api.codec_pool import CodecPool
from attnd.api.codecs import Codecs
from attnd.api.connection import connection_of
from attnd.api.spinner import Spinner
from attnd.api.stalls import Patience
from attnd.engine.client import EngineClient
from attnd.engine.queue import Lease, Queue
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
        if self.spinner.seconds and self.queue.requests == 1:  # with more, the cores have better things to do
            self.spinner.stay_awake()
        return lease

    def patience(self) -> Patience:
        return Patience(self.settings.stall_seconds, self.queue.is_pressed())
