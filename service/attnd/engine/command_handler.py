"""Carries out `ipc.commands`."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import product

import numpy as np

from attnd.engine.client_memory.registry import RegionRegistry
from attnd.engine.cost_model import COST_MODELS, ITEM_SECONDS
from attnd.engine.execution.executor import PIECE_TOKENS
from attnd.engine.kv_cache.cache import KVCache
from attnd.engine.kv_cache.manager import PIECE_UPDATES, KVCacheManager, ReservedUpdate
from attnd.engine.kv_cache.pool_manager import PoolManager
from attnd.engine.task import PAUSE, Enqueue, TaskCoroutine, cancelled, commit_or_raise
from attnd.engine.tiers.assembly import Tiers
from attnd.engine.tiers.residency import Hold
from attnd.engine.transfers import Transfers
from attnd.errors import invalid, shown
from attnd.ipc import commands, request_flags
from attnd.ipc.arena import Arena
from attnd.ipc.commands import Description, Outcome, TokenSpan
from attnd.ipc.messages import RunCommand
from attnd_kernels.pages import PAGE_TOKENS, Gap, PageTable
from attnd_kernels.spec.lengths import limit_length
from attnd_kernels.spec.ranges import Ints


class CommandHandler:
    def __init__(
        self,
        arena: Arena,
        pool: PoolManager,
        caches: KVCacheManager,
        tiers: Tiers,
        transfers: Transfers,
        regions: RegionRegistry,
    ) -> None:
        self._memory, self._pool, self._caches, self._transfers = arena.memory, pool, caches, transfers
        self._device = pool.pool.memory.device
        self._tiers, self._regions = tiers, regions

    def handle(self, request: RunCommand, tenant: int) -> TaskCoroutine[Outcome]:
        if isinstance(command := request.command, commands.CacheCommand):
            return (yield from self._on_cache(request.flags, command, tenant))
        if not request_flags.try_commit(self._memory, request.flags):
            raise cancelled()
        residents = self._pool.residents
        match command:
            case commands.Create():
                limit_length("a layer", max(command.lengths))
                with self._tiers.hold([]) as hold:
                    cache = yield from hold.run(partial(self._caches.create, tenant, command))
                return self._tiers.describe(cache)
            case commands.ListCaches():
                yield Enqueue(command.limit * ITEM_SECONDS)
                return self._caches.directory.listing(tenant, command, self._tiers.describe)
            case commands.UploadTensors(refs):
                tensors = yield from self._transfers.load(refs, self._device)
                with self._tiers.hold([]) as hold:
                    yield from hold.run(partial(self._pool.make_resident, tenant, tensors))
                self._transfers.await_loads()
            case commands.FindTensors(ids):
                residents.unpin(residents.pin(tenant, ids))
            case commands.DropTensor(tensor_id):
                residents.drop(tenant, tensor_id)
            case commands.Register(region):
                self._regions.register(tenant, region)
            case commands.Unregister(kind, name):
                yield from self._regions.unregister(tenant, kind, name)
            case commands.ListRegions(kind, name):
                return self._regions.describe(tenant, kind, name)
        return None

    def _on_cache(
        self, flags: int, command: commands.CacheCommand, tenant: int
    ) -> TaskCoroutine[Description | None]:
        if isinstance(command, commands.Delete):
            # It runs even when it is cancelled, since it may be the clean-up after a client that left.
            request_flags.try_commit(self._memory, flags)
            (cache,) = self._caches.find(tenant, [command.id], takes_recovered=True)
            self._caches.delete(cache)
            yield from self._tiers.wait_for_marks([cache])
            return None
        if self._memory[flags + request_flags.CANCELLED]:
            raise cancelled()
        takes_recovered = isinstance(command, commands.Truncate) and command.takes_recovered
        (cache,) = self._caches.find(tenant, [command.id], takes_recovered)
        if isinstance(command, commands.Describe):
            return self._tiers.describe(cache)
        if isinstance(command, commands.Truncate):
            _check_truncate(cache, command.length, command.keep)
        with self._tiers.hold([cache]) as hold:
            yield from hold.bring()
            commit_or_raise(self._memory, flags)
            described = yield from self._on_held_cache(command, cache, hold)
        yield from self._tiers.wait_for_marks([cache])
        return described

    def _on_held_cache(
        self, command: commands.CacheCommand, cache: KVCache, hold: Hold
    ) -> TaskCoroutine[Description | None]:
        match command:
            case commands.Fork():
                fork = yield from hold.run(partial(self._caches.fork, cache, command))
                return self._tiers.describe(fork)._replace(ttl_seconds=cache.ttl_seconds)
            case commands.FinishImport(_, ttl_seconds, name):
                self._caches.finish_import(cache, ttl_seconds, name)
            case commands.Truncate(_, length, keep):
                yield from hold.run(partial(self._truncate, cache, length, keep))
            case commands.ReadTokens(_, spans):
                yield self._enqueue_copy(spans)
                for layer, part, start, ref in spans:
                    slots = cache.slots_of_kept(layer, start, ref.shape[0])
                    tokens = cache.pages.read(part, cache.table(layer), slots)
                    yield from self._transfers.store({part: ref}, {part: tokens})
                    yield PAUSE
                return None
            case commands.WriteTokens(_, spans):
                yield self._enqueue_copy(spans)
                for layer, part, start, ref in spans:
                    tokens = (yield from self._transfers.load({part: ref}, self._device))[part]
                    slots = cache.slots_of_kept(layer, start, len(tokens))
                    cache.pages.write(part, cache.table(layer), slots, tokens)
                    self._caches.mark_written(cache.layers[layer].blocks, slots[0], slots[-1])
                    yield PAUSE
                self._transfers.await_loads()
                return None
        return self._tiers.describe(cache)

    def _enqueue_copy(self, spans: Sequence[TokenSpan]) -> Enqueue:
        size = sum(span.tokens.size for span in spans)
        return Enqueue(len(spans) * ITEM_SECONDS + size / COST_MODELS[self._device.type].copy_bytes)

    def _truncate(self, cache: KVCache, length: int, keep: list[int]) -> TaskCoroutine[None]:
        moving = np.array(keep, np.int64)
        moving = moving[moving != np.arange(length, length + len(keep))]
        stop = length + len(keep)
        if not len(moving):
            yield from self._caches.truncate(cache, stop)
            return
        start = stop - len(moving)
        updates = [
            cache.update(n, start, stop, cache.window_start_after_cut(n, length)) for n in cache.layers
        ]
        cache.is_rewriting = True
        try:
            reserved = yield from self._caches.reserve(updates, "keep")
            try:
                yield from self._move(cache, reserved, moving)
            except BaseException:
                self._caches.abort(reserved)
                raise
            yield from self._caches.commit_in_pieces(reserved)
            for layer in cache.layers.values():
                self._caches.mark_written(layer.blocks, layer.gap.close(start), layer.gap.close(stop - 1))
            self._caches.report_truncated(cache, start)
        finally:
            cache.is_rewriting = False

    def _move(self, cache: KVCache, reserved: list[ReservedUpdate], tokens: Ints) -> TaskCoroutine[None]:
        """Moves the kept tokens, many layers at a time. They only move down, so none is lost unread."""
        pages, has_written = cache.pages, False
        most = min(max(self._pool.piece_bytes // pages.token_bytes, 1), PIECE_TOKENS)
        layers = min(len(reserved), most, PIECE_UPDATES)
        pieces = product(range(0, len(reserved), layers), range(0, len(tokens), most // layers))
        try:
            for first_layer, first in pieces:
                if has_written:
                    yield PAUSE
                some = reserved[first_layer : first_layer + layers]
                piece = tokens[first : first + most // layers]
                old = [cache.layers[each.update.layer] for each in some]
                source = _concatenated([(layer.blocks.table, layer.gap) for layer in old], piece)
                positions = some[0].update.start + first + np.arange(len(piece))
                target = _concatenated([(each.table, each.update.gap) for each in some], positions)
                moved = [pages.read(part, *source) for part in pages.parts]
                for part, values in zip(pages.parts, moved, strict=True):
                    pages.write(part, *target, values)
                    has_written = True
        except Exception:
            if has_written:  # a lost cache is better than one that is half moved
                self._caches.delete(cache)
            raise


def _check_truncate(cache: KVCache, length: int, keep: list[int]) -> None:
    for index in range(cache.layer_count if keep else 0):
        if keep[-1] >= cache.length(index):
            raise invalid(
                f"keep holds {shown(keep[-1])}, but layer {index} has only {cache.length(index)} tokens: "
                "every layer must hold those that are kept"
            )
    sinks = cache.windows.sink_tokens
    past_sinks = keep[bisect_left(keep, sinks) :][:1]
    for index, layer in cache.layers.items():
        dropped = (
            f"the window of layer {index} has dropped the tokens from {sinks} to {layer.window_start - 1}"
        )
        if sinks < length < layer.window_start:
            raise invalid(f"length is {length}, but {dropped}: ask for a wider window to go back so far")
        if past_sinks and past_sinks[0] < layer.window_start:
            raise invalid(f"keep holds {past_sinks[0]}, but {dropped}")


def _concatenated(tables: list[tuple[PageTable, Gap]], tokens: Ints) -> tuple[PageTable, Ints]:
    """Several layers' block tables as one, and the places in it of those tokens of each layer."""
    starts = np.cumsum([0, *(len(table) for table, _ in tables[:-1])]) * PAGE_TOKENS
    places = [start + gap.close(tokens) for start, (_, gap) in zip(starts, tables, strict=True)]
    return np.concatenate([table for table, _ in tables]), np.concatenate(places)
