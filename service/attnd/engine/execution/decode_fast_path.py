"""Runs plain decode steps as they arrive, with no task, no tensor and no copy.

The engine is one thread, so its time for each step bounds a GPU's steps a second. Here a step only adds a
record to a prepared job: the kernel reads q, k and v from the arena, appends, and writes the output in place.
`_try_add` alone decides what is eligible. Any other request, and any step that fails here, goes on unchanged
to the scheduler, which gives the same bits and words the errors.
"""

import logging
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter, itemgetter
from time import perf_counter
from typing import NamedTuple

from attnd.engine.cost_model import COST_MODELS
from attnd.engine.execution.batch_runner import BatchRunner
from attnd.engine.execution.templates import DecodeGroup, PreparedRequest, PreparedRequestCache
from attnd.engine.fair_share import FairShare
from attnd.engine.kv_cache.manager import KVCacheManager, LayerUpdate, ReservedUpdate
from attnd.engine.task import Arrival, cancelled
from attnd.engine.transfers import Transfers
from attnd.ipc import request_flags
from attnd.ipc.channel import WorkerConnection
from attnd.ipc.messages import BatchFinished, InvokeTemplate, RequestFailed, Template
from attnd.ipc.request_flags import CANCELLED, LAUNCHED
from attnd.metrics import Metrics
from attnd.wire.tensors import byte_size
from attnd_kernels import InvalidRequest
from attnd_kernels.backends.decode.backend import DecodeJob
from attnd_kernels.backends.decode.records import GRAIN, PLACES
from attnd_kernels.decode_steps import step_kind
from attnd_kernels.dispatch import Dispatcher, is_out_of_memory
from attnd_kernels.pages import Pages
from attnd_kernels.spec.cached import CachedProblem
from attnd_kernels.spec.ranges import LENGTH_LIMIT

log = logging.getLogger(__name__)

_TENSORS = "q", "k", "v", "out", "lse"  # in the order of a record's PLACES
_STEP_SECONDS = 5e-6  # about the host's time for a step, besides the device's
_MAX_GROUPS = 8  # for each template: one that appends nothing fits caches of many shapes


class Step(NamedTuple):
    arrival: Arrival
    job: DecodeJob
    reserved: ReservedUpdate
    flops: int


@dataclass(slots=True)
class Round:
    """The steps that arrived together."""

    batches: defaultdict[Hashable, list[Step]] = field(default_factory=lambda: defaultdict(list))
    layers: set[tuple[str, int]] = field(default_factory=set)  # by cache id, that those steps append to
    queued: set[tuple[int, str]] = field(default_factory=set)  # tenants' caches that other arrivals name
    seconds: float = 0  # estimated
    by_tenant: defaultdict[int, float] = field(default_factory=lambda: defaultdict(float))  # its parts
    began: float = field(default_factory=perf_counter)


