"""What `attnd bench` is asked to do. It imports little, so that `--help` is instant."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Preset(NamedTuple):
    tokens: int
    heads: tuple[int, int, int]  # query heads, key heads, and their size
    description: str


PRESETS = {
    "mixed": Preset(512, (8, 8, 64), "lengths of 16 to {tokens} under mixed masks"),
    "json": Preset(512, (12, 12, 64), "{tokens} causal tokens as JSON lists"),
    "safetensors": Preset(512, (12, 12, 64), "{tokens} causal tokens as safetensors"),
    "decode": Preset(4096, (32, 8, 128), "decode steps on caches of {tokens} tokens"),
    "prefill": Preset(16384, (32, 8, 128), "a causal prefill of {tokens} tokens"),
}
OPEN_LOOP_CALLERS = 64


@dataclass(frozen=True, slots=True)
class BenchOptions:
    url: str
    workload: str = "mixed"
    tokens: int | None = None  # by default, the workload's
    dtype: str = "bfloat16"
    callers: int | None = None  # by default one, or OPEN_LOOP_CALLERS
    rate: float | None = None
    seconds: float = 10
    warmup: float = 1
    timeout: float = 60
    processes: int | None = None  # by default, from the cores
    api_key: str | None = field(default=None, repr=False)
    json: Path | None = None
    plot: Path | None = None
