"""Teams on one server: their keys, quotas and names, and the admin."""

import contextlib
import copy
import json
import signal
import subprocess
import uuid
from pathlib import Path

import httpx
import pytest
import torch

from tests.service.caches import Pool, Shape, Step, assert_intact, encode
from tests.service.faults import GOOD, assert_good, faulty_server, gated, long_job
from tests.service.harness import (
    COMMAND,
    Server,
    assert_error,
    environment,
    pack,
    request,
    tensors_of,
    wait_until,
)

FILE = """
[search]
keys = ["search-key"]
shared_memory = true
[chat]
keys = ["chat-key"]
[small]
keys = ["small-key"]
cache_bytes = 1e6
max_caches = 3
queue_share = 0.125
"""
SHAPE = Shape()._asdict()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "tenants.toml").write_text(FILE)
    flags = [
        "--tenants",
        str(folder / "tenants.toml"),
        "--api-key",
        "default-key",
        "--admin-key",
        "admin-key",
    ]
    flags += ["--shared-memory", "system", "--max-ttl-seconds", "500", "--replica", "one"]
    with faulty_server(folder, *flags, "--max-queue-requests", "16", "--max-queue-bytes", "8e8") as server:
        yield server, folder
        assert server.metric("attnd_engine_restarts_total") == 0
        assert "-key" not in server.log().replace("--admin-key", "")


@pytest.fixture
def team(shared):
    """Gives the server as one tenant sees it."""
    with gated(*shared) as (server, _), contextlib.ExitStack() as stack:

        def view(name):
            its = copy.copy(server)
            headers = {"authorization": f"Bearer {name}-key"}
            its.http = httpx.Client(
                base_url=server.http.base_url, headers=headers, trust_env=False, timeout=120
            )
            stack.enter_context(its.http)
            return its

        yield view
        admin = view("admin")
        for cache in listed(admin):
            assert admin.http.delete(f"/v1/caches/{cache['id']}").status_code == 204


def listed(server, **query):
    response = server.http.get("/v1/caches", params=query)
    assert response.status_code == 200, response.text
    page = response.json()
    return page["caches"] + (listed(server, **query | {"after": page["next"]}) if page["next"] else [])


def create(server, **fields):
    return server.http.post("/v1/caches", json=SHAPE | fields)


def test_each_key_works_and_no_other(team):
    for name in "default", "search", "chat":
        assert_good(team(name).post(GOOD))
    assert_error(team("nobody").post(GOOD), 401, "unauthorized")
    assert_error(team("admin").post(GOOD), 401, "unauthorized", "only lists and deletes")
    assert_error(create(team("admin")), 401, "unauthorized", "only lists and deletes")
    assert team("admin").http.get("/v1/info").status_code == 200


def test_anothers_ids_get_the_response_of_ids_that_never_existed(team):
    owner, other, shared_file = (
        team("search"),
        team("default"),
        Path(f"/dev/shm/attnd-test-{uuid.uuid4().hex}"),
    )
    region, bias = "/v2/systemsharedmemory/region/mine", torch.ones(1, 1, 20, 20)

    def calls(cache, ref):
        path, step = f"/v1/caches/{cache.id}", Step([cache], [1], layout="bhsd")
        q = {"name": "q", "datatype": "FP32", "shape": [1, 4]}
        q["parameters"] = {"shared_memory_region": "mine", "shared_memory_byte_size": 16}
        responses = [
            other.http.get(path),
            other.http.get(f"{path}/export"),
            other.http.post(f"{path}/fork"),
            other.http.post(f"{path}/truncate", json={"length": 0}),
            other.post(step.body()),
            other.post(step.body(positions=[3])),
            other.http.delete(path),
            other.post(GOOD, params={"refs": json.dumps({"bias_values": ref})}),
            other.http.delete(f"/v1/tensors/{ref}"),
            other.http.get(f"{region}/status"),
            other.http.post("/v2/models/attention/infer", json={"inputs": [q | {"name": n} for n in "qkv"]}),
            other.http.post(f"{region}/unregister"),
            other.http.get("/v2/systemsharedmemory/status"),
            other.http.post("/v2/systemsharedmemory/unregister"),
            other.http.get("/v1/caches", params={"name": "mine"}),
        ]
        return [(response.status_code, response.text) for response in responses]

    shared_file.write_bytes(bytes(4096))
    try:
        with Pool(owner) as pool:
            cache, ref = pool.create(5, name="mine"), pool.upload(bias_values=bias)["bias_values"]
            registered = owner.http.post(
                f"{region}/register", json={"key": shared_file.name, "byte_size": 4096}
            )
            assert registered.status_code == 200
            while_they_exist = calls(cache, ref)
            assert_intact(cache)
            tensors_of(owner.post(GOOD, params={"refs": json.dumps({"bias_values": ref})}))
            assert owner.http.get(f"{region}/status").json()[0]["name"] == "mine"
            owner.http.post(f"{region}/unregister")
        assert while_they_exist == calls(cache, ref)
        assert [status for status, _ in while_they_exist] == [404] * 11 + [200] * 4
    finally:
        shared_file.unlink()


