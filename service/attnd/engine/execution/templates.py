"""The engine's one cache of repeated requests: from a template's bytes to the job prepared for it."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from attnd.engine.client_memory.binding import ClientMemory
from attnd.ipc.arena import TensorRef
from attnd.ipc.messages import MAX_TEMPLATE_BYTES, InvokeTemplate, Template
from attnd.wire.tensors import byte_size
from attnd_kernels.backends.base import Job
from attnd_kernels.spec.cached import CacheShape

if TYPE_CHECKING:
    from attnd_kernels.decode_steps import StepKind

MAX_TEMPLATES = 256


class DecodeGroup(NamedTuple):
    """The decode job that all the steps of one template, on caches of one shape, share on the fast path."""

    kind: "StepKind"
    pick_offsets: Callable[[list[int]], tuple[int, ...]]  # q, k, v, out and lse, from `[*offsets, 0]`
    max_offset: int  # in the arena, past which the device could not reach all of those tensors
    pair_seconds: float  # estimated, for each visible pair
    key_seconds: float  # estimated, for each key read
    pair_work: int  # as its problem's
    pair_flops: int


class Replay(NamedTuple):
    """A job that reads and writes only a client's CUDA memory, and so can be launched again as it is."""

    job: Job
    seconds: float  # estimated
    memories: dict[str, ClientMemory]  # by region; a name may since have passed to other memory


@dataclass(slots=True, eq=False)
class PreparedRequest:
    template: Template
    decode_groups: dict[CacheShape, DecodeGroup | None] = field(default_factory=dict)  # None: not eligible
    replay: Replay | None = None


class BoundRequest(NamedTuple):
    """A request on the general path: its message, its template, and where its tensors lie in the arena."""

    message: InvokeTemplate
    prepared: PreparedRequest
    template: Template
    inputs: dict[str, TensorRef]
    outputs: dict[str, TensorRef]
    tenant: int


class PreparedRequestCache:
    def __init__(self) -> None:
        self._prepared: dict[bytes, PreparedRequest] = {}  # the oldest first

    def get(self, pickled: bytes) -> PreparedRequest:
        """Keeps only the templates that are likely to come again."""
        if (prepared := self._prepared.get(pickled)) is None:
            prepared = PreparedRequest(pickle.loads(pickled))
            if prepared.template.is_reusable and len(pickled) <= MAX_TEMPLATE_BYTES:
                if len(self._prepared) >= MAX_TEMPLATES:
                    del self._prepared[next(iter(self._prepared))]
                self._prepared[pickled] = prepared
        return prepared

    def bind(self, message: InvokeTemplate, tenant: int) -> BoundRequest:
        prepared, offsets = self.get(message.template), iter(message.offsets)
        inputs, outputs = (
            {name: TensorRef(next(offsets), byte_size(*info), *info) for name, info in infos.items()}
            for infos in (prepared.template.inputs, prepared.template.outputs)
        )
        return BoundRequest(message, prepared, prepared.template, inputs, outputs, tenant)
