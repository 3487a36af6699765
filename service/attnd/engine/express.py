"""Runs plain decode steps at once, with no task, no tensor and no copy.

The engine is one thread, so its time for each step is what bounds a GPU's steps a second. A step that is
unusual in any way, or that fails here, is left as it was for the scheduler, which also words the refusals.
"""

import logging
import pickle
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any

import torch

from attnd.engine import tickets
from attnd.engine.arena import Arena
from attnd.engine.caches import Cache, Caches, Change, Draft
from attnd.engine.flat import Arrival, StepForm, caches_of
from attnd.engine.messages import ABANDONED, COMMITTING, LAUNCHED, Failed, Finished
from attnd.engine.pace import PACES
from attnd.engine.peers import Peer
from attnd.engine.runner import Runner
from attnd.engine.tasks import dropped
from attnd.errors import ServiceError
from attnd.metrics import Metrics
from attnd_kernels import InvalidRequest
from attnd_kernels.backends.decode.backend import DecodeJob
from attnd_kernels.backends.decode.records import GRAIN, PLACES
from attnd_kernels.backends.decode.steps import StepKind, step_kind
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.pages import PAGE_TOKENS, Pages
from attnd_kernels.spec.ranges import LENGTH_LIMIT

log = logging.getLogger(__name__)

REMEMBERED = 256  # kinds of step

# A step that waits for its launch: its arrival and ticket, its cache and layer, the length before and after,
# and the pages that it needs, if they are new.
Waiting = tuple[Arrival, int, Cache, int, int, int, list[Draft] | None]


class Lane:
    """The steps of one kind."""

    def __init__(self, kind: StepKind, max_work: int, pages: Pages, device: torch.device) -> None:
        problem, pace = kind.job.problem, PACES[device.type]
        self.kind, self.most_pairs = kind, max_work // problem.pair_work
        self.pair_seconds = pace.seconds(problem.pair_work, 0, problem.dtype)
        self.key_seconds = pace.seconds(0, pages.token_bytes, problem.dtype)
        self.waiting: list[Waiting] = []
        self.pairs = 0


