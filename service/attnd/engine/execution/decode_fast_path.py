"""Runs plain decode steps as they arrive, with no task, no tensor and no copy.

The engine is one thread, so its time for each step bounds a GPU's steps a second. Here a step only adds a
record to a prepared job: the kernel reads q, k and v from the arena, appends, and writes the output in place.
`_try_add` alone decides what is eligible. Any other request, and any step that fails here, goes on unchanged
to the scheduler, which gives the same bits and words the errors.

A record is what `attnd_kernels.backends.decode.kernel` reads for one sequence: a header for its length (the
`outline`), its tensors' offsets (`PLACES`), and its block table. `pairs` are its visible query-key pairs.
"""

import logging
from collections import defaultdict
from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from time import monotonic

from attnd.engine.cost_model import COST_MODELS
from attnd.engine.execution.batch_runner import BatchRunner
from attnd.engine.execution.templates import DecodeGroup, PreparedRequest, PreparedRequestCache
from attnd.engine.fair_share import FairShare, TenantQueue
from attnd.engine.kv_cache.cache import LayerUpdate
from attnd.engine.kv_cache.manager import KVCacheManager, ReservedUpdate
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
from attnd_kernels.pages import GAP, Pages
from attnd_kernels.spec.cached import CachedProblem
from attnd_kernels.spec.ranges import LENGTH_LIMIT

log = logging.getLogger(__name__)

_TENSORS = "q", "k", "v", "out", "lse"  # in the order of a record's PLACES
_STEP_SECONDS = 5e-6  # about the host's time for a step, besides the device's
_MAX_GROUPS = 8  # for each template: one that appends nothing fits caches of many shapes


@dataclass(slots=True)
class StepBatch:
    """Steps that share a launch."""

    arrivals: list[Arrival] = field(default_factory=list)
    reserved: list[ReservedUpdate] = field(default_factory=list)  # for each arrival
    jobs: list[DecodeJob] = field(default_factory=list)
    flops: int = 0


