"""Three real replicas behind a real HAProxy, scraped by a real Prometheus, while replicas come and go."""

import json
import math
import re
import shutil

import httpx
import pytest
import torch
import yaml

from attnd.client import Client, IncompleteListing, listing
from tests.deploy.fleet import ADMIN_KEY, KEY, TEAM_KEY, Fleet
from tests.deploy.queries import ALERTS, DASHBOARD, RECORDS
from tests.deploy.tools import DEPLOY, Daemon, check_health, free_port, new_host, poll, tool
from tests.service.client_kit import SHAPE
from tests.service.commands import attnd
from tests.service.harness import EXAMPLE, assert_error, assert_near, expected, pack, random_qkv, tensors_of

THREE = ["attnd-0", "attnd-1", "attnd-2"]


@pytest.fixture(scope="module")
def shared_fleet():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # or they would spin on the replicas' cores
    with Fleet() as running:
        yield running
    torch.set_num_threads(threads)


@pytest.fixture
def fleet(shared_fleet):
    """Tests leave no cache behind."""
    shared_fleet.start(*(name for name in THREE if name not in shared_fleet.replicas))
    return shared_fleet


def step_all(caches):
    return lambda: [cache.step() for cache in caches]


def test_requests_and_new_caches_are_spread_and_the_key_is_needed(fleet):
    assert {fleet.small_request() for _ in range(12)} == set(THREE)
    caches = [fleet.new_cache() for _ in range(12)]
    assert {cache.owner for cache in caches} == set(THREE)
    for cache in caches:
        cache.delete()
    assert_error(
        fleet.http.post("/v1/attention", json=EXAMPLE, headers={"authorization": ""}), 401, "unauthorized"
    )


def test_the_images_health_check_passes_on_a_ready_replica(fleet):
    assert check_health(fleet.dns.hosts["attnd-0"], fleet.port).returncode == 0


def test_the_replicas_refusals_come_through(fleet):
    assert_error(fleet.http.get("/v1/caches/stranger.abc"), 421, "wrong_replica", "stranger")
    assert_error(fleet.http.get("/v1/caches/attnd-2.abc"), 404, "cache_not_found")
    assert_error(fleet.http.get("/v1/explain?mask=" + "a" * 65_000), 422, "invalid_request")


def test_the_python_clients_caches_reach_their_owners(fleet):
    q, k, v = (tensors := random_qkv(1, 512, heads=1, batch=3)).values()  # past the proxy's buffer
    with Client(str(fleet.http.base_url), api_key=KEY) as client:
        for _ in THREE:
            with client.create_caches(3, kv_heads=1, head_dim=64, dtype="float32") as caches:
                assert_near(client.attention(q, k, v, caches=caches), expected(tensors))


def caches_report(fleet, *flags):
    outcome = attnd("caches", fleet.http.base_url, "--admin-key", ADMIN_KEY, "--format", "json", *flags)
    return outcome.status, json.loads(outcome.out), outcome.err


