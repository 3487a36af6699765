"""Carries out the commands."""

import numpy as np

from attnd.engine import commands, tickets
from attnd.engine.arena import Arena
from attnd.engine.caches import Cache, Caches, Change, Draft
from attnd.engine.commands import Description, Outcome
from attnd.engine.messages import CommandOrder
from attnd.engine.regions import Regions
from attnd.engine.store import Store
from attnd.engine.tasks import PAUSE, Steps, dropped
from attnd.engine.transfers import Transfers
from attnd.errors import invalid, shown
from attnd_kernels.pages import PAGE_TOKENS, PARTS, PageTable
from attnd_kernels.spec.lengths import limit_length
from attnd_kernels.spec.ranges import Ints


class Keeper:
    def __init__(
        self, arena: Arena, store: Store, caches: Caches, transfers: Transfers, regions: Regions | None = None
    ) -> None:
        self._memory, self._store, self._caches, self._transfers = arena.memory, store, caches, transfers
        self._device = store.pool.memory.device
        self._regions = regions or Regions(self._device, transfers)

    def obey(self, order: CommandOrder) -> Steps[Outcome]:
        command, residents = order.command, self._store.residents
        if not tickets.commit(self._memory, order.ticket) and not isinstance(command, commands.Delete):
            raise dropped()
        match command:
            case commands.Create():
                limit_length("a layer", max(command.lengths))
                return (yield from self._caches.create(*command)).describe()
            case commands.KeepTensors(slots):
                yield from self._store.keep((yield from self._transfers.load(slots, self._device)))
                self._transfers.await_loads()
            case commands.FindTensors(ids):
                residents.finish(residents.use(ids))
            case commands.DropTensor(tensor_id):
                residents.drop(tensor_id)
            case commands.Register(region):
                self._regions.register(region)
            case commands.Unregister(kind, name):
                yield from self._regions.unregister(kind, name)
            case commands.ListRegions(kind, name):
                return self._regions.describe(kind, name)
            case _:
                return (yield from self._on_cache(command, *self._caches.find([command.id])))
        return None

    def _on_cache(self, command: commands.CacheCommand, cache: Cache) -> Steps[Description | None]:
        match command:
            case commands.Delete():
                self._caches.delete(cache)
                return None
            case commands.Fork(_, new_id, snapshot_seconds):
                return (
                    self._caches.fork(cache, new_id, snapshot_seconds)
                    .describe()
                    ._replace(ttl_seconds=cache.ttl_seconds)
                )
            case commands.SetTtl(_, ttl_seconds):
                self._caches.set_ttl(cache, ttl_seconds)
            case commands.Truncate(_, length, keep):
                yield from self._truncate(cache, length, keep)
            case commands.ReadTokens(_, layer, part, start, slot):
                yield PAUSE
                tokens = cache.pages.read(part, cache.table(layer), np.arange(start, start + slot.shape[0]))
                yield from self._transfers.store({part: slot}, {part: tokens})
                return None
            case commands.WriteTokens(_, layer, part, start, slot):
                yield PAUSE
                tokens = (yield from self._transfers.load({part: slot}, self._device))[part]
                cache.pages.write(part, cache.table(layer), np.arange(start, start + len(tokens)), tokens)
                self._transfers.await_loads()
                return None
        return cache.describe()

    def _truncate(self, cache: Cache, length: int, keep: list[int]) -> Steps[None]:
        for layer in range(cache.layer_count if keep else 0):
            if keep[-1] >= cache.length(layer):
                raise invalid(
                    f"keep holds {shown(keep[-1])}, but layer {layer} has only {cache.length(layer)} tokens: "
                    "every layer must hold those that are kept"
                )
        moving = [token for place, token in enumerate(keep, length) if token != place]
        stop = length + len(keep)
        if not moving:
            self._caches.cut(cache, stop)
            return
        changes = [Change(cache, layer, stop - len(moving), stop) for layer in cache.layers]
        drafts = yield from self._caches.draft(changes, "keep")
        try:
            yield from self._move(cache, drafts, moving)
        except BaseException:
            self._caches.discard(drafts)
            raise
        self._caches.publish(drafts)

    def _move(self, cache: Cache, drafts: list[Draft], tokens: list[int]) -> Steps[None]:
        """In all layers at once. Tokens only move down, so none is overwritten before its turn."""
        pages = cache.pages
        step = max(self._store.piece_bytes // (pages.token_bytes * len(drafts)), 1)
        has_written = False
        try:
            for first in range(0, len(tokens), step):
                if first:
                    yield PAUSE
                piece = np.array(tokens[first : first + step])
                source = _end_to_end([cache.table(draft.change.layer) for draft in drafts], piece)
                places = drafts[0].change.start + first + np.arange(len(piece))
                target = _end_to_end([draft.table for draft in drafts], places)
                moved = [pages.read(part, *source) for part in PARTS]
                for part, values in zip(PARTS, moved, strict=True):
                    pages.write(part, *target, values)
                    has_written = True
        except Exception:
            if has_written:  # better lost than neither old nor new
                self._caches.delete(cache)
            raise


def _end_to_end(tables: list[PageTable], tokens: Ints) -> tuple[PageTable, Ints]:
    """Several layers' tables as one, and where those tokens of each are in it."""
    starts = np.cumsum([0, *map(len, tables[:-1])]) * PAGE_TOKENS
    return np.concatenate(tables), (starts[:, None] + tokens).ravel()