class Express:
    """The device can read and write the arena's first `reach` bytes."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        arena: Arena,
        reach: int,
        runner: Runner,
        caches: Caches,
        is_busy: Callable[[str], bool],
        metrics: Metrics,
    ) -> None:
        self._dispatcher, self._runner, self._caches, self._metrics = dispatcher, runner, caches, metrics
        self._memory, self._is_busy, self._pace = arena.memory, is_busy, PACES[dispatcher.device.type]
        self._arena, self._reach = torch.frombuffer(arena.memory, dtype=torch.uint8), reach
        self._lanes: dict[tuple[bytes, Pages], Lane | None] = {}

    def run(self, arrivals: list[Arrival]) -> list[Arrival]:
        """Answers the steps that it can, and returns the other arrivals in their order."""
        memory, caches, pace = self._memory, self._caches, self._pace
        left: list[Arrival] = []
        held: set[str] = set()  # caches for which an earlier arrival is left
        taken: set[tuple[str, int]] = set()  # layers that a waiting step uses
        lanes: list[Lane] = []
        seconds = 0.0
        for arrival in arrivals:
            message = arrival[1]
            if type(message) is tuple and seconds < pace.round_seconds:
                form, ticket, cache_id, layer, position, end, q, k, v, out, lse = message
                cache = caches.get(cache_id)
                if (
                    cache
                    and layer < cache.layer_count
                    and not (cache_id in held or (cache_id, layer) in taken or self._is_busy(cache_id))
                    and not (memory[ticket + ABANDONED] or (q | k | v | out) % GRAIN or end > self._reach)
                    and (lane := self._lanes.get((form, cache.pages)) or self._lane(form, cache.pages))
                ):
                    kind, state = lane.kind, cache.layers.get(layer)
                    start = state.length if state else 0
                    stop = start + kind.new_keys
                    if position in (None, start) and stop < LENGTH_LIMIT:
                        outline, pairs, keys = kind.over(stop)
                        its_seconds = pairs * lane.pair_seconds + keys * lane.key_seconds
                        drafts = None
                        if pairs > lane.most_pairs or its_seconds > pace.slice_seconds:
                            table = None
                        elif state and start % PAGE_TOKENS and caches.owns_tail(state, outline.pages):
                            table = state.holding.table
                        else:
                            drafts = self._draft(Change(cache, layer, start, stop))
                            table = drafts[0].table if drafts else None
                        if table is not None:
                            if not lane.waiting:
                                lanes.append(lane)
                            kind.job.records.append(
                                (outline, PLACES.pack(q, k, v, out, lse) + table.tobytes())
                            )
                            lane.waiting.append((arrival, ticket, cache, layer, start, stop, drafts))
                            lane.pairs += pairs
                            seconds += its_seconds
                            taken.add((cache_id, layer))
                            memory[ticket + LAUNCHED] = 1
                            continue
            left.append(arrival)
            held.update(caches_of(message))

        batches: dict[Hashable, list[Lane]] = {}
        for lane in lanes:
            batches.setdefault(lane.kind.job.batch_key, []).append(lane)
        if failed := [arrival for batch in batches.values() for arrival in self._launch(batch)]:
            return sorted(left + failed, key=lambda arrival: arrival[0])
        return left

    def _launch(self, lanes: list[Lane]) -> list[Arrival]:
        """Returns the arrivals if it fails."""
        jobs: list[DecodeJob] = [lane.kind.job for lane in lanes]
        steps = [step for lane in lanes for step in lane.waiting]
        flops = sum([lane.pairs * lane.kind.job.problem.pair_flops for lane in lanes])
        try:
            seconds = self._runner.timed_when_idle(partial(self._dispatcher.run, jobs))
        except Exception as error:
            self._runner.exit_if_poisoned()
            log.warning("running %d steps again, one by one, after %r", len(steps), error)
            self._caches.discard([draft for step in steps for draft in step[-1] or ()])
            return [step[0] for step in steps]
        finally:
            for lane in lanes:
                lane.waiting, lane.pairs = [], 0
                lane.kind.job.records.clear()
        self._metrics.count_batch("decode", len(steps), flops)
        self._answer(steps, seconds)
        return []

    def _answer(self, steps: list[Waiting], seconds: float) -> None:
        """As `tickets.commit` and `Caches.publish`, for all at once."""
        memory, now = self._memory, monotonic()
        for step in steps:
            memory[step[1] + COMMITTING] = 1
        tickets.fence()
        finished: dict[Peer, dict[int, float]] = {}
        for (_, _, peer), ticket, cache, layer, start, stop, drafts in steps:
            cache.used = now
            if memory[ticket + ABANDONED]:
                self._caches.discard(drafts or ())
                peer.send(Failed(ticket, dropped()))
                continue
            if drafts:
                self._caches.publish(drafts, is_append=True)
            elif start < stop:
                state = cache.layers[layer]
                state.length, state.last_start = stop, start
            if peer in finished:
                finished[peer][ticket] = 0.0
            else:
                finished[peer] = {ticket: 0.0}
        for peer, transfers in finished.items():
            peer.send(tuple(Finished(transfers, seconds)))

    def _draft(self, change: Change) -> list[Draft] | None:
        """None if the pool is full, or must be compacted first."""
        drafting = self._caches.draft([change], "the append")
        try:
            next(drafting)
        except StopIteration as end:
            drafts: list[Draft] = end.value
            return drafts
        except ServiceError:
            return None
        drafting.close()
        return None

    def _lane(self, pickled: bytes, pages: Pages) -> Lane | None:
        key = pickled, pages
        if key in self._lanes:
            return None
        form: StepForm = pickle.loads(pickled)
        cached: Any = pickle.loads(form.problem)
        try:
            cached.check_cache(pages.shape, "the cache")
            kind = step_kind(self._dispatcher, cached, pages, form.inputs, self._arena)
        except InvalidRequest:
            kind = None
        except Exception:  # it may work next time
            return None
        if kind and not self._dispatcher.is_compiled(kind.job):
            return None
        if len(self._lanes) >= REMEMBERED:
            self._lanes.clear()
        is_plain = kind and kind.job.problem.outputs == form.outputs
        self._lanes[key] = (
            Lane(kind, form.max_work, pages, self._dispatcher.device) if kind and is_plain else None
        )
        return self._lanes[key]