def test_a_listing_covers_every_replica_and_the_admin_deletes_a_hogs_caches(fleet, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_CACHES", 1)
    bystander = fleet.new_cache()
    with Client(str(fleet.http.base_url), api_key=TEAM_KEY) as team:
        made = [team.create_cache(**SHAPE, name=name, replica=owner) for owner in THREE for name in "ab"]
        ids = sorted(cache.id for cache in made)
        assert [cache.id for cache in team.list_caches()] == ids
        assert [cache.replica for cache in team.list_caches(name="a")] == THREE
        assert [cache.id for cache in team.list_caches(replica="attnd-1")] == ids[2:4]
        for _ in THREE:  # a cursor needs no header
            page = fleet.http.get(
                "/v1/caches", params={"after": ids[2]}, headers={"authorization": f"Bearer {TEAM_KEY}"}
            )
            assert [cache["id"] for cache in page.json()["caches"]] == ids[3:4]

        status, report, _ = caches_report(fleet)
        assert (status, report["replicas"], report["unlisted"]) == (0, THREE, {})
        assert {each["tenant"]: each["caches"] for each in report["tenants"]} == {"team": 6, "default": 1}
        status, report, _ = caches_report(fleet, "--tenant", "team", "--delete")
        assert (status, report["deleted"], team.list_caches()) == (0, ids, [])
    bystander.step()
    bystander.delete()
    status, report, _ = caches_report(fleet, "--replica", "stranger")
    assert (status, report["caches"], list(report["unlisted"])) == (1, [], ["stranger"])


def test_large_bodies_and_streams_pass_whole(fleet):
    fleet.large_request(keys=1 << 14)  # 8 MB

    shape = {"kv_heads": 1, "head_dim": 256, "dtype": "float32"}
    cache_id = fleet.http.post("/v1/caches", json=shape).json()["id"]
    keys = torch.randn(4096, 256, generator=torch.Generator().manual_seed(0))
    body = pack({"q": keys[:0], "k": keys, "v": keys}, caches=json.dumps([cache_id]))
    tensors_of(fleet.http.post("/v1/attention", content=body))
    with fleet.http.stream("GET", f"/v1/caches/{cache_id}/export") as export:
        copy_id = fleet.http.post("/v1/caches/import", content=export.iter_bytes()).json()["id"]
    assert torch.equal(tensors_of(fleet.http.get(f"/v1/caches/{copy_id}/export"))["v.0"][:, 0], keys)
    for each in cache_id, copy_id:
        assert fleet.http.delete(f"/v1/caches/{each}").status_code == 204


@pytest.fixture
def query(fleet, tmp_path):
    """Asks a Prometheus that has the shipped files, with shorter intervals and the fleet as its targets."""
    folder = shutil.copytree(DEPLOY / "prometheus", tmp_path / "prometheus")
    config = folder / "prometheus.yaml"
    config.write_text(config.read_text().replace("_interval: 10s", "_interval: 1s"))
    targets = {
        "replicas": {name: f"{host}:{fleet.port}" for name, host in fleet.dns.hosts.items()},
        "proxy": {"proxy": fleet.proxy.admin},
    }
    for file, addresses in targets.items():
        labelled = [
            {"targets": [a], "labels": {"instance": n, "namespace": "attnd"}} for n, a in addresses.items()
        ]
        (folder / f"targets/{file}.yaml").write_text(json.dumps(labelled))
    address = f"{new_host()}:{free_port()}"
    flags = (
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}/data",
        f"--web.listen-address={address}",
    )
    with (
        Daemon(tool("prometheus"), *flags) as prometheus,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as http,
    ):
        poll(lambda: prometheus.answers(http, "/-/ready"))

        def ask(expression):
            answer = http.get("/api/v1/query", params={"query": expression})
            assert answer.status_code == 200, answer.text
            return [float(series["value"][1]) for series in answer.json()["data"]["result"]]

        yield ask
        groups = http.get("/api/v1/rules").json()["data"]["groups"]
        assert {rule["health"] for group in groups for rule in group["rules"]} == {"ok"}


def shipped_queries():
    yield from RECORDS
    # A healthy fleet passes no threshold, so these are what each alert compares with its own.
    for alert in ALERTS.values():
        measured, count = re.subn(r"\s(>|==) [0-9.]+\s*$|^absent", "", alert["expr"])
        assert count == 1, alert["expr"]
        yield measured
    panels = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    variables = [v["query"] for v in DASHBOARD["templating"]["list"] if v["type"] == "query"]
    for text in panels + variables:
        text = re.sub(r"label_values\((.*), (\w+)\)", r"count by (\2) (\1)", text)
        yield re.sub(r"\$(namespace|instance)", ".*", text)
    scaler = yaml.safe_load((DEPLOY / "kubernetes/autoscaling/scaledobject.yaml").read_text())
    yield from (trigger["metadata"]["query"] for trigger in scaler["spec"]["triggers"])


def test_every_rule_and_dashboard_query_returns_data(fleet, query):
    cache, empty = fleet.new_cache(), list(shipped_queries())

    def all_have_data():
        empty[:] = [text for text in empty if not any(map(math.isfinite, query(text)))]
        return not empty

    with fleet.under(fleet.small_request, cache.step):
        poll(lambda: query("count(instance:attnd_flops:rate1m > 0)") == [3])
        try:
            poll(all_have_data)
        finally:
            print("With no data:", *empty, sep="\n")
        assert query("sum(attnd_ready)") == [3]
        assert query("sum(attnd_caches)") == [1]
        assert query('ALERTS{severity="critical", alertstate="firing"}') == []
    cache.delete()