def test_naming_anothers_cache_does_not_wait_for_it_or_keep_it_alive(team, shared):
    owner, other = team("search"), team("chat")
    cache = Pool(owner).create(name="busy", head_dim=64, kv_heads=1, dtype="float32")
    busy = owner.post_later(long_job(), params={"caches": json.dumps([cache.id])})
    wait_until((shared[1] / "entered").exists)
    assert_error(other.http.get(cache.path), 404, "cache_not_found")
    (shared[1] / "release").touch()
    assert busy.result().status_code == 200
    wait_until(lambda: other.http.get(cache.path) and listed(owner)[0]["idle_seconds"] > 0.3)


def test_equal_tensors_of_two_tenants_are_apart(team):
    with Pool(team("search")) as first, Pool(team("chat")) as second:
        (ref,) = {pool.upload(bias_values=torch.ones(20, 20))["bias_values"] for pool in (first, second)}
        assert first.server.http.delete(f"/v1/tensors/{ref}").status_code == 204
        tensors_of(second.server.post(GOOD, params={"refs": json.dumps({"bias_values": ref})}))


def test_cache_bytes_counts_a_shared_page_once_and_evicts_only_the_tenants_own_tensors(team):
    small, page = team("small"), Shape().page_bytes
    with Pool(small) as pool, Pool(team("chat")) as other:
        refs = [each.upload(bias_values=torch.ones(50_000))["bias_values"] for each in (pool, other)]
        cache = pool.create(14 * 128)
        fork = cache.fork()
        assert 14 * page < small.metric("attnd_tenant_cache_bytes", tenant="small") < 15 * page
        assert_error(Step([fork], [256]).send(), 507, "cache_full", "the tenant's cache_bytes (1000000)")
        assert_intact(cache, fork)
        other.create(32 * 128)
        deleted = [each.server.http.delete(f"/v1/tensors/{refs[0]}").status_code for each in (pool, other)]
        assert deleted == [404, 204]
        for each in cache, fork:
            each.delete()
        assert small.metric("attnd_tenant_cache_bytes", tenant="small") == 0


def test_max_caches(team):
    small = team("small")
    paths = [f"/v1/caches/{create(small).json()['id']}" for _ in range(3)]
    file = small.http.get(f"{paths[0]}/export").content
    assert small.metric("attnd_tenant_caches", tenant="small") == 3
    for refused in (
        create(small),
        small.http.post(f"{paths[0]}/fork"),
        small.http.post("/v1/caches/import", content=file),
    ):
        assert_error(refused, 507, "cache_full", "max_caches of 3")
    assert create(team("chat")).status_code == 201
    small.http.delete(paths[0])
    assert create(small).status_code == 201


@pytest.mark.parametrize(
    ("sizes", "limit"), [([1000, 1000], "2 requests"), ([80_000_000], "100000000 bytes")]
)
def test_queue_share(team, sizes, limit):
    small, large = team("small"), pack({name: torch.zeros(10_000, 256) for name in "qkv"}, mask="b:0,0")
    with contextlib.ExitStack() as stack:
        for size in sizes:
            stack.enter_context(small.connect()).sendall(request(b"", size, authorization="Bearer small-key"))
        wait_until(lambda: small.metric("attnd_queue_bytes") >= sum(sizes))
        assert_error(small.post(large), 429, "overloaded", "small", "queue_share of 0.125", limit)
        tensors_of(team("chat").post(large))
    small.wait_idle()
    tensors_of(small.post(large))


