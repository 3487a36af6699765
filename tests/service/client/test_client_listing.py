"""Caches' names, and the listing that finds them, through both clients."""

import io
import json
import pickle
import time

import pytest

import attnd
from attnd.client import listing
from tests.service import client_kit
from tests.service.client_kit import SHAPE, attention_of, tokens, url_of
from tests.service.proxy import Proxy, answer, lose_answer, relay

client, connect, proxy = client_kit.client, client_kit.connect, client_kit.proxy


@pytest.fixture(autouse=True)
def no_named_cache_is_left(server, cramped):
    yield
    for each in server, cramped:
        with attnd.Client(url_of(each)) as client:
            for cache in client.list_caches():
                cache.delete()


@pytest.fixture(params=["create", "fork", "import"])
def maker(request):
    """Readies a client to make a named cache in one way, with one request."""

    def ready(client):
        parent, file = client.create_cache(**SHAPE, name="parent"), io.BytesIO()
        parent.export(file)
        return {
            "create": lambda name: client.create_cache(**SHAPE, name=name),
            "fork": lambda name: parent.fork(name=name),
            "import": lambda name: client.import_cache(file.getvalue(), name=name),
        }[request.param]

    return ready


def test_a_name_is_found_as_it_was_given_and_is_taken_once(client, maker):
    make = maker(client)
    for name in "prompt", " null ", "null", "a+b&after=x.y%20#;", "日本語 😀\n\x00\x1b[2J", "😀" * 256:
        cache = make(name)
        assert cache.name == client.cache(cache.id).name == name
        assert [(found.id, found.name) for found in client.list_caches(name=name)] == [(cache.id, name)]
        with pytest.raises(attnd.NameTaken) as raised:
            make(name)
        taken = pickle.loads(pickle.dumps(raised.value))
        assert (taken.status, taken.code, taken.id, taken.may_be_ours) == (409, "name_taken", cache.id, False)
    with make(None) as unnamed:
        assert unnamed.name is None and unnamed.id not in [cache.id for cache in client.list_caches()]


def test_a_bad_name_is_refused(client, maker):
    for call in maker(client), lambda name: client.list_caches(name=name):
        for name in "", "x" * 257, 7, b"bytes", ["a"], "half \ud800":
            with pytest.raises(attnd.InvalidRequest, match=r"^name "):
                call(name)
    assert [cache.name for cache in client.list_caches()] == ["parent"]


def test_what_cannot_be_meant_is_refused_before_it_is_sent(proxy, connect):
    client = connect(proxy.url)
    with pytest.raises(attnd.InvalidRequest, match="no two caches may share"):
        client.create_caches(2, **SHAPE, name="twins")
    with pytest.raises(attnd.InvalidRequest, match="replica is ''"):
        client.list_caches(replica="")
    assert proxy.seen == []


@pytest.mark.parametrize("kept_alive", [True, False])
def test_a_retry_after_a_lost_response_says_that_the_name_may_be_ours(proxy, connect, maker, kept_alive):
    client = connect(proxy.url)
    make = maker(client)
    if not kept_alive:
        client.close()
    proxy.faults.extend([lose_answer, answer(503)])
    with pytest.raises(attnd.NameTaken) as raised:
        make("lost")
    assert raised.value.may_be_ours
    assert [cache.id for cache in client.list_caches(name="lost")] == [raised.value.id]

    proxy.faults.append(answer(503))  # which ran nothing
    with pytest.raises(attnd.NameTaken) as raised:
        make("lost")
    assert not raised.value.may_be_ours


def test_a_listed_cache_is_usable_but_only_delete_deletes_it(server, client, connect):
    prompt, step = tokens(5), tokens(1, seed=1)
    client.create_cache(**SHAPE, name="prompt").append(*prompt[1:])
    with connect(url_of(server)) as other:
        (found,) = other.list_caches()
        with found, found.fork() as fork:
            assert fork.attention(*step) == attention_of(step[0], prompt, step)
            assert found.attention(step[0]) == attention_of(step[0], prompt)
    assert server.http.get(f"/v1/caches/{fork.id}").status_code == 404
    described = server.http.get(f"/v1/caches/{found.id}").json()
    assert (found.name, found.tenant, found.lengths) == ("prompt", "default", [5])
    assert found.bytes == described["bytes"] > 0
    shown = repr(getattr(found, "twin", found))
    assert "'prompt'" in shown and found.id not in shown
    found.delete()
    assert client.list_caches() == []


def test_a_listing_restarts_no_idle_time(client):
    client.create_cache(**SHAPE, name="idle")
    made = time.monotonic()
    for _ in range(3):
        time.sleep(0.05)
        least = time.monotonic() - made
        assert client.list_caches(name="idle")[0].idle_seconds >= least - 0.001


def test_pages_are_followed_even_if_they_end_early(client, monkeypatch):
    monkeypatch.setattr(listing, "PAGE_CACHES", 5)
    for layers, count in (1, 11), (1024, 9):
        for number in range(count):
            client.create_cache(**SHAPE, layers=layers, name=f"{layers} {number}")
    ids = [cache.id for cache in client.list_caches()]
    assert len(ids) == 20 and ids == sorted(set(ids))


def test_each_replica_is_asked_and_one_that_fails_is_reported(server, cramped, connect):
    with Proxy(server, cramped) as proxy:
        client, (first, second) = connect(proxy.url, retries=0), proxy.ports
        ids = [client.create_cache(**SHAPE, name="same", replica=each).id for each in (first, second)]

        def list_with(*faults, replicas=(first, second)):
            proxy.faults.extend([answer(200, json.dumps({"replicas": replicas}).encode()), *faults])
            return [cache.id for cache in client.list_caches()]

        assert list_with() == ids
        assert [cache.id for cache in client.list_caches(replica=second)] == ids[1:]
        with pytest.raises(attnd.IncompleteListing, match=f"1 of 2 replicas .* {first}: .*503") as raised:
            list_with(answer(503), relay)
        assert [cache.id for cache in raised.value.caches] == ids[1:]
        assert {name: type(error) for name, error in raised.value.failures.items()} == {
            first: attnd.Unavailable
        }
        with pytest.raises(attnd.Unauthorized) as raised:
            list_with(answer(401), answer(503))
        assert f"{second}: " in raised.value.__notes__[0]
        with pytest.raises(attnd.Unavailable, match="knows of no replica"):
            list_with(replicas=[])
        with pytest.raises(attnd.BadAnswer, match="a list of replicas"):
            list_with(replicas=None)
        with pytest.raises(attnd.BadAnswer, match="a page of caches"):
            list_with(answer(200, b"{}"), replicas=[first])


def test_a_server_is_its_own_one_replica(client):
    assert client.replicas() == [client.info()["replica"]]