class DecodeFastPath:
    def __init__(
        self,
        dispatcher: Dispatcher,
        transfers: Transfers,
        runner: BatchRunner,
        caches: KVCacheManager,
        templates: PreparedRequestCache,
        metrics: Metrics,
    ) -> None:
        self._dispatcher, self._runner, self._caches = dispatcher, runner, caches
        self._templates, self._metrics, self._costs = templates, metrics, COST_MODELS[dispatcher.device.type]
        self._transfers, self._memory = transfers, transfers.arena.memory

    def run(self, arrivals: list[Arrival], tenants: FairShare) -> list[Arrival]:
        """Runs the eligible steps and replies to them. Returns the other arrivals, in their order.

        Once a tenant has had its turn, the rest of its arrivals go back to its queue for the next round.
        """
        round_, left, most = Round(), [], self._costs.round_seconds
        turn = self._costs.slice_seconds / 2 if tenants.is_contended() else most
        for arrival in arrivals:
            if round_.seconds >= most or round_.by_tenant[arrival.tenant] >= turn:
                tenants.wake(arrival.tenant).arrivals.append(arrival)
            elif not self._try_add(round_, arrival):
                left.append(arrival)
                round_.queued.update([(arrival.tenant, cache_id) for cache_id in arrival.request.caches])
        for steps in round_.batches.values():
            if not self._try_launch(steps):
                left = sorted(left + [step.arrival for step in steps], key=attrgetter("sent_at"))
        if round_.seconds:
            rate = (perf_counter() - round_.began) / round_.seconds
            for tenant, seconds in round_.by_tenant.items():
                tenants.charge(tenant, rate * seconds)
        return left

    def _try_add(self, round_: Round, arrival: Arrival) -> bool:
        """If the request is eligible, reserves its append and adds its record to its group's job."""
        request = arrival.request
        if not isinstance(request, InvokeTemplate) or len(request.caches) != 1:
            return False
        flags, template, offsets, (cache_id,), layer, positions, max_work = request

        # Nothing is ahead of it on its cache, and somebody still waits for it.
        cache = self._caches.get(arrival.tenant, cache_id)
        if not cache or layer >= cache.layer_count or self._memory[flags + CANCELLED]:
            return False
        is_queued = self._caches.is_busy(cache) or (cache.tenant, cache_id) in round_.queued
        if is_queued or (cache_id, layer) in round_.layers:
            return False

        # The kernel takes its template, and can use its tensors where they lie.
        if not (group := self._group(round_, self._templates.get(template), cache.pages)):
            return False
        q, k, v, out, lse = group.pick_offsets([*offsets, 0])
        end = max(offsets) + group.largest_bytes
        if (q | k | v | out) % GRAIN or end > self._transfers.device_visible_bytes:
            return False

        # It is no retry, it is short, and its pages can be had without waiting.
        kind, start = group.kind, cache.length(layer)
        stop = start + kind.new_keys
        if (positions and positions[0] != start) or stop >= LENGTH_LIMIT:
            return False
        job, (outline, pairs, keys) = kind.job, kind.over(stop)
        seconds = _STEP_SECONDS + pairs * group.pair_seconds + keys * group.key_seconds
        if seconds > self._costs.slice_seconds or pairs * job.problem.pair_work > max_work:
            return False
        if not (reserved := self._caches.try_reserve(LayerUpdate(cache, layer, start, stop))):
            return False

        job.records.append((outline, PLACES.pack(q, k, v, out, lse) + reserved.table.tobytes()))
        flops = pairs * job.problem.pair_flops
        round_.batches[job.batch_key].append(Step(arrival, job, reserved, flops))
        round_.layers.add((cache_id, layer))
        round_.seconds += seconds
        round_.by_tenant[cache.tenant] += seconds
        self._memory[flags + LAUNCHED] = 1
        return True

    def _group(self, round_: Round, prepared: PreparedRequest, pages: Pages) -> DecodeGroup | None:
        groups = prepared.decode_groups
        if pages.shape not in groups:
            if perf_counter() - round_.began > self._costs.round_seconds:  # many new templates came at once
                return None
            try:
                group = self._prepare_group(prepared.template, pages)
            except Exception as error:
                log.warning("a kind of decode step cannot take the fast path", exc_info=True)
                if is_out_of_memory(error):  # so it may work next time
                    return None
                group = None
            if group and not self._dispatcher.is_compiled(group.kind.job):  # the general path compiles it
                return None
            if len(groups) >= _MAX_GROUPS:
                groups.clear()
            groups[pages.shape] = group
        return groups[pages.shape]

    def _prepare_group(self, template: Template, pages: Pages) -> DecodeGroup | None:
        """The part of `_try_add` that is the same for every step of a template."""
        cached, tensors = template.problem, template.inputs | template.outputs
        assert isinstance(cached, CachedProblem)
        if template.refs or template.regions or not tensors.keys() <= set(_TENSORS):
            return None
        try:
            cached.check_cache(pages.shape, "the cache")
            kind = step_kind(self._dispatcher, cached, pages, template.inputs, self._transfers.arena_bytes)
        except InvalidRequest:
            return None
        if not kind or (problem := kind.job.problem).outputs != template.outputs:
            return None
        return DecodeGroup(
            kind,
            itemgetter(*([*tensors].index(name) if name in tensors else -1 for name in _TENSORS)),
            max(byte_size(*info) for info in tensors.values()),
            self._costs.seconds(problem.pair_work, 0, problem.dtype),
            self._costs.seconds(0, pages.token_bytes, problem.dtype),
        )

    def _try_launch(self, steps: list[Step]) -> bool:
        jobs = list(dict.fromkeys([step.job for step in steps]))
        try:
            seconds = self._runner.timed_on_host(partial(self._dispatcher.run, jobs))
        except Exception as error:
            self._runner.exit_if_poisoned()
            log.warning("running %d steps again, one by one, after %r", len(steps), error)
            self._caches.abort([step.reserved for step in steps])
            return False
        finally:
            for job in jobs:
                job.records.clear()
        self._metrics.count_batch("decode", len(steps), sum([step.flops for step in steps]))
        self._metrics.count_path("decode_fast_path", len(steps))
        self._commit_and_reply(steps, seconds)
        return True

    def _commit_and_reply(self, steps: list[Step], seconds: float) -> None:
        committed = []
        finished: defaultdict[WorkerConnection, dict[int, float]] = defaultdict(dict)
        for (_, request, worker, _), _, reserved, _ in steps:
            reserved.update.cache.touch()
            if request_flags.try_commit(self._memory, request.flags):
                committed.append(reserved)
                finished[worker][request.flags] = 0.0  # seconds of transfer
            else:
                self._caches.abort([reserved])
                worker.send(RequestFailed(request.flags, cancelled()))
        self._caches.commit(committed, is_append=True)
        for worker, transfer_seconds in finished.items():
            worker.send(BatchFinished(transfer_seconds, seconds))
