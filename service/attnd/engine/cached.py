"""Attention over caches. An append finds its pages first, and shows only once the answer is ready."""

import pickle
from collections.abc import Sequence
from concurrent.futures import Future
from functools import lru_cache

from attnd.engine.arena import Arena, Slot
from attnd.engine.caches import Cache, Caches, Change, Draft
from attnd.engine.compute import Compute, Tensors, token_bytes
from attnd.engine.messages import CacheCall, CacheOrder, NeedsRoom
from attnd.engine.tasks import Computed, Steps, Task, commit
from attnd.errors import ServiceError, invalid, shown, too_much_work
from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.pages import Paged, PageTable
from attnd_kernels.spec.cached import CachedProblem, CacheShape
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import keys_seen

REMEMBERED = 256  # kinds of request
REMEMBERED_BYTES = 16 << 10  # of each, at most

_unpickle = lru_cache(REMEMBERED)(pickle.loads)


class CachedAttention:
    def __init__(self, dispatcher: Dispatcher, arena: Arena, compute: Compute, caches: Caches) -> None:
        self._dispatcher, self._memory, self._compute, self._caches = (
            dispatcher,
            arena.memory,
            compute,
            caches,
        )

    def attend(self, task: Task, order: CacheOrder) -> Steps[Computed]:
        call = order.call
        caches = self._caches.find(call.caches)
        for cache in caches:
            if call.layer >= cache.layer_count:
                raise invalid(
                    f"layer is {call.layer}, but must be below {cache.layer_count}, "
                    f"the layers of cache {shown(cache.id)}"
                )
        compute, cached = self._compute, _checked(call, caches)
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
            raise too_much_work(problem.work, call.max_work)
        key_bytes = sum(map(keys_seen, problem.ranges.each())) * token_bytes(problem)

        with (
            compute.holding(order.inputs, order.refs) as resident,
            compute.regions.borrow(order.shared) as loan,
        ):
            outputs = yield from self._room(task, order, problem)
            device = self._dispatcher.device_for(problem)
            inputs = yield from compute.load(order.inputs, resident, device, loan)
            if is_repeat:
                drafts = [Draft(change, None) for change in changes]
                if not (yield from compute.holds(inputs, lambda sent: self._appends(cached, sent, drafts))):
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
                    order.ticket, problem, problem.work, key_bytes, inputs, outputs, to_pages, sum(counts)
                )
                yield from compute.keep(inputs, order.refs)
                commit(self._memory, order.ticket)
            except BaseException:
                self._caches.discard(drafts)
                raise
            self._caches.publish(drafts, is_append=True)
            return computed

    def _appends(self, cached: CachedProblem, tensors: Tensors, drafts: Sequence[Draft]) -> list[Append]:
        if not cached.appends or not drafts:
            return []
        k, v = (tensors[name].to(self._dispatcher.device) for name in "kv")
        tokens, appends, token = NewTokens(drafts[0].change.cache.pages, cached.new, k, v), [], 0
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
        slots = order.outputs | order.shared.outputs if order.shared else order.outputs
        if all(slots[name].shape == info.shape for name, info in problem.outputs.items()):
            return order.outputs
        task.room = Future()
        task.peer.send(NeedsRoom(order.ticket, problem.outputs))
        outputs: dict[str, Slot] = yield task.room
        task.order = order._replace(outputs=outputs)
        return outputs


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
