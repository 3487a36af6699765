"""Attention over caches on the general path. An append is reserved first, and committed once it has run."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from attnd.engine.cost_model import ITEM_SECONDS
from attnd.engine.execution.executor import Executor, Tensors, token_bytes
from attnd.engine.execution.templates import BoundRequest
from attnd.engine.kv_cache.cache import KVCache, LayerUpdate
from attnd.engine.kv_cache.manager import KVCacheManager, ReservedUpdate
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import PAUSE, Computed, Enqueue, Task, TaskCoroutine, cancelled, commit_or_raise
from attnd.engine.tiers.assembly import Tiers
from attnd.errors import ServiceError, invalid, shown, too_much_work
from attnd.ipc.arena import Arena
from attnd.ipc.messages import ResizeOutputs
from attnd_kernels.appends import Append, NewTokens
from attnd_kernels.dispatch import Dispatcher
from attnd_kernels.pages import Paged
from attnd_kernels.spec.cached import CachedProblem, CacheShape
from attnd_kernels.spec.problem import Problem
from attnd_kernels.spec.ranges import keys_seen
from attnd_kernels.visibility import sees_between

LEAST_TOKEN_BYTES = 512  # that a cached token is estimated as: a narrow page costs as much as a usual one
FEW_CACHES = 32  # with more, checking a request is itself work that waits for a turn


class CachedAttention:
    def __init__(
        self,
        dispatcher: Dispatcher,
        arena: Arena,
        executor: Executor,
        pool: PoolManager,
        caches: KVCacheManager,
        tiers: Tiers,
    ) -> None:
        self._dispatcher, self._memory, self._pool = dispatcher, arena.memory, pool
        self._executor, self._caches, self._tiers = executor, caches, tiers

    def attend(self, task: Task, request: BoundRequest, cached: CachedProblem) -> TaskCoroutine[Computed]:
        executor, message, new = self._executor, request.message, cached.new
        is_wide = len(message.caches) > FEW_CACHES
        if is_wide:
            yield Enqueue(len(message.caches) * ITEM_SECONDS)
        caches = self._caches.find(request.tenant, message.caches)
        _check_caches(cached, caches, message.layer)
        pages, counts = caches[0].pages if caches else None, new.ranges.sk.tolist()
        lengths = [cache.length(message.layer) for cache in caches]
        # A client that lost the response sends its last append again, with the positions that it had then.
        is_retry, starts = message.positions not in (None, lengths), message.positions or lengths
        updates = [
            cache.appending(message.layer, start, start + count)
            for cache, start, count in zip(caches, starts, counts, strict=True)
        ]
        if is_retry and not all(map(_was_last_append, updates)):
            raise _mismatch(starts, lengths, "")

        if is_wide:
            yield PAUSE
        shape = pages.shape if pages else CacheShape(new.kv_heads, new.head_dim, new.v_head_dim, new.dtype)
        problem = cached.over(shape, [update.stop for update in updates])
        if not problem.sparse and problem.work > message.max_work:
            raise too_much_work(problem.work, message.max_work)
        key_bytes = sum(map(keys_seen, problem.ranges.each())) * max(token_bytes(problem), LEAST_TOKEN_BYTES)
        if is_wide:
            yield PAUSE

        with (
            executor.pin_residents(request) as resident,
            executor.regions.bind(request.tenant, request.template.regions) as binding,
            self._tiers.hold(caches) as hold,
        ):
            request = yield from _fit_outputs(task, request, problem)
            device = self._dispatcher.device_for(problem)
            inputs = yield from executor.load(request, resident, device, binding)
            masked_from = starts if cached.masks_new_keys else None
            if any(update.window_start for update in updates):
                with self._pool.immovable([], resident.values(), 0):
                    yield from _check_windows(
                        problem, executor.tensors(inputs, device, problem), updates, masked_from
                    )
            if is_retry:
                yield from hold.bring()
                reserved = [ReservedUpdate(update, None) for update in updates]
                to_appends = partial(self._appends, cached, reserved)
                if not (yield from executor.matches_last_append(inputs, to_appends)):
                    raise _mismatch(starts, lengths, " and k and v are not those of the last append")
            else:
                reserved = yield from hold.run(partial(self._caches.reserve, updates, "the append"))

            def to_pages(tensors: Tensors) -> tuple[Paged, list[Append]]:
                appends = [] if is_retry else self._appends(cached, reserved, tensors)
                for name in "kv":
                    tensors.pop(name, None)
                tables, gaps = [each.table for each in reserved], [update.gap for update in updates]
                return Paged(pages or self._caches.pages(shape), tables, masked_from, gaps), appends

            try:
                computed = yield from executor.run(request, problem, key_bytes, inputs, to_pages, sum(counts))
                yield from executor.make_resident(inputs, request)
                commit_or_raise(self._memory, message.flags)
            except BaseException:
                self._caches.abort(reserved)
                raise
            if not is_retry:
                yield from self._caches.commit_in_pieces(reserved, is_append=True)
        yield from self._tiers.wait_for_marks(caches)
        return computed

    def _appends(
        self, cached: CachedProblem, reserved: Sequence[ReservedUpdate], tensors: Tensors
    ) -> list[Append]:
        if not cached.appends or not reserved:
            return []
        k, *v = (tensors[name].to(self._dispatcher.device) for name in ("k" if cached.new.v_from_k else "kv"))
        tokens, appends, token = NewTokens(reserved[0].update.cache.pages, cached.new, k, *v), [], 0
        for index, each in enumerate(reserved):
            start, count = each.update.gap.close(each.update.start), each.update.stop - each.update.start
            if count:
                appends.append(
                    Append(tokens, token if cached.new.packed else index, each.table, start, count)
                )
            token += count
        return appends


def _fit_outputs(task: Task, request: BoundRequest, problem: Problem) -> TaskCoroutine[BoundRequest]:
    """Asks the worker for other room if the caches give the outputs other shapes than it expected."""
    regions = request.template.regions
    outputs = request.outputs | regions.outputs if regions else request.outputs
    if all(outputs[name].shape == info.shape for name, info in problem.outputs.items()):
        return request
    if task.worker.is_gone:  # and would never reply
        raise cancelled()
    if task.resize is None:  # else this is a retry, and the worker has replied already
        task.resize = Future()
        task.worker.send(ResizeOutputs(request.message.flags, problem.outputs))
    return request._replace(outputs=(yield task.resize))


def _check_caches(cached: CachedProblem, caches: Sequence[KVCache], layer: int) -> None:
    for cache in caches:
        if layer >= cache.layer_count:
            raise invalid(
                f"layer is {layer}, but must be below {cache.layer_count}, "
                f"the layers of cache {shown(cache.id)}"
            )
    for shape, cache in {cache.pages.shape: cache for cache in reversed(caches)}.items():
        cached.check_cache(shape, f"cache {shown(cache.id)}")
        for name, its, first in zip(shape._fields, shape, caches[0].pages.shape, strict=True):
            if its != first:
                raise invalid(
                    f"caches lists {shown(cache.id)}, whose {name} is {its or 'absent'}, "
                    f"but it must be as the first's: {first or 'absent'}"
                )


def _check_windows(
    problem: Problem, tensors: Tensors, updates: Sequence[LayerUpdate], masked_from: Sequence[int] | None
) -> TaskCoroutine[None]:
    """Refuses masks that show a token which its window has dropped, or is about to."""
    sinks = [update.cache.windows.sink_tokens for update in updates]
    for found in sees_between(problem, tensors, sinks, [each.window_start for each in updates], masked_from):
        if found is None:
            yield PAUSE
            continue
        cache, layer, _, _, window_start, _ = updates[found]
        raise invalid(
            f"the mask shows a token from {sinks[found]} to {window_start - 1} of cache {shown(cache.id)}, "
            f"but its window of {cache.windows.of_layer(layer)} does not keep those: hide them, as b:N,0 does"
        )


def _was_last_append(update: LayerUpdate) -> bool:
    """Whether it covers the same tokens as its layer's last append. One that adds no token need not."""
    cache, layer, start, stop, *_ = update
    return stop == cache.length(layer) and (start == stop or cache.last_starts.get(layer) == start)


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
