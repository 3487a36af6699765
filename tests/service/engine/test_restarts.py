"""With a state folder, caches outlive the engine and the server."""

import json
import os
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.service.caches import PAGE, Step, assert_intact
from tests.service.harness import (
    COMMAND,
    Server,
    assert_error,
    environment,
    python_path,
    tensors_of,
    wait_until,
)
from tests.service.tiers import PAGE_BYTES, REPLICA, Lasting

KEPT = Path(__file__).parents[1] / "data" / "state-folder-v1"


def refusal(*flags, status=1):
    ran = subprocess.run([*COMMAND, "--port", "0", *map(str, flags)], env=environment(), capture_output=True)
    assert ran.returncode == status, ran.stderr
    assert b"Traceback" not in ran.stderr
    return ran.stderr.decode()


def assert_recovered(cache, lengths):
    """The cache is then in use again, and the test's copy is cut to match."""
    for response in cache.try_get(), cache.try_fork(), cache.try_truncate(0), Step([cache], [1]).send():
        assert_error(response, 404, "cache_not_found", "crash", ids=[cache.id], recovered={cache.id: lengths})
    cache.k, cache.v = ([t[:n] for t, n in zip(part, lengths, strict=True)] for part in (cache.k, cache.v))
    cache.assert_described(
        cache.http.post(f"{cache.path}/truncate", json={"length": 2**40, "recovered": True})
    )
    cache.assert_exported()


