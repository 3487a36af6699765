"""Real replicas behind the proxy, and callers that keep them under load and check every answer."""

import contextlib
import itertools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.proxy import DOMAIN, Dns, Proxy
from tests.deploy.tools import DEPLOY, free_port, new_host
from tests.service.harness import (
    EXAMPLE,
    EXAMPLE_OUT,
    Server,
    assert_answer,
    assert_near,
    expected,
    pack,
    random_qkv,
    tensors_of,
    wait_until,
)

KEY, TEAM_KEY, ADMIN_KEY = "the-fleets-key", "the-teams-key", "the-admins-key"
AUTHORIZED = {"authorization": f"Bearer {KEY}"}


def shipped_settings():
    stateful_set = next(yaml.safe_load_all((DEPLOY / "kubernetes/base/replicas.yaml").read_text()))
    (container,) = stateful_set["spec"]["template"]["spec"]["containers"]
    return {entry["name"]: entry["value"] for entry in container["env"] if "DRAIN" in entry["name"]} | {
        "ATTND_HOST_CACHE_BYTES": "1e8"
    }


class Fleet(contextlib.ExitStack):
    """As on Kubernetes, a replica keeps its name, port and volume, and has a new address at each start."""

    def __enter__(self):
        self.replicas, self.port = {}, free_port()
        with contextlib.ExitStack() as parts:
            self.tenants = Path(parts.enter_context(tempfile.TemporaryDirectory()), "tenants.toml")
            self.tenants.write_text(f'[team]\nkeys = ["{TEAM_KEY}"]\n')
            self.dns = parts.enter_context(Dns())
            self.proxy = parts.enter_context(
                Proxy(self.dns, PROXY_SLOTS="4", PROXY_SUFFIX=f"{DOMAIN}:{self.port}")
            )
            self.push(parts.pop_all())
        self.http = self.proxy.http
        self.http.headers.update(AUTHORIZED)
        return self

    def start(self, *names, **variables):
        for name in names:
            self.dns.hosts[name] = host = new_host()
            flags = f"--device cpu --workers 1 --host {host} --port {self.port} --replica {name}".split()
            keys = {"ATTND_API_KEY": KEY, "ATTND_ADMIN_KEY": ADMIN_KEY, "ATTND_TENANTS": str(self.tenants)}
            flags += ["--state-dir", self.tenants.with_name(name), "--sync-seconds", "1"]
            replica = Server(*flags, ready=False, **keys, **shipped_settings(), **variables)
            self.replicas[name] = self.enter_context(replica)
        self.proxy.wait_ready(*self.replicas)

    def wait_exit(self, name):
        status = self.replicas.pop(name).process.wait(120)
        del self.dns.hosts[name]
        return status

    def new_cache(self, owner=None):
        headers = {"x-attnd-replica": owner} if owner else {}
        shape = {"kv_heads": 1, "head_dim": 1, "dtype": "float32"}
        return Cache(self.http, self.http.post("/v1/caches", json=shape, headers=headers))

    @contextlib.contextmanager
    def under(self, *calls):
        """Repeats each call from before the block until after it, and fails if one does."""
        over, counts = threading.Event(), [0] * len(calls)

        def repeat(index):
            while not over.wait(0.08):
                calls[index]()
                counts[index] += 1

        def wait_for_more():
            before = counts.copy()
            wait_until(
                lambda: all(c.done() or n > m + 1 for c, n, m in zip(callers, counts, before, strict=True)),
                120,
            )

        with ThreadPoolExecutor(len(calls)) as threads:
            callers = [threads.submit(repeat, index) for index in range(len(calls))]
            try:
                wait_for_more()
                yield
                wait_for_more()
            finally:
                over.set()
        for caller in callers:
            caller.result()

    def small_request(self):
        answer = self.http.post("/v1/attention", json=EXAMPLE)
        assert_answer(answer, out=EXAMPLE_OUT)
        return answer.headers["x-attnd-replica"]

    def large_request(self, keys=512):
        """Past the proxy's buffer, so that no retry can cover for a wrong choice of replica."""
        tensors = random_qkv(1, keys, heads=1)
        assert_near(
            tensors_of(self.http.post("/v1/attention", content=pack(tensors)))["out"], expected(tensors)
        )


class Cache:
    """Its values are 0, 1, 2 and so on, so an answer, their mean, shows a lost or doubled append."""

    def __init__(self, http, created):
        assert created.status_code == 201, created.text
        self._http, self.id, (self.length,) = http, created.json()["id"], created.json()["lengths"]
        self.owner, self.url = created.headers["x-attnd-replica"], f"/v1/caches/{self.id}"
        self._pins = itertools.cycle([{}, {"x-attnd-replica": self.owner}])

    def try_step(self):
        body = {"caches": [self.id], "q": [[0]], "k": [[0]], "v": [[self.length]]}
        return self._http.post("/v1/attention", json=body, headers=next(self._pins))

    def step(self):
        answer = self.try_step()
        assert answer.status_code == 200, answer.text
        assert answer.json()["out"] == [[pytest.approx(self.length / 2, abs=0.1)]]
        self.length += 1

    def move(self):
        with self._http.stream("GET", f"{self.url}/export") as export:
            imported = self._http.post("/v1/caches/import", content=export.iter_bytes())
        self.delete()
        return Cache(self._http, imported)

    def delete(self):
        assert self._http.delete(self.url).status_code == httpx.codes.NO_CONTENT
