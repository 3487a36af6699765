"""The engine's loop: gather what came while the device was busy, and run it."""

import contextlib
import gc
import os
import select
import sys
from operator import itemgetter
from typing import NoReturn

import torch

from attnd.engine import pulse
from attnd.engine.board import ENGINE, Board, now
from attnd.engine.child import Parent
from attnd.engine.devices import describe, open_device, reserve_memory
from attnd.engine.flat import Arrival
from attnd.engine.messages import Forgotten, Status
from attnd.engine.peers import Peer
from attnd.engine.pool import Pool
from attnd.engine.queue import Queue
from attnd.engine.scheduler import Scheduler
from attnd.metrics import Metrics
from attnd.settings import spin_seconds_for
from attnd_kernels.dispatch import Dispatcher

BEAT_SECONDS = 0.1


class Loop:
    def __init__(
        self, parent: Parent, device: str, cache_bytes: int | None = None, spin_seconds: float | None = None
    ) -> None:
        self._parent, self._board = parent, Board(parent.arena)
        self._device = open_device(device)
        self._dispatcher = Dispatcher(self._device)
        self._spin, self._awake_until = int(1e9 * spin_seconds_for(spin_seconds, str(self._device))), 0
        self._pool = Pool(*reserve_memory(self._device, cache_bytes), self._board.post_cache_bytes)
        self._peers: dict[int, Peer] = {}  # by file descriptor
        self._leaving: list[Peer] = []  # gone, but some of their tasks may not have ended
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        metrics = Metrics(Queue(parent.arena, 0, 0, ENGINE))
        self._scheduler = Scheduler(
            self._dispatcher,
            parent.arena,
            self._pool,
            metrics,
            self._wake_up,
            lambda: self._report(warm=True),
        )

    def run(self) -> NoReturn:
        self._report(warm=False)
        self._dispatcher.warm_up()
        if self._device.type == "cuda":
            torch.set_num_threads(max(torch.get_num_threads() // 2, 1))  # float64 leaves cores for serving
        # The loop gives up the GIL at every torch call, and must not wait 5 ms to get it from a compiler.
        sys.setswitchinterval(1e-4)
        gc.freeze()  # a full collection of torch's objects would stall the loop
        gc.set_threshold(20_000)  # a round's tasks would outlive a young collection or two, to no purpose
        self._report(warm=True)
        while True:
            pulse.beat(self._board)
            has_come = self._gather()
            self._scheduler.caches.expire()  # only now, since an order that waited unread counts as a use
            self._scheduler.turn()
            if has_come:
                self._awake_until = now() + self._spin
            if self._leaving:
                self._forget()

    def _gather(self) -> bool:
        """Takes in all that has arrived, in the order it was sent. Waits only if there is nothing to run."""
        scheduler, peers, handed = self._scheduler, self._peers, self._parent.handoff.fileno()
        behind = [number for number, peer in peers.items() if peer.unsent]
        sources = [*peers, self._woken, handed]
        readable, writable, _ = select.select(
            sources, behind, [], 0 if now() <= self._awake_until or scheduler.has_work() else BEAT_SECONDS
        )
        for number in writable:
            peers[number].flush()
        arrived: list[Arrival] = []
        for number in readable:
            if peer := peers.get(number):
                arrived += [(sent, message, peer) for posted in peer.receive() for sent, message in posted]
                if peer.is_gone:
                    peers.pop(number).socket.close()
                    self._leaving.append(peer)
                    scheduler.abandon(peer)
            elif number == handed:
                peer = Peer(*self._parent.take_socket())
                peers[peer.socket.fileno()] = peer
            else:
                os.read(self._woken, 1 << 16)
        if arrived:
            arrived.sort(key=itemgetter(0))
            scheduler.receive(arrived)
        return bool(arrived)

    def _forget(self) -> None:
        for peer in [peer for peer in self._leaving if not self._scheduler.serves(peer)]:
            self._leaving.remove(peer)
            self._parent.send(Forgotten(peer.seat))

    def _wake_up(self) -> None:
        with contextlib.suppress(BlockingIOError):  # a full pipe wakes it too
            os.write(self._wake, b".")

    def _report(self, warm: bool) -> None:
        device, dispatcher = self._device, self._dispatcher
        figures = dispatcher.backend, dispatcher.fallback, dispatcher.compiles, warm, self._pool.capacity
        self._parent.send(Status(str(device), describe(device), *figures))
