"""Attention over caches. An append finds its pages first, and shows only once the answer is ready."""

import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING

from attnd.engine import tickets
from attnd.engine.arena import Arena, Slot
from attnd.engine.caches import Cache, Caches, Change, Draft
from attnd.engine.compute import Compute, Tensors, token_bytes
from attnd.engine.messages import CacheCall, CacheOrder, NeedsRoom
from attnd.engine.runner import Runner
from attnd.engine.tasks import Computed, OnTray, Steps, Task, dropped
from attnd.errors import ServiceError, invalid, shown, too_large
from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.pages import Paged, PageTable
from attnd_kernels.spec.cached import CachedProblem, CacheShape
from attnd_kernels.spec.problem import Problem, TensorInfo
from attnd_kernels.spec.ranges import LENGTH_LIMIT, area_of, keys_seen

if TYPE_CHECKING:
    from attnd_kernels.backends.decode.tray import StepKind

REMEMBERED = 256  # kinds of request
REMEMBERED_BYTES = 16 << 10  # of each, at most

_unpickle = lru_cache(REMEMBERED)(pickle.loads)


class CachedAttention:
    def __init__(
        self, dispatcher: Dispatcher, arena: Arena, runner: Runner, compute: Compute, caches: Caches
    ) -> None:
        self._dispatcher, self._memory, self._tray = dispatcher, arena.memory, runner.tray
        self._compute, self._caches, self._view = compute, caches, memoryview(arena.memory)
        self._kinds: dict[tuple[bytes, CacheShape], StepKind | None] = {}

    def attend(self, task: Task, order: CacheOrder) -> Steps[Computed]:
        call = order.call
        caches = self._caches.find(call.caches)
        for cache in caches:
            if call.layer >= cache.layer_count:
                raise invalid(
                    f"layer is {call.layer}, but must be below {cache.layer_count}, "
                    f"the layers of cache {shown(cache.id)}"
                )
        if self._tray and len(caches) == 1 and not order.refs and len(call.problem) <= REMEMBERED_BYTES:
            start, kind = caches[0].length(call.layer), self._kind(order, caches[0])
            if (
                kind
                and call.positions in (None, [start])
                and (step := self._step(order, kind, caches[0], start))
            ):
                return step
        return self._attend(task, order, caches)

    def _kind(self, order: CacheOrder, cache: Cache) -> "StepKind | None":
        """What the tray needs for such requests, if it takes them."""
        key = order.call.problem, cache.pages.shape
        if key not in self._kinds:
            assert self._tray is not None
            cached = _checked(order.call, [cache])
            infos = {name: TensorInfo(slot.shape, slot.dtype) for name, slot in order.inputs.items()}
            if len(self._kinds) >= REMEMBERED:
                self._kinds.clear()
            self._kinds[key] = self._tray.kind(cached, cache.pages, infos)
        return self._kinds[key]

    def _step(self, order: CacheOrder, kind: "StepKind", cache: Cache, start: int) -> Steps[Computed] | None:
        """The way over the tray; or None if anything about the step is unusual."""
        problem, pace, stop = kind.job.problem, self._compute.pace, start + kind.new_keys
        ranges = kind.mask.one_range(kind.rows, stop)
        area = area_of(ranges)
        work = area * kind.pair_work
        seconds = pace.seconds(work, keys_seen(ranges) * cache.pages.token_bytes, problem.dtype)
        if work > order.call.max_work or seconds > pace.slice_seconds or stop >= LENGTH_LIMIT:
            return None
        if order.outputs["out"].shape != problem.outputs["out"].shape or not self._dispatcher.is_compiled(
            kind.job
        ):
            return None

        def steps() -> Steps[Computed]:
            tray, view, change = self._tray, self._view, Change(cache, order.call.layer, start, stop)
            assert tray is not None
            drafts = [Draft(change, None)]
            if not self._caches.fits_in_place(change):
                drafts = yield from self._caches.draft([change], "the append")
            try:
                began = perf_counter()
                tensors = {
                    name: view[slot.offset : slot.offset + slot.size] for name, slot in order.inputs.items()
                }
                place = tray.add(kind, tensors, ranges, drafts[0].table)
                loaded = perf_counter()
                kernel_seconds, _ = yield OnTray(kind.job, seconds)
                ran = perf_counter()
                for name, (first, last) in kind.outputs.items():
                    offset = order.outputs[name].offset
                    view[offset : offset + last - first] = tray.results[place + first : place + last]
                self._commit(order.ticket)
            except BaseException:
                self._caches.discard(drafts)
                raise
            self._caches.publish(drafts, is_append=True)
            return Computed(
                loaded - began + perf_counter() - ran, kernel_seconds, "decode", area * kind.pair_flops
            )

        return steps()

    def _attend(self, task: Task, order: CacheOrder, caches: list[Cache]) -> Steps[Computed]:
        call, compute, cached = order.call, self._compute, _checked(order.call, caches)
        pages, counts = caches[0].pages if caches else None, cached.new.ranges.sk.tolist()
        lengths = [cache.length(call.layer) for cache in caches]
        is_repeat = call.positions not in (None, lengths)
        starts = call.positions or lengths
        changes = [
            Change(cache, call.layer, n, n + count)
            for cache, n, count in zip(caches, starts, counts, strict=True)
        ]
        if is_repeat and not all(map(_was_last, changes)):
            raise _mismatch(starts, lengths, "")

        new = cached.new
        shape = pages.shape if pages else CacheShape(new.kv_heads, new.head_dim, new.v_head_dim, new.dtype)
        problem = cached.over(shape, [change.stop for change in changes])
        if problem.work > call.max_work:
            raise too_large(
                f"the request takes {problem.work} flops, but --max-flops is {call.max_work}: split it"
            )
        key_bytes = sum(map(keys_seen, problem.ranges.each())) * token_bytes(problem)

        with compute.holding(order.inputs, order.refs) as resident:
            outputs = yield from self._room(task, order, problem)
            inputs = yield from compute.load(order.inputs, resident, self._dispatcher.device_for(problem))
            if is_repeat:
                drafts = [Draft(change, None) for change in changes]
                appends = self._appends(cached, compute.tensors(inputs, self._dispatcher.device), drafts)
                if not all(append.is_in_place() for append in appends):
                    raise _mismatch(starts, lengths, " and k and v are not those of the last append")
            else:
                drafts = yield from self._caches.draft(changes, "the append")

            def to_pages(tensors: Tensors) -> tuple[Paged, list[Append]]:
                appends = [] if is_repeat else self._appends(cached, tensors, drafts)
                for name in "kv":
                    tensors.pop(name, None)
                tables: list[PageTable] = [draft.table for draft in drafts]
                its_pages = pages or self._caches.pages(shape)
                return Paged(its_pages, tables, starts if cached.masks_new_keys else None), appends

            try:
                computed = yield from compute.run(
                    order.ticket, problem, problem.work, key_bytes, inputs, outputs, to_pages
                )
                yield from compute.keep(inputs, order.refs)
                self._commit(order.ticket)
            except BaseException:
                self._caches.discard(drafts)
                raise
            self._caches.publish(drafts, is_append=True)
            return computed

    def _appends(self, cached: CachedProblem, tensors: Tensors, drafts: Sequence[Draft]) -> list[Append]:
        if not cached.appends or not drafts:
            return []
        k, v = (tensors[name].to(self._dispatcher.device) for name in "kv")
        tokens, appends, token = NewTokens.of(drafts[0].change.cache.pages, cached.new, k, v), [], 0
        for index, draft in enumerate(drafts):
            _, _, start, stop = draft.change
            if start < stop:
                appends.append(
                    Append(tokens, token if cached.new.packed else index, draft.table, start, stop - start)
                )
            token += stop - start
        return appends

    @staticmethod
    def _room(task: Task, order: CacheOrder, problem: Problem) -> Steps[dict[str, Slot]]:
        if all(order.outputs[name].shape == info.shape for name, info in problem.outputs.items()):
            return order.outputs
        task.room = Future()
        task.peer.send(NeedsRoom(order.ticket, problem.outputs))
        outputs: dict[str, Slot] = yield task.room
        task.order = order._replace(outputs=outputs)
        return outputs

    def _commit(self, ticket: int) -> None:
        if not tickets.commit(self._memory, ticket):
            raise dropped()


def _checked(call: CacheCall, caches: Sequence[Cache]) -> CachedProblem:
    cached: CachedProblem = (_unpickle if len(call.problem) <= REMEMBERED_BYTES else pickle.loads)(
        call.problem
    )
    for shape, cache in {cache.pages.shape: cache for cache in reversed(caches)}.items():
        cached.check_cache(shape, f"cache {shown(cache.id)}")
        if shape != caches[0].pages.shape:
            raise invalid(
                f"caches lists {shown(cache.id)}, but its kv_heads and v_head_dim must be those of the first"
            )
    return cached


def _was_last(change: Change) -> bool:
    """Whether it has the place of its layer's last append. A sequence that appends nothing need not."""
    cache, layer, start, stop = change
    return stop == cache.length(layer) and (start == stop or cache.layers[layer].last_start == start)


def _mismatch(positions: Sequence[int], lengths: list[int], more: str) -> ServiceError:
    index = next(
        n for n, (position, length) in enumerate(zip(positions, lengths, strict=True)) if position != length
    )
    return ServiceError(
        "position_mismatch",
        f"positions[{index}] is {shown(positions[index])}, but that cache holds {lengths[index]} tokens "
        f"in this layer{more}: see lengths",
        lengths=lengths,
    )