def test_a_fourth_replica_joins_and_retires_and_no_cache_is_lost(fleet):
    caches = [fleet.new_cache(owner) for owner in THREE * 2]
    with fleet.under(fleet.small_request, fleet.large_request, step_all(caches)):
        fleet.start("attnd-3", ATTND_DRAIN_FOR="all")  # as under the autoscaler
        poll(lambda: fleet.small_request() == "attnd-3")
        its_own, fourth = fleet.new_cache("attnd-3"), fleet.replicas["attnd-3"]

        with fleet.under(its_own.step):
            fourth.process.terminate()
            poll(lambda: "retiring" in fourth.log())
            newer = [fleet.new_cache() for _ in range(8)]  # most likely before the proxy's next check
            fleet.proxy.wait_ready(*THREE)
            assert "shutting down" in check_health(fleet.dns.hosts["attnd-3"], fleet.port).stderr
            assert caches_report(fleet, "--top", "1")[1]["replicas"] == [*THREE, "attnd-3"]
        assert {cache.owner for cache in newer} <= set(THREE)

        moved = its_own.move()
        moved.step()
        assert moved.length == its_own.length + 1
        assert fleet.wait_exit("attnd-3") == 0
    assert "will be lost" not in fourth.log()
    for cache in *caches, *newer, moved:
        cache.delete()


def decoder(cache):
    """Its values are 0, 1, 2 and so on, so an answer, their mean, shows a lost or doubled append."""

    def step():
        (length,) = cache.lengths
        assert cache.attention([[0]], [[0]], [[length]]).item() == pytest.approx(length / 2, abs=0.1)

    return step


def test_no_request_fails_and_no_cache_is_lost_while_each_replica_restarts(fleet):
    client = Client(str(fleet.http.base_url), api_key=KEY)
    caches = [
        client.create_cache(kv_heads=1, head_dim=1, dtype="float32", replica=name) for name in THREE * 2
    ]
    with client, fleet.under(fleet.small_request, fleet.large_request, *map(decoder, caches)):
        for name in THREE:
            fleet.replicas[name].process.terminate()
            assert fleet.wait_exit(name) == 0
            fleet.start(name)
            poll(lambda name=name: fleet.small_request() == name)
    for cache in caches:
        assert cache.lengths == cache.refresh() != [0]
        cache.delete()


@pytest.mark.slow
def test_an_engine_that_dies_fires_its_alert(fleet, query):
    poll(lambda: query("count(attnd_engine_restarts_total)") == [3])
    fleet.replicas["attnd-0"].engine().kill()
    poll(lambda: query('ALERTS{alertname="AttndEngineRestarted", alertstate="firing", instance="attnd-0"}'))
    fleet.replicas["attnd-0"].wait_ready()


def assert_is_reported(fleet, dead, caches_left):
    ids = {cache.id for cache in caches_left}
    status, report, complaint = caches_report(fleet)
    assert (status, {cache["id"] for cache in report["caches"]}) == (1, ids)
    assert dead in report["unlisted"] and f"{dead} could not be listed" in complaint
    with Client(str(fleet.http.base_url), api_key=ADMIN_KEY, retries=0) as admin:
        with pytest.raises(IncompleteListing, match=dead) as raised:
            admin.list_caches()
        assert {cache.id for cache in raised.value.caches} == ids


def test_a_killed_replica_harms_no_other_and_comes_back_with_its_caches(fleet):
    doomed, *others = (fleet.new_cache(owner) for owner in THREE)
    doomed.step()
    poll(lambda: fleet.replicas[doomed.owner].metric("attnd_state_lag_seconds") == 0)
    with fleet.under(fleet.small_request, fleet.small_request, step_all(others)):
        replica = fleet.replicas[doomed.owner]
        for process in *replica.workers(), replica.process:
            process.kill()
        assert_is_reported(fleet, doomed.owner, others)
        fleet.wait_exit(doomed.owner)
        fleet.proxy.wait_ready(*fleet.replicas)
        assert_error(doomed.try_step(), 503, "unavailable", doomed.owner, "caches are lost")

        fleet.start(doomed.owner)
        doomed.step()
    for cache in doomed, *others:
        cache.delete()