def test_only_a_trusted_tenant_registers_regions(team):
    refused = team("chat").http.post(
        "/v2/systemsharedmemory/region/x/register", json={"key": "x", "byte_size": 1}
    )
    assert_error(refused, 422, "invalid_request", "chat", "shared_memory")


def test_busy_tenants_share_the_engine_evenly_whatever_their_connections(team, shared):
    many, few = team("search"), team("chat")

    def seconds():
        return torch.tensor(
            [few.metric("attnd_tenant_device_seconds_total", tenant=t) for t in ("search", "chat")]
        )

    start = seconds()
    running = [each.post_later(long_job()) for each in [many] * 8 + [few]]
    wait_until(lambda: (seconds() - start).min() > 0.2)
    before = seconds()
    wait_until(lambda: (seconds() - before).sum() > 2)
    used = seconds() - before
    assert used.min() / used.sum() > 0.4
    for future in running:
        future.cancel()
    (shared[1] / "release").touch()
    assert {future.result().status_code for future in running} == {200}


def test_names(team):
    search, chat, name = team("search"), team("chat"), ' "null" <b>é\n'
    first = create(search, name=name).json()
    assert first["name"] == name and create(chat, name=name).status_code == 201
    path = f"/v1/caches/{first['id']}"
    file = search.http.get(f"{path}/export").content
    calls = [
        lambda name: create(search, name=name),
        lambda name: search.http.post(f"{path}/fork", json={"name": name}),
        lambda name: search.http.post("/v1/caches/import", content=file, params={"name": name}),
    ]
    for number, call in enumerate(calls):
        assert_error(call(name), 409, "name_taken", id=first["id"])
        assert_error(call("x" * 257), 422, "invalid_request", "name", "256")
        assert call(str(number)).json()["name"] == str(number)
    assert search.http.post(f"{path}/fork").json()["name"] is None
    assert sorted(cache["name"] for cache in listed(search)) == [name, "0", "1", "2"]
    assert [cache["id"] for cache in listed(search, name=name)] == [first["id"]]
    assert listed(search, name="null") == []
    search.http.delete(path)
    assert create(search, name=name).status_code == 201


def test_listing_by_pages(team):
    search = team("search")
    ids = sorted(create(search, name=f"n{n}", layers=1024 if n % 2 else 1).json()["id"] for n in range(12))
    for limit in 1, 5, 1000:
        assert [cache["id"] for cache in listed(search, limit=limit)] == ids
    assert search.http.get("/v1/caches?limit=1").json()["next"].startswith("one.")
    assert_error(search.http.get("/v1/caches?limit=0"), 422, "invalid_request", "limit")
    assert_error(search.http.get("/v1/caches?after=x"), 422, "invalid_request", "after")
    assert_error(search.http.get("/v1/caches?after=two.abc"), 421, "wrong_replica", "two")


def test_the_admin_finds_a_hog_and_deletes_its_cache(team):
    admin, chat = team("admin"), team("chat")
    hog, modest = Pool(chat).create(1000), Pool(team("search")).create(1)
    assert listed(chat) == []
    found = max(listed(admin), key=lambda cache: cache["bytes"])
    assert (found["id"], found["tenant"]) == (hog.id, "chat")
    assert found["bytes"] == admin.metric("attnd_tenant_cache_bytes", tenant="chat")
    assert admin.http.delete(hog.path).status_code == 204
    hog.assert_gone()
    assert_error(admin.http.delete(hog.path), 404, "cache_not_found")
    assert_error(admin.http.get(f"{modest.path}/export"), 401, "unauthorized")
    assert_intact(modest)


def test_the_admin_gets_through_a_full_queue(team):
    admin, chat = team("admin"), team("chat")
    cache = Pool(chat).create()
    with contextlib.ExitStack() as stack:
        for _ in range(16):
            stack.enter_context(chat.connect()).sendall(request(b"", 100, authorization="Bearer chat-key"))
        chat.wait_queued(16)
        assert_error(chat.post(GOOD), 429, "overloaded")
        assert [each["id"] for each in listed(admin)] == [cache.id]
        assert admin.http.delete(cache.path).status_code == 204
        assert admin.http.head("/v1/info").status_code == 200


