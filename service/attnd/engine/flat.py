"""Orders as they travel to the engine, and as it finds them."""

import math
import pickle
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from attnd.engine.arena import Slot
from attnd.engine.commands import CacheCommand
from attnd.engine.messages import AnyOrder, CacheCall, CacheOrder, CommandOrder, Order, Room, SharedOrder
from attnd.engine.peers import Peer
from attnd_kernels.spec.problem import TensorInfo


class StepForm(NamedTuple):
    """What the steps of one kind have in common."""

    problem: bytes
    max_work: int
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]


# An order of q, k and v alone on one cache travels as a plain tuple, which pickles several times as fast: its
# pickled `StepForm`, ticket, cache, layer and position; where the last of its tensors ends; and where each of
# these starts, or 0. `Finished` comes back as a plain tuple too.
_PLACED = "q", "k", "v", "out", "lse"
_NAMES = frozenset(_PLACED)
_STEP_BYTES = 16 << 10  # of a problem, at most
_forms: dict[tuple[bytes, int], bytes] = {}

Arrival = tuple[int, Any, Peer]  # when a message was sent, the message, and who sent it


def flatten(order: CacheOrder) -> object:
    ticket, (problem, caches, layer, positions, max_work), inputs, outputs, refs, shared = order
    if refs or shared or len(caches) != 1 or len(problem) > _STEP_BYTES:
        return order
    slots = inputs | outputs
    if not slots.keys() <= _NAMES:
        return order
    if (form := _forms.get((problem, max_work))) is None:
        if len(_forms) >= 512:
            _forms.clear()
        infos = (
            {n: TensorInfo(slot.shape, slot.dtype) for n, slot in each.items()} for each in (inputs, outputs)
        )
        form = _forms[problem, max_work] = pickle.dumps(StepForm(problem, max_work, *infos))
    end = max([slot[0] + slot[1] for slot in slots.values()])
    places = [slots[name][0] if name in slots else 0 for name in _PLACED]
    return form, ticket, caches[0], layer, positions[0] if positions else None, end, *places


def unflatten(message: Any) -> AnyOrder | Room:
    if type(message) is SharedOrder:
        return Order(message.ticket, *_read_shared(message.key))
    if type(message) is not tuple:
        return cast(AnyOrder | Room, message)
    pickled, ticket, cache_id, layer, position, _, *offsets = message
    form, places = _read_form(pickled), dict(zip(_PLACED, offsets, strict=True))
    inputs, outputs = (
        {
            n: Slot(places[n], math.prod(shape) * np.dtype(dtype).itemsize, shape, dtype)
            for n, (shape, dtype) in each.items()
        }
        for each in (form.inputs, form.outputs)
    )
    call = CacheCall(form.problem, [cache_id], layer, None if position is None else [position], form.max_work)
    return CacheOrder(ticket, call, inputs, outputs, {})


_read_form: Callable[[bytes], StepForm] = lru_cache(512)(pickle.loads)


@lru_cache(256)
def _read_shared(key: bytes) -> tuple[Any, ...]:
    """An `Order`, less its ticket."""
    problem, shared = pickle.loads(key)
    return problem, {}, {}, problem.work, None, shared._replace(key=key)


def caches_of(message: Any) -> list[str]:
    """Those in whose lines it must stand."""
    if type(message) is tuple:
        return [message[2]]
    if isinstance(message, CacheOrder):
        return message.call.caches
    if isinstance(message, CommandOrder) and isinstance(message.command, CacheCommand):
        return [message.command.id]
    return []
