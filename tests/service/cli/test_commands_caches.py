"""`attnd caches` on a server with tenants. tests/deploy/test_fleet.py runs it through the proxy."""

import json
import subprocess
import sys
import time

import pytest

from attnd import Client, Unauthorized
from tests.service.client_kit import SHAPE, tokens, url_of
from tests.service.commands import assert_refused, attnd
from tests.service.harness import Server, environment
from tests.service.proxy import Proxy, answer, relay, withhold_answer

HOSTILE = "\x1b]0;title\x07\x1b[2J\r\n\x7f\x9b\u202e\u2028\\n é"


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    file = tmp_path_factory.mktemp("teams") / "tenants.toml"
    file.write_text('[search]\nkeys = ["search-key"]\n[chat]\nkeys = ["chat-key"]\n')
    flags = "--device", "cpu", "--workers", "1", "--replica", "one", "--admin-key", "admin-key"
    with Server("--tenants", str(file), *flags) as server:
        yield server


@pytest.fixture
def admin(teams):
    with Client(url_of(teams), api_key="admin-key") as client:
        yield client


@pytest.fixture
def ids(teams, admin):
    """Largest first. `search` has the largest cache, and `chat` the most bytes."""
    made = []
    for tenant, name, pages in ("search", "prompt", 4), ("chat", None, 3), ("chat", HOSTILE, 2):
        with Client(url_of(teams), api_key=f"{tenant}-key") as client:
            cache = client.create_cache(**SHAPE, name=name)
            cache.append(*tokens(128 * pages)[1:])
            made.append(cache.id)
    yield made
    for cache in admin.list_caches():
        cache.delete()


@pytest.fixture
def caches(teams):
    return lambda *flags, url=None: attnd("caches", url or url_of(teams), *flags, ATTND_ADMIN_KEY="admin-key")


def report(outcome, status=0):
    assert outcome.status == status, outcome
    return json.loads(outcome.out)


def ids_in(outcome):
    return [cache["id"] for cache in report(outcome)["caches"]]


def test_the_table_has_the_largest_first_and_the_sums(caches, admin, ids):
    sizes = {cache.id: cache.bytes for cache in admin.list_caches()}
    large, middle, small = (sizes[each] / 1000 for each in ids)
    outcome = caches()
    assert (outcome.status, outcome.err) == (0, "")
    table, sums, summary = (part.split("\n") for part in outcome.out.split("\n\n"))
    assert table[0].split() == ["SIZE", "TOKENS", "IDLE", "TTL", "TENANT", "ID", "NAME"]
    assert [row[:3] + row[5:] for row in (line.split(maxsplit=9) for line in table[1:])] == [
        [f"{large:.1f}", "kB", "512", "10", "min", "search", ids[0], "'prompt'"],
        [f"{middle:.1f}", "kB", "384", "10", "min", "chat", ids[1]],
        [f"{small:.1f}", "kB", "256", "10", "min", "chat", ids[2], repr(HOSTILE)],
    ]
    assert [line.split() for line in sums[1:]] == [
        [f"{middle + small:.1f}", "kB", "2", "chat"],
        [f"{large:.1f}", "kB", "1", "search"],
    ]
    assert summary == ["3 caches on 1 replica", ""]


def test_no_control_character_reaches_the_terminal(caches, ids):
    for format in "text", "json":
        assert caches("--format", format).out.replace("\n", "").isprintable()
    assert report(caches("--format", "json"))["caches"][2]["name"] == HOSTILE


def test_it_needs_no_torch_and_no_terminal_of_utf_8(teams, ids):
    command = [sys.executable, "-X", "importtime", "-m", "attnd", "caches", url_of(teams)]
    variables = environment(ATTND_API_KEY="chat-key", PYTHONIOENCODING="ascii")
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and ascii(HOSTILE) in done.stdout
    assert "attnd.client" in done.stderr and " torch" not in done.stderr


def test_filters(caches, ids):
    for flags, wanted in [
        (["--tenant", "chat"], ids[1:]),
        (["--name", HOSTILE], ids[2:]),
        (["--tenant", "chat", "--name", "prompt"], []),
        (["--id", ids[1]], ids[1:2]),
        (["--replica", "one", "--top", "2"], ids[:2]),
        (["--min-idle-seconds", "500"], []),
    ]:
        assert ids_in(caches("--format", "json", *flags)) == wanted
    assert [each["caches"] for each in report(caches("--format", "json", "--top", "1"))["tenants"]] == [2, 1]
    assert caches("--tenant", "nobody") == (0, "0 caches on 1 replica\n", "")
    time.sleep(0.2)
    for _ in range(2):  # so the first was no use of them
        assert ids_in(caches("--format", "json", "--min-idle-seconds", "0.2")) == ids


def test_delete_takes_just_what_is_listed(caches, admin, ids):
    for flags in [], ["--replica", "one"], ["--top", "1"]:
        assert_refused(caches("--delete", *flags), "--delete", "--tenant")
    assert report(caches("--tenant", "chat", "--top", "1", "--delete", "--format", "json"))["deleted"] == [
        ids[1]
    ]
    assert caches("--tenant", "chat", "--delete").out.endswith("1 cache on 1 replica; deleted 1\n")
    assert [cache.id for cache in admin.list_caches()] == ids[:1]


def test_a_keys_flag_wins_over_any_variable(teams, caches, ids, tmp_path):
    (file := tmp_path / "key").write_text("search-key\n")
    a_tenants = caches("--format", "json", "--api-key-file", file)
    assert ids_in(a_tenants) == ids[:1] and "only the admin key shows unnamed" in a_tenants.err
    file.write_text("admin-key\n")
    both = {"ATTND_API_KEY": "search-key", "ATTND_ADMIN_KEY_FILE": str(file)}  # as in a replica's container
    assert ids_in(attnd("caches", url_of(teams), "--format", "json", **both)) == ids
    assert_refused(caches("--api-key", "a", "--admin-key", "b"), "two keys")
    status, out, err = caches("--admin-key", "wrong")
    assert (status, out) == (1, "") and "one could not be listed: the Authorization header" in err


def test_the_admins_client_can_list_delete_and_read_info_and_no_more(admin, ids):
    found = {cache.id: cache for cache in admin.list_caches()}
    assert [found[each].tenant for each in ids] == ["search", "chat", "chat"]
    assert admin.info()["replica"] == "one"
    cache = found[ids[0]]
    for call in cache.fork, cache.refresh, lambda: cache.attention(tokens(1)[0]):
        with pytest.raises(Unauthorized, match="admin key"):
            call()
    cache.delete()
    assert len(admin.list_caches()) == 2


def test_what_failed_is_said_and_is_status_1(teams, caches, admin, ids):
    with Proxy(teams) as proxy:
        proxy.faults.extend([relay, withhold_answer])
        silent = caches("--timeout", "1", "--format", "json", url=proxy.url)
        assert list(report(silent, 1)["unlisted"]) == ["one"] and "one could not be listed" in silent.err

        proxy.faults.extend([relay, relay, relay, answer(500)])
        halfway = caches("--tenant", "chat", "--delete", url=proxy.url)
        assert halfway.status == 1 and halfway.out.endswith("deleted 1\n")
        assert "caches are left on one: " in halfway.err
        assert len(admin.list_caches()) == 2

        proxy.faults.append(answer(200, b"<html>\x1b[2J"))
        status, out, err = caches(url=proxy.url)
        assert (status, out) == (1, "") and "is this the URL of attnd?" in err and err.strip().isprintable()
