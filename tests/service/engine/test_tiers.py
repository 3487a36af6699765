"""Idle caches move to the host and to the disk, and come back with their bits and their sharing."""

import contextlib
import random

import pytest

from tests.service.caches import PAGE, Pool, Shape, Step, assert_intact
from tests.service.harness import Server, assert_error, wait_until
from tests.service.tiers import PAGE_BYTES, Lasting

POOL = 16 * PAGE_BYTES + 4096
SIZES = "--cache-bytes", str(POOL), "--host-cache-bytes", str(32 * PAGE_BYTES)


@pytest.fixture(scope="module")
def two_tiers():
    with Server(*SIZES, "--workers", "1") as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def three_tiers(tmp_path_factory):
    with Lasting(tmp_path_factory.mktemp("state"), *SIZES, "--state-bytes", 100 * PAGE_BYTES) as lasting:
        yield lasting.server
        assert "Traceback" not in lasting.server.log()


@contextlib.contextmanager
def emptied(server):
    with Pool(server) as pool:
        yield pool
    wait_until(lambda: server.metric("attnd_tier_bytes") == server.metric("attnd_cache_total_bytes") == 0)


@pytest.fixture
def host(two_tiers):
    with emptied(two_tiers) as pool:
        yield pool


@pytest.fixture
def disk(three_tiers):
    with emptied(three_tiers) as pool:
        yield pool


@pytest.fixture(params=["host", "disk"])
def tiered(request):
    return request.getfixturevalue(request.param)


def saved(cache):
    """Pages that are being saved are passed over, and would change the order in which caches move."""
    wait_until(lambda: cache.pool.server.metric("attnd_state_lag_seconds") == 0)
    return cache


def copied(pool, source, target):
    return pool.server.metric("attnd_tier_copied_bytes_total", source=source, target=target) / PAGE_BYTES


def test_the_least_recently_used_goes_down_first_and_a_call_brings_it_back(disk):
    caches = [saved(disk.create(8 * PAGE, name=str(n))) for n in range(8)]

    def tiers():
        listed = disk.server.http.get("/v1/caches").json()["caches"]
        return [each["tier"] for each in sorted(listed, key=lambda each: each["name"])]

    assert tiers() == ["disk"] * 2 + ["host"] * 4 + ["device"] * 2
    assert caches[0].tier == "disk"  # a description moves nothing
    Step([caches[0]], rows=[1]).run()
    Step([caches[4]], rows=[1]).run()
    assert [tiers()[n] for n in (0, 4, 6, 7)] == ["device", "device", "host", "host"]
    for cache in caches:
        cache.assert_exported()


def test_shared_pages_move_once_and_stay_shared(host):
    prompt = host.create(10 * PAGE - 5)
    forks = [prompt.fork() for _ in range(4)]
    for fork in forks:
        Step([fork], [1]).run()
    before = copied(host, "device", "host"), copied(host, "host", "device")
    other = host.create(16 * PAGE)
    assert {cache.tier for cache in (prompt, *forks)} == {"host"}
    assert copied(host, "device", "host") - before[0] == 14
    other.delete()
    Step(forks, [1] * 4).run()
    assert_intact(prompt)
    assert copied(host, "host", "device") - before[1] == 14
    assert host.used() // PAGE_BYTES == 14


def test_an_idle_fork_takes_no_page_from_a_busy_one(host):
    idle = host.create(6 * PAGE)
    busy = idle.fork()
    Step([idle], [4 * PAGE], [0]).run()
    Step([busy], [1]).run()
    before = copied(host, "host", "device")
    host.create(8 * PAGE)
    assert (idle.tier, busy.tier) == ("host", "device")
    Step([busy], [1]).run()
    assert copied(host, "host", "device") == before
    idle.assert_exported()


@pytest.mark.parametrize(
    ("tier", "pages", "budget"), [("host", 45, "--host-cache-bytes"), ("disk", 99, "--state-bytes")]
)
def test_507_means_that_every_tier_is_full_and_all_can_still_be_read(request, tier, pages, budget):
    pool = request.getfixturevalue(tier)
    caches = [pool.create(9 * PAGE) for _ in range(pages // 9)]
    extra = pool.create()
    assert_error(Step([extra], [2 * PAGE], [0]).send(), 507, "cache_full", budget)
    for cache in caches:
        cache.assert_exported()
    caches[0].delete()
    extra.append(2 * PAGE)


def test_a_call_whose_caches_exceed_the_pool_gets_507(tiered):
    caches = [tiered.create(9 * PAGE) for _ in range(2)]
    assert_error(Step(caches, [1, 1]).send(), 507, "cache_full", "more than --cache-bytes")
    assert_error(Step(caches[:1], [8 * PAGE], [0]).send(), 507, "cache_full", "more than --cache-bytes")
    assert_error(Step(caches[:1], [17 * PAGE], [0]).send(), 507, "cache_full", "--cache-bytes")
    for cache in caches:
        assert_intact(cache)


def test_a_retry_a_truncate_and_a_fork_find_their_cache_in_any_tier(tiered):
    cache = tiered.create(300, layers=2)
    step = Step([cache], [3], layer=1)
    step.accept(step.send(positions=[300]))
    other = tiered.create(16 * PAGE)
    for call in (
        lambda: step.check(step.send(positions=[300])),
        lambda: cache.truncate(100, [150, 299]),
        lambda: assert_intact(cache.fork()),
    ):
        Step([other], rows=[1]).run()
        assert cache.tier == "host"
        call()


def test_a_resident_tensor_goes_before_a_cache_only_if_it_has_been_idle_for_longer(host):
    def is_resident(refs):
        return host.server.http.delete(f"/v1/tensors/{refs['bias']}").status_code == 204

    size = 3 * PAGE_BYTES // 4
    stale = host.upload(bias=host.random(size))
    cache = host.create(6 * PAGE)
    fresh = host.upload(bias=host.random(size))
    host.create(9 * PAGE)
    assert cache.tier == "host"
    assert (is_resident(stale), is_resident(fresh)) == (False, True)


def test_conversations_that_overfill_the_pool_take_turns_at_once(tiered):
    """Each needs over half of the pool at the end, and they differ in shape, so that both pools compact."""
    shapes = [Shape(), Shape(2, 1, 40, 24, "float32"), Shape(1, 3, 37, 64, "bfloat16"), Shape(window=600)]
    caches = [tiered.create(**shape._asdict()) for shape in shapes]

    def converse(cache):
        choose = random.Random(cache.shape.head_dim)
        while sum(cache.lengths) / PAGE * cache.shape.page_bytes < 8.5 * PAGE_BYTES:
            Step([cache], [choose.choice([1, 1, 90])], [1], layer=choose.randrange(cache.shape.layers)).run()
        for _ in range(10):
            Step([cache], [1]).run()
        cache.assert_exported()

    before = copied(tiered, "host", "device")
    list(tiered.server.threads.map(converse, caches))
    assert copied(tiered, "host", "device") > before + 50


def test_pages_larger_than_a_copy_move_in_parts(tmp_path):
    shape = Shape(1, 80, 256, 256)
    assert shape.page_bytes == 10 << 20
    with Lasting(tmp_path, "--cache-bytes", 21 << 20, "--host-cache-bytes", 10 << 20) as lasting:
        caches = [saved(lasting.pool.create(3 + n, **shape._asdict())) for n in range(4)]
        assert [cache.tier for cache in caches] == ["disk", "host", "device", "device"]
        for cache in caches:
            cache.assert_exported()
