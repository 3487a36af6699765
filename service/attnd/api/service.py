"""The parts that the routes share."""

from dataclasses import dataclass

from attnd.api.codec_pool import CodecPool
from attnd.engine.queue import Queue
from attnd.engine.supervisor import Engine
from attnd.metrics import Metrics
from attnd.settings import Settings


@dataclass(frozen=True, slots=True)
class Service:
    settings: Settings
    replica: str
    queue: Queue
    engine: Engine
    codecs: CodecPool
    metrics: Metrics
