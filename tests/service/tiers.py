"""A server with a state folder, which a test stops, kills and starts again."""

import signal

from tests.service.caches import Pool, Shape
from tests.service.harness import Server, is_gone, wait_until

PAGE_BYTES = Shape().page_bytes
REPLICA = "lasting"


class Lasting:
    """`pool` follows the server through its restarts, on the same port."""

    def __init__(self, folder, *flags, sync_seconds=0.2, **variables):
        self.folder, self.variables = folder, variables
        self.flags = ["--state-dir", str(folder), "--sync-seconds", str(sync_seconds), "--workers", "1"]
        self.flags += ["--replica", REPLICA, *map(str, flags)]
        self.server = Server(*self.flags, **variables)
        self.pool, self.url = Pool(self.server), str(self.server.http.base_url)
        self.flags += ["--port", str(self.server.port)]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if not self.server.http.is_closed:
            self.kill()

    def start(self, *flags):
        self.server = self.pool.server = Server(*self.flags, *map(str, flags), **self.variables)

    def stop(self):
        """Returns the exit status and the log."""
        self.server.process.send_signal(signal.SIGTERM)
        ending = self.server.process.wait(120), self.server.log()
        self.server.__exit__()
        return ending

    def restart(self, *flags):
        assert self.stop()[0] == 0
        self.start(*flags)

    def kill(self):
        children = self.server.children()
        self.server.__exit__()
        wait_until(lambda: all(map(is_gone, children)))

    def kill_engine(self):
        """Returns once the next one is ready."""
        restarts = self.server.metric("attnd_engine_restarts_total")
        self.server.engine().kill()
        self.wait_for_engine(restarts + 1)

    def wait_for_engine(self, restarts):
        wait_until(lambda: self.server.metric("attnd_engine_restarts_total") == restarts)
        self.server.wait_ready()

    def wait_saved(self):
        wait_until(lambda: self.server.metric("attnd_state_lag_seconds") == 0)

    def held(self, tier):
        return self.server.metric("attnd_tier_bytes", tier=tier)