def test_max_ttl_seconds(team, server):
    chat = team("chat")
    assert_error(
        create(chat, ttl_seconds=1e300), 422, "invalid_request", "ttl_seconds", "--max-ttl-seconds is 500"
    )
    assert [create(chat, ttl_seconds=ttl).json()["ttl_seconds"] for ttl in (500, None)] == [500, 500]
    with Pool(server) as pool:
        file = server.http.get(f"{pool.create(ttl_seconds=501).path}/export").content
    assert_error(
        chat.http.post("/v1/caches/import", content=file), 422, "invalid_request", "--max-ttl-seconds"
    )


def test_metrics_and_logs_name_the_tenant(team):
    chat, labels = team("chat"), {"tenant": "chat"}
    names = "requests_total", "request_duration_seconds_count"
    before = [chat.metric(f"attnd_tenant_{name}", **labels) for name in names]
    refused = chat.post(encode(q=torch.ones(2, 2)), headers={"x-request-id": "of-chat"})
    assert refused.status_code == 422
    wait_until(lambda: [chat.metric(f"attnd_tenant_{name}", **labels) - 1 for name in names] == before)

    def logged():
        """It asks again, since an earlier test's flood of errors may have used up this second's lines."""
        chat.post(encode(q=torch.ones(2, 2)), headers={"x-request-id": "of-chat"})
        return next((line for line in chat.log().splitlines() if "of-chat" in line), None)

    assert json.loads(wait_until(logged))["tenant"] == "chat"


def test_keys_rotate_on_sighup_and_a_bad_file_changes_nothing(team, shared):
    server, folder = shared

    def reload(text, result):
        before = server.metric("attnd_tenants_reloads_total", result=result)
        (folder / "tenants.toml").write_text(text)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.metric("attnd_tenants_reloads_total", result=result) == before + 1)

    def statuses(name):
        with contextlib.ExitStack() as stack:
            connections = [stack.enter_context(server.connect_to(worker)) for worker in server.workers()]
            for connection in connections:
                connection.sendall(request(line="GET /v1/info", authorization=f"Bearer {name}-key"))
            return {int(connection.recv(4096).split()[1]) for connection in connections}

    cache = Pool(team("chat")).create(5)
    try:
        reload(
            '[newcomer]\nkeys = ["newcomer-key"]'
            + FILE.replace('"chat-key"]', '"fresh-key"]\nmax_caches = 1'),
            "ok",
        )
        wait_until(lambda: statuses("chat") == {401} and statuses("fresh") == {200})
        assert_good(team("newcomer").post(GOOD))
        assert_error(team("newcomer").http.get(cache.path), 404, "cache_not_found")
        assert_error(create(team("fresh")), 507, "cache_full", "max_caches of 1")
        reload(FILE.replace("0.125", "125"), "refused")
        wait_until(lambda: "queue_share must be a number above 0 and at most 1 (at line 11)" in server.log())
        cache.assert_described(team("fresh").http.get(cache.path))
    finally:
        reload(FILE, "ok")
        wait_until(lambda: statuses("chat") == {200})


def test_a_bad_file_is_refused_at_start(tmp_path):
    (path := tmp_path / "tenants.toml").write_text(FILE.replace("max_caches", "caches"))
    command = [*COMMAND, "--port", "0", "--tenants", str(path)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and 'small has "caches"' in result.stderr.replace("\\", "")
    assert "(at line 10)" in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_an_open_server_with_an_admin_key():
    with Server("--admin-key", "admin-key", "--device", "cpu") as server:
        made = create(server).json()["id"]
        listing = server.http.get("/v1/caches", headers={"authorization": "Bearer admin-key"})
        assert [(cache["id"], cache["tenant"]) for cache in listing.json()["caches"]] == [(made, "default")]
        assert listed(server) == []
        mistyped = server.http.get("/v1/caches", headers={"authorization": "Bearer admin-kye"})
        assert_error(mistyped, 401, "unauthorized")
