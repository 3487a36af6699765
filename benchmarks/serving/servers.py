"""Starts servers on loopback, and ends them with all of their processes."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import psutil

from attnd.bench.target import BenchError, BenchRequest, Target

HERE = Path(__file__).resolve().parent
PORT = "{port}"  # among a server's arguments
# LitServe pickles each body through several processes, and would fault in fresh pages every time.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


class Server:
    """One that `rests` is stopped while it is not `awake`: LitServe polls its queue, which takes cores."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        rests: bool = False,
        echo: bool = False,
        variables: dict[str, str] | None = None,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.name, self.target = name, Target(f"http://127.0.0.1:{port}", timeout=10 if rests else 40)
        self.ready, self._rests = False, rests
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed on exit)
        folders = [*([HERE / "site"] if echo else []), HERE.parent.parent, os.environ.get("PYTHONPATH")]
        environment = {name: text for name, text in os.environ.items() if not name.startswith("ATTND_")}
        self._process = subprocess.Popen(
            [sys.executable, "-m", *(str(port) if word == PORT else word for word in arguments)],
            env=environment
            | (variables or {})
            | (KEEP_FREED_MEMORY if rests else {})
            | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, folders)))},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._signal_group(signal.SIGKILL)  # also reaches those whose parent had died
        self._process.wait()
        self._log.close()

    def stop(self) -> int:
        """As an operator would. Returns the exit status."""
        self._process.terminate()
        return self._process.wait()

    def is_starting(self) -> bool:
        if not self.ready and self._process.poll() is None:
            try:
                Target(self.target.url, timeout=0.1).call(BenchRequest(path="/health/ready", method="GET"))
            except BenchError:
                return True
            self.ready = True
            self._rest()
        return False

    @contextlib.contextmanager
    def awake(self) -> Iterator[Target]:
        if not self.ready:
            raise BenchError(f"{self.name} did not get ready")
        self._signal_group(signal.SIGCONT)
        try:
            yield self.target
        finally:
            self._rest()

    def recover(self, seconds: float) -> None:
        """Waits out a restart of its engine."""
        if self.ready and not self._rests:
            self.ready = False
            wait_ready([self], seconds)

    def memory(self) -> int:
        """Bytes over all its processes, with a shared page counted once."""
        return sum(process.memory_full_info().pss for process in self._processes())

    def processes(self, module: str) -> list[psutil.Process]:
        return [process for process in self._processes() if module in process.cmdline()]

    def busy_seconds(self, module: str) -> float:
        """The processor's time in those of its processes, so far."""
        return float(sum(sum(process.cpu_times()[:2]) for process in self.processes(module)))

    def log_tail(self) -> str:
        self._log.seek(0)
        return self._log.read()[-1500:].decode(errors="replace")

    def _rest(self) -> None:
        if self._rests:
            self._signal_group(signal.SIGSTOP)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _processes(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]


def metrics(target: Target) -> Counter[str]:
    """Each name's sum over its labels."""
    sums: Counter[str] = Counter()
    for line in target.call(BenchRequest(path="/metrics", method="GET")).decode().splitlines():
        if not line.startswith("#"):
            series, _, value = line.rpartition(" ")
            sums[series.partition("{")[0]] += int(float(value))
    return sums


def wait_ready(servers: Sequence[Server], seconds: float) -> None:
    """One that fails is reported, and then fails only the cases that need it."""
    deadline = time.monotonic() + seconds
    while sum(server.is_starting() for server in servers) and time.monotonic() < deadline:
        time.sleep(0.1)
    for server in servers:
        if not server.ready:
            print(f"{server.name} did not get ready. Its log ends:\n{server.log_tail()}", file=sys.stderr)
