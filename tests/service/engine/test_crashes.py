"""Kills the engine, the server or the power at seeded moments, under clients that change their caches.

A token is one number that no other token has, so a layer is a plain list, and any stray token shows.
"""

import itertools
import random
import shutil
import subprocess
import threading
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import pytest
import safetensors.torch
import torch

from tests.service.caches import encode
from tests.service.harness import is_gone, wait_until
from tests.service.tiers import Lasting

KILLS = 5  # for each seed
CLIENTS, LAYERS, MOST_CACHES, MOST_TOKENS = 3, 2, 4, 500
SHAPE = {"layers": LAYERS, "kv_heads": 1, "head_dim": 1, "dtype": "float32"}  # a page is 8 KiB
NUMBERS = itertools.count(1)


@dataclass(eq=False)
class Model:
    id: str
    layers: list | None  # as of the last call that was answered; None once deleted
    unanswered: list | str | None = "no call"  # what the call that was cut off would make of them
    is_written: bool = False
    is_settled: bool = False  # and unchanged since


class Stopped(Exception):
    pass


class Client:
    def __init__(self, lasting, seed):
        self.lasting, self.choose, self.models = lasting, random.Random(seed), []

    def call(self, method, path, **keywords):
        try:
            response = self.lasting.server.http.request(method, path, **keywords)
        except httpx.TransportError:
            raise Stopped from None
        if response.status_code in (500, 503) and "the engine" in response.text:
            raise Stopped
        assert response.is_success, response.text
        return response

    def change(self, model, layers, method, path, **keywords):
        model.unanswered, model.is_settled = layers, False
        self.call(method, path, **keywords)
        model.layers, model.unanswered = layers, "no call"

    def append(self, model, layer, count):
        tokens = [next(NUMBERS) for _ in range(count)]
        k = torch.tensor(tokens, dtype=torch.float32)[:, None]
        body = encode(
            q=k[:0], k=k, v=-k, caches=[model.id], layer=layer, positions=[len(model.layers[layer])]
        )
        layers = [old + tokens * (n == layer) for n, old in enumerate(model.layers)]
        self.change(model, layers, "POST", "/v1/attention", content=body)

    def truncate(self, model, length, keep=()):
        layers = [old[:length] + [old[n] for n in keep] for old in model.layers]
        self.change(
            model, layers, "POST", f"/v1/caches/{model.id}/truncate", json={"length": length, "keep": keep}
        )

    def act(self):
        choose, alive = self.choose, [model for model in self.models if model.layers is not None]
        action = choose.choices(
            ["append", "truncate", "rewrite", "keep", "fork", "delete"], [16, 2, 2, 2, 2, 1]
        )[0]
        if len(alive) < 2:
            self.models.append(Model(self.call("POST", "/v1/caches", json=SHAPE).json()["id"], [[]] * LAYERS))
            return
        # The first is left alone for longer, so that it is often whole when its next change comes.
        model = choose.choices(alive, [1] + [8] * (len(alive) - 1))[0]
        lengths = list(map(len, model.layers))
        length = choose.randint(min(lengths) // 2, min(lengths))
        if action == "append" and max(lengths) < MOST_TOKENS:
            self.append(model, choose.randrange(LAYERS), choose.choice([1, 1, 40, 130]))
        elif action == "fork" and len(alive) < MOST_CACHES:
            self.models.append(
                Model(self.call("POST", f"/v1/caches/{model.id}/fork").json()["id"], model.layers)
            )
        elif action == "delete":
            self.change(model, None, "DELETE", f"/v1/caches/{model.id}")
        elif action == "keep":
            self.truncate(model, length, [n for n in range(length, min(lengths)) if choose.random() < 0.8])
        else:
            self.truncate(model, length)
            for layer, before in enumerate(lengths if action == "rewrite" else ()):
                self.append(model, layer, before - length)  # other tokens, up to the same length

    def run(self, stop):
        try:
            while not stop.is_set():
                self.act()
        except Stopped:
            pass

    def read(self, model):
        tensors = safetensors.torch.load(self.call("GET", f"/v1/caches/{model.id}/export").content)
        assert all(torch.equal(tensors[f"k.{n}"], -tensors[f"v.{n}"]) for n in range(LAYERS))
        return [tensors[f"k.{n}"].flatten().long().tolist() for n in range(LAYERS)]

    def check(self, model):
        """Returns what became of the cache, which the model then follows."""
        possible = [model.layers] + [model.unanswered] * (model.unanswered != "no call")
        found = self.lasting.server.http.get(f"/v1/caches/{model.id}")
        if found.is_success:
            outcome, layers = "whole", self.read(model)
            assert layers in possible
        elif lengths := found.json().get("recovered", {}).get(model.id):
            self.call("POST", f"/v1/caches/{model.id}/truncate", json={"length": 2**30, "recovered": True})
            outcome, layers = "recovered", self.read(model)
            assert list(map(len, layers)) == lengths and not model.is_settled
            assert any(
                [old[:n] for old, n in zip(its, lengths, strict=True)] == layers for its in possible if its
            )
        else:
            outcome, layers = "deleted" if None in possible else "never written", None
            assert found.status_code == 404 and (None in possible or not model.is_written)
        model.layers, model.unanswered, model.is_written = layers, "no call", True
        return outcome


class Power:
    """What was not synced is lost in a `cut`."""

    def __init__(self, folder, library):
        self.folder, self.synced = folder / "state", folder / "synced"
        self.synced.mkdir()
        self.variables = {"LD_PRELOAD": str(library), "FOLDER": str(self.folder), "SYNCED": str(self.synced)}

    def cut(self):
        inodes = dict(line.split() for line in (self.synced / "names").read_text().splitlines())
        copies = {name: self.synced / inode for name, inode in inodes.items()}
        contents = {name: copy.read_bytes() if copy.exists() else b"" for name, copy in copies.items()}
        for folder in self.folder, self.synced:
            shutil.rmtree(folder)
            folder.mkdir()
        for name, content in contents.items():
            (self.folder / name).write_bytes(content)
            inodes[name] = (self.folder / name).stat().st_ino
            (self.synced / str(inodes[name])).write_bytes(content)
        (self.synced / "names").write_text("".join(f"{name} {inode}\n" for name, inode in inodes.items()))


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built = tmp_path_factory.mktemp("power") / "power_cut.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-o", built, Path(__file__).parents[1] / "power_cut.c"], check=True
    )
    return built


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.sampled(40)
def test_a_crash_at_any_moment(tmp_path, library, seed):
    choose, power, outcomes = random.Random(seed), Power(tmp_path, library), Counter()
    tiers = "--cache-bytes", 200 << 10, "--host-cache-bytes", 100 << 10  # a third of what the clients hold
    with Lasting(power.folder, *tiers, sync_seconds=choose.choice([0.05, 0.2]), **power.variables) as lasting:
        clients = [Client(lasting, seed * CLIENTS + n) for n in range(CLIENTS)]
        for victim in choose.sample(["engine"] * 2 + ["server"] + ["power"] * 2, KILLS):
            stop, server = threading.Event(), lasting.server
            engine, restarts = server.engine(), server.metric("attnd_engine_restarts_total")
            running = [server.threads.submit(client.run, stop) for client in clients]
            time.sleep(choose.uniform(0.05, 1))
            (engine if victim == "engine" else server.process).kill()
            stop.set()
            for each in running:
                each.result()
            if victim == "engine":
                lasting.wait_for_engine(restarts + 1)
            else:
                lasting.kill()
                wait_until(partial(is_gone, engine))
                if victim == "power":
                    power.cut()
                lasting.start()
            outcomes.update(client.check(model) for client in clients for model in client.models)
            if choose.random() < 0.5:
                lasting.wait_saved()
                for model in (model for client in clients for model in client.models):
                    model.is_settled = True
            assert lasting.server.metric("attnd_state_errors_total") == 0
    print(dict(outcomes))
    assert outcomes["recovered"] and outcomes["deleted"]