@dataclass(slots=True)
class PendingSteps:
    """The steps that arrived together."""

    batches: defaultdict[Hashable, StepBatch] = field(default_factory=lambda: defaultdict(StepBatch))
    layers: set[tuple[str, int]] = field(default_factory=set)  # by cache id, that those steps append to
    began: float = field(default_factory=monotonic)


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

    def run(self, queues: list[TenantQueue], tenants: FairShare) -> list[Arrival]:
        """Runs the eligible steps among those tenants' arrivals, and replies. Returns the other arrivals.

        Once a tenant has had its turn, the rest of its arrivals stay for the next round.
        """
        pending, left, estimates = PendingSteps(), [], {}
        room = self._costs.round_seconds
        turn = self._costs.slice_seconds / 2 if tenants.is_contended() else room
        for queue in queues:
            seconds, most, taken = 0.0, min(turn, room), 0
            passed: set[str] = set()  # ids of caches that an earlier arrival will queue on
            for arrival in queue.arrivals:
                if seconds >= most:
                    break
                taken += 1
                if its_seconds := self._try_add(pending, arrival, queue.by_cache.busy_ids, passed):
                    seconds += its_seconds
                else:
                    left.append(arrival)
                    passed.update(arrival.request.caches)
            del queue.arrivals[:taken]
            estimates[queue.tenant], room = seconds, room - seconds
        for batch in pending.batches.values():
            if not self._try_launch(batch):
                left = sorted(left + batch.arrivals, key=attrgetter("sent_at"))
        if pending.batches:
            rate = (monotonic() - pending.began) / sum(estimates.values())
            for tenant, seconds in estimates.items():
                tenants.charge(tenant, rate * seconds)
        return left

    def _try_add(
        self, pending: PendingSteps, arrival: Arrival, busy: Container[str], passed: set[str]
    ) -> float | None:
        """If the request is eligible, reserves its append and adds it to a job. Returns its estimate."""
        request = arrival.request
        if not isinstance(request, InvokeTemplate) or len(request.caches) != 1:
            return None
        flags, template, offsets, (cache_id,), layer, positions, max_work = request

        # Nothing is ahead of it on its cache, and somebody still waits for it.
        cache = self._caches.get(arrival.tenant, cache_id)
        if not cache or layer >= cache.layer_count or self._memory[flags + CANCELLED]:
            return None
        if cache_id in busy or cache_id in passed or (cache_id, layer) in pending.layers:
            return None
        if not cache.is_pinned or cache.is_recovered:
            return None

        # The kernel takes its template, and can use its tensors where they lie.
        prepared, pages = self._templates.get(template), cache.pages
        if not (group := prepared.decode_groups.get(pages.shape) or self._group(pending, prepared, pages)):
            return None
        kind, pick_offsets, max_offset, pair_seconds, key_seconds, pair_work, pair_flops = group
        q, k, v, out, lse = pick_offsets([*offsets, 0])
        if (q | k | v | out) % GRAIN or max(offsets) > max_offset:  # misaligned, or out of the GPU's reach
            return None

        # It is no retry, it is short, and its pages can be had without waiting.
        start = cache.length(layer)
        stop = start + kind.new_keys
        if (positions and positions[0] != start) or stop >= LENGTH_LIMIT:
            return None
        job, (outline, pairs, keys) = kind.job, kind.over(stop)
        seconds = _STEP_SECONDS + pairs * pair_seconds + keys * key_seconds
        if seconds > self._costs.slice_seconds or pairs * pair_work > max_work:
            return None
        if cache.is_whole and kind.new_keys:  # its answer must wait for a mark on the disk
            return None
        update = cache.appending(layer, start, stop)
        if update.window_start and _may_see_dropped_tokens(prepared.template, update):
            return None
        if not (found := self._caches.try_reserve(update)):
            return None

        (reserved, table), batch = found, pending.batches[job.batch_key]
        if not job.records:
            batch.jobs.append(job)
        job.records.append(
            (outline, PLACES.pack(q, k, v, out, lse) + GAP.pack(*update.gap) + table.tobytes())
        )
        batch.arrivals.append(arrival)
        batch.reserved.append(reserved)
        batch.flops += pairs * pair_flops
        pending.layers.add((cache_id, layer))
        cache.used = pending.began
        self._memory[flags + LAUNCHED] = 1
        return seconds

    def _group(self, pending: PendingSteps, prepared: PreparedRequest, pages: Pages) -> DecodeGroup | None:
        groups = prepared.decode_groups
        if pages.shape not in groups:
            if monotonic() - pending.began > self._costs.round_seconds:  # many new templates came at once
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
            self._transfers.device_visible_bytes - max(byte_size(*info) for info in tensors.values()),
            self._costs.seconds(problem.pair_work, 0, problem.dtype),
            self._costs.seconds(0, pages.token_bytes, problem.dtype),
            problem.pair_work,
            problem.pair_flops,
        )

    def _try_launch(self, batch: StepBatch) -> bool:
        began = monotonic()
        try:
            self._dispatcher.run(batch.jobs)
        except Exception as error:
            self._runner.exit_if_poisoned()
            log.warning("running %d steps again, one by one, after %r", len(batch.arrivals), error)
            self._caches.abort(batch.reserved)
            return False
        finally:
            for job in batch.jobs:
                job.records.clear()
        # While the kernel runs. It can now fail only by a CUDA fault, which ends the engine and every cache.
        finished, dropped = self._commit(batch)
        self._metrics.count_batch(batch.jobs[0].backend, len(batch.arrivals), batch.flops)
        self._metrics.count_path("decode_fast_path", len(batch.arrivals))
        self._runner.wait_for_device()
        seconds = monotonic() - began
        for worker, transfer_seconds in finished.items():
            worker.send(tuple(BatchFinished(transfer_seconds, seconds)))
        for _, request, worker, _ in dropped:
            worker.send(RequestFailed(request.flags, cancelled()))
        return True

    def _commit(self, batch: StepBatch) -> tuple[dict[WorkerConnection, dict[int, float]], list[Arrival]]:
        """Returns each worker's `BatchFinished.transfer_seconds`, and the steps that have been cancelled."""
        all_flags, committed, dropped = [arrival.request.flags for arrival in batch.arrivals], [], []
        allowed = request_flags.try_commit_each(self._memory, all_flags)
        finished: defaultdict[WorkerConnection, dict[int, float]] = defaultdict(dict)
        for arrival, flags, reserved, may_commit in zip(
            batch.arrivals, all_flags, batch.reserved, allowed, strict=True
        ):
            if may_commit:
                committed.append(reserved)
                finished[arrival.worker][flags] = 0.0
            else:
                self._caches.abort([reserved])
                dropped.append(arrival)
        self._caches.commit(committed, is_append=True)
        return finished, dropped


def _may_see_dropped_tokens(template: Template, update: LayerUpdate) -> bool:
    """Judged by the first row, which sees furthest back. The general path decides the other cases."""
    cached = template.problem
    assert isinstance(cached, CachedProblem)
    _, _, _, low, _, chunk, _, sinks = cached.mask.one_range(cached.new.rows, update.stop)
    kept_sinks, first_key = update.cache.windows.sink_tokens, max(low, 0) // chunk * chunk
    return update.window_start > kept_sinks and (first_key < update.window_start or sinks > kept_sinks)