def test_sigterm_loses_nothing_and_waits_for_no_cache(tmp_path):
    folder = tmp_path / "new" / "state"
    with Lasting(folder, "--drain-cache-seconds", 600, sync_seconds=1000) as lasting:
        pool = lasting.pool
        prompt, empty = pool.create(5 * PAGE + 7, name="näme\n", layers=2), pool.create(dtype="float64")
        fork, window = prompt.fork(), pool.create(500, window=9, sink_tokens=2, ttl_seconds=77)
        step = Step([fork], [2], layer=1)
        answer = step.accept(step.send(positions=[5 * PAGE + 7]))
        Step([window], [1]).run()
        pool.create(3).delete()
        began, idle = time.monotonic(), pool.create(1, name="idle")
        held = lasting.server.metric("attnd_cache_total_bytes")
        time.sleep(1)
        assert lasting.stop()[0] == 0
        modes = {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
        assert (stat.S_IMODE(folder.stat().st_mode), modes) == (0o700, {0o600})
        began += 2
        time.sleep(2)

        lasting.start()
        listed = {each["name"]: each for each in lasting.server.http.get("/v1/caches").json()["caches"]}
        assert 1 <= listed["idle"]["idle_seconds"] < time.monotonic() - began
        assert (listed["näme\n"]["id"], listed["näme\n"]["tier"]) == (prompt.id, "disk")
        assert (lasting.held("device"), lasting.server.metric("attnd_cache_total_bytes")) == (0, held)
        assert lasting.held("disk") == (12 + 1 + 2 + 1) * PAGE_BYTES
        assert torch.equal(tensors_of(step.send(positions=[5 * PAGE + 7]))["out"], answer["out"])
        assert window.try_get().json()["ttl_seconds"] == 77 and window.try_get().json()["durable"]
        assert_intact(prompt, empty, fork, window, idle)
        Step([prompt, fork], [1, 1]).run()


def test_a_crash_leaves_whole_caches_prefixes_that_say_so_and_nothing_else(tmp_path):
    with Lasting(tmp_path) as lasting:
        idle, grown, cut, emptied, deleted, kept = (lasting.pool.create(200, layers=2) for _ in range(6))
        lasting.wait_saved()
        lasting.restart("--sync-seconds", 1000)
        Step([grown], [1]).run()
        cut.truncate(50)
        for layer in range(2):
            cut.append(150, layer)  # other tokens, up to the same length
        emptied.truncate(0)
        kept.truncate(100, [100, 150])
        deleted.delete()
        Step([idle], rows=[1]).run()
        unwritten = idle.fork()
        lasting.kill_engine()

        assert lasting.server.metric("attnd_recovered_caches") == 4
        assert_intact(idle)
        deleted.assert_gone(), unwritten.assert_gone()
        recovered = {grown.id: [200, 200], cut.id: [50, 50]}
        response = Step([idle, grown, deleted, cut], [1] * 4).send()
        assert_error(
            response, 404, "cache_not_found", ids=[grown.id, deleted.id, cut.id], recovered=recovered
        )
        emptied.delete()
        assert_recovered(grown, [200, 200])
        Step([grown], [1]).run()

        lasting.restart()
        assert_intact(grown)
        emptied.assert_gone()
        assert_recovered(cut, [50, 50])
        assert_recovered(kept, [101, 101])
        assert lasting.server.metric("attnd_recovered_caches") == 0


def test_no_step_reaches_a_recovered_cache_and_no_404_keeps_it_alive(tmp_path):
    with Lasting(tmp_path, "--state-bytes", PAGE_BYTES + 4096) as lasting:
        cache = lasting.pool.create(10)
        fork = cache.fork()
        lasting.wait_saved()
        lasting.restart("--sync-seconds", 1000)
        cache.truncate(8)
        lasting.kill()
        if not torch.cuda.is_available():  # for the fast path
            lasting.variables["PYTHONPATH"] = python_path("interpreted_engine")
        lasting.start("--max-ttl-seconds", 12)
        assert fork.try_get().json()["ttl_seconds"] == 12
        # This brings it to the device, and then lacks the room to copy the shared page.
        asked = {"length": 2, "keep": [5], "recovered": True}
        assert_error(cache.http.post(f"{cache.path}/truncate", json=asked), 507, "cache_full")
        fork.delete()

        def has_expired():
            response = Step([cache], [1], layout="bhsd").send()
            assert response.status_code == 404
            return time.sleep(0.1) or "recovered" not in response.json()

        wait_until(has_expired)


def test_a_busy_cache_is_saved_too_and_its_old_blocks_are_freed(tmp_path):
    with Lasting(tmp_path) as lasting:
        cache = lasting.pool.create(10 * PAGE, window=PAGE)
        while lasting.server.metric("attnd_tier_copied_bytes_total", target="disk") < 24 * PAGE_BYTES:
            Step([cache], [7], [1]).run()
        assert lasting.server.metric("attnd_state_lag_seconds") < 5
        lasting.wait_saved()
        pages = cache.try_get().json()["bytes"] // PAGE_BYTES
        assert lasting.held("disk") == pages * PAGE_BYTES
        cache.delete()
        wait_until(lambda: lasting.held("disk") == 0)
        lasting.pool.create(1, ttl_seconds=2)
        wait_until(lambda: lasting.held("disk") > 0)
        wait_until(lambda: lasting.held("disk") == 0)


def test_tenants_keep_their_caches_whatever_the_file_says_meanwhile(tmp_path):
    def use(key):
        lasting.server.http.headers["authorization"] = f"Bearer {key}"

    (file := tmp_path / "tenants.toml").write_text('[a]\nkeys = ["a"]\n[b]\nkeys = ["b"]\ncache_bytes = 2e5')
    with Lasting(tmp_path / "state", "--tenants", file, "--admin-key", "admin") as lasting:
        caches = {key: use(key) or lasting.pool.create(200) for key in "ab"}
        file.write_text('[c]\nkeys = ["c"]\n[b]\nkeys = ["b"]\ncache_bytes = 2e5')
        lasting.restart()
        for key, other in ("c", "a"), ("c", "b"), ("b", "a"):
            use(key), caches[other].assert_gone()
        assert_error(Step([caches["b"]], [200], [0]).send(), 507, "cache_full", "the tenant's cache_bytes")
        assert_intact(caches["b"])
        use("admin")
        listed = lasting.server.http.get("/v1/caches").json()["caches"]
        assert {each["id"]: each["tenant"] for each in listed} == {
            cache.id: key for key, cache in caches.items()
        }

        file.write_text('[d]\nkeys = ["d"]\n[a]\nkeys = ["a"]')
        lasting.server.process.send_signal(signal.SIGHUP)
        use("a"), wait_until(lambda: caches["a"].try_get().is_success)
        caches["d"] = use("d") or lasting.pool.create(5)
        lasting.restart()
        for key in "ad":
            use(key), assert_intact(caches[key])


def test_a_failing_disk_harms_no_cache_in_memory_and_is_reported(tmp_path):
    def limit_files(size):
        lasting.server.engine().rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

    with Lasting(tmp_path, "--cache-bytes", 12 * PAGE_BYTES) as lasting:
        old, deleted = lasting.pool.create(300), lasting.pool.create(300)
        assert_intact(old)  # now, since a compile writes files too
        lasting.wait_saved()
        limit_files(16 << 10)  # room for the log
        deleted.delete()
        old.truncate(200)
        old.append(200)
        new = lasting.pool.create(6 * PAGE)
        wait_until(lambda: "the pages of --state-dir" in lasting.server.log())
        assert "the index of --state-dir" in lasting.server.log()
        assert lasting.server.metric("attnd_state_failing") == 1
        assert lasting.server.metric("attnd_state_errors_total", kind="write") >= 2
        assert_error(Step([new], [5 * PAGE], [0]).send(), 507, "cache_full", "--state-dir cannot be written")
        assert lasting.server.metric("attnd_state_lag_seconds") > 0
        assert_intact(old, new)

        limit_files(psutil.RLIM_INFINITY)
        lasting.wait_saved()
        assert lasting.server.metric("attnd_state_failing") == 0
        lasting.kill_engine()
        deleted.assert_gone()
        assert_intact(old, new)

        limit_files(16 << 10)
        old.append(1)
        status, log = lasting.stop()
        assert status == 1 and "not every cache is whole in --state-dir" in log


@pytest.mark.slow
def test_a_disk_that_hangs_is_given_up(tmp_path):
    with Lasting(
        tmp_path, "--cache-bytes", 9 * PAGE_BYTES, "--host-cache-bytes", 1e7, sync_seconds=3
    ) as lasting:
        os.mkfifo(tmp_path / "pages-000000")  # opening it never ends
        caches = [lasting.pool.create(6 * PAGE) for _ in range(2)]
        wait_until(lambda: lasting.server.metric("attnd_state_failing"), 60)
        assert "has not answered" in lasting.server.log()
        for cache in caches * 2:
            assert_intact(cache)
        assert lasting.stop()[0] == 1


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def test_damage_costs_only_the_caches_that_it_touches(tmp_path):
    with Lasting(tmp_path) as lasting:
        flipped, sound, misnamed, cut_short = caches = [lasting.pool.create() for _ in range(4)]
        for cache in caches:
            cache.append(PAGE)
            lasting.wait_saved()
        fork = flipped.fork()
        lasting.stop()
        pages, index = tmp_path / "pages-000000", tmp_path / "index.sqlite"
        overwrite(pages, 1000, b"flipped")
        os.truncate(pages, 4 * PAGE_BYTES - 1000)
        row = index.read_bytes().index(misnamed.id.encode() + b'{"tenant": "default"')
        overwrite(index, row + len(misnamed.id) + 12, b"D")

        lasting.start()
        for cache in flipped, fork, cut_short:
            assert_error(Step([cache], [1]).send(), 404, "cache_not_found", "--state-dir are damaged")
            cache.assert_gone()
        misnamed.assert_gone()
        assert_intact(sound)
        assert lasting.server.metric("attnd_state_errors_total", kind="damaged") == 4
        assert "pages-000000 fail their checksums" in lasting.server.log()
        assert "4 caches could be read" in lasting.server.log()

        lasting.stop()
        overwrite(index, 0, b"not a database at all")
        lasting.start()
        assert "0 caches could be read" in lasting.server.log()
        assert_intact(lasting.pool.create(5))


def test_a_folder_that_is_not_this_servers_is_refused_and_left_alone(tmp_path):
    def contents():
        return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}

    folder = shutil.copytree(KEPT, tmp_path / "state")
    manifest = folder / "attnd-state.json"
    with Server("--state-dir", folder, ready=False) as server:
        assert f" as {REPLICA} " in server.log()
        assert "is held by another server" in refusal("--state-dir", folder)
    folder = shutil.copytree(KEPT, tmp_path / "again")
    manifest, before = folder / manifest.name, contents()
    assert f'belongs to "{REPLICA}"' in refusal("--state-dir", folder, "--replica", "other")
    assert contents() == before
    for text, fragment in (json.dumps({"version": 2}), "version 2, which is newer"), ("\0\0", "is damaged"):
        manifest.write_text(text)
        before = contents()
        assert fragment in refusal("--state-dir", folder)
        assert contents() == before
    assert "cannot be used" in refusal("--state-dir", manifest)
    assert "--sync-seconds came, but --state-dir did not" in refusal("--sync-seconds", 1, status=2)
