"""Random sequences of calls on a small pool, held to plain tensors of tokens.

The shapes have pages of three sizes, so that the free memory gets scattered and the pool must compact it.
One run is on a server whose tiers are smaller still, and which is restarted.
"""

import math
import random
import time
from collections import Counter
from functools import partial

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tests.service.caches import PAGE, TABLE_BYTES, Pool, Shape, Step, assert_intact
from tests.service.harness import assert_error, wait_until
from tests.service.tiers import Lasting

SHAPES = [
    Shape(2, 2, 64, 64, "float16"),
    Shape(1, 1, 20, 9, "float32"),
    Shape(2, 5, 37, 64, "bfloat16"),
    Shape(2, 1, 20, 9, "float32", (140, 3), 2),
]
MAX_CACHES = 7
POOL_BYTES = 2 << 20
COUNTS = [1, 130, 0, 127, 2, 300, 128, 60]

# Hypothesis favours a few rules and the simplest values in each run, which would seldom fill the pool.
choosers = st.randoms(use_true_random=True)


def pages_written(start, count):
    return math.ceil((start + count) / PAGE) - start // PAGE if count else 0


def sees_only_kept(layer, cache, rows):
    """After a truncate, the widest mask may reach back to tokens that have gone."""
    sinks, start = cache.shape.sink_tokens, cache.starts[layer]
    return not rows or start <= max(sinks, cache.lengths[layer] - (cache.shape.window_of(layer) or 0))


def pages_kept(cache):
    """A page that a truncate has emptied counts too, if the window starts in it."""
    return sum(
        len({n // PAGE for n in cache.kept(layer)} | ({start // PAGE} if start % PAGE else set()))
        for layer, start in enumerate(cache.starts)
    )


class Caches(RuleBasedStateMachine):
    def __init__(self, server, seen):
        super().__init__()
        self.pool, self.seen = Pool(server), seen
        self.budget = self.pool.capacity
        self.caches = []
        self.repeatable = []  # steps that are still the last append of all their caches, with their positions

    def teardown(self):
        self.pool.__exit__()
        self.assert_settled(lambda: self.pool.server.metric("attnd_cache_total_bytes") == 0)

    def unless_full(self, send, shape, pages):
        """The answer to a call that writes so many pages, or None after a 507, which must be deserved."""
        used, response = self.used(), send()
        if response.status_code != 507:
            return response
        assert_error(response, 507, "cache_full")
        assert used + pages * shape.page_bytes + TABLE_BYTES > self.budget
        assert self.is_back_at(used)
        self.seen["full"] += 1
        return None

    def used(self):
        return self.pool.used()

    def is_back_at(self, used):
        return self.used() == used

    def assert_settled(self, condition):
        assert condition()

    def changed(self, caches, layer=None):
        self.repeatable = [
            (step, positions)
            for step, positions in self.repeatable
            if layer not in (None, step.layer) or not set(caches) & set(step.caches)
        ]

    def draw_step(self, choose):
        shape = choose.choice(self.caches).shape
        alike = [cache for cache in self.caches if cache.shape == shape]
        caches, layer = choose.sample(alike, choose.randint(1, len(alike))), choose.randrange(shape.layers)
        new, rows = choose.choices(COUNTS, k=len(caches)), choose.choices([1, 0, 3], k=len(caches))
        if shape.window:  # further rows would look back past the window
            rows = list(map(min, rows, new))
        step = Step(caches, new, rows, layer=layer, layout=choose.choice(["thd", "bhsd"]))
        return step, [cache.lengths[layer] for cache in caches]

    @initialize()
    def start(self):
        self.caches = [self.pool.create(100, **shape._asdict()) for shape in SHAPES]

    @precondition(lambda self: len(self.caches) < MAX_CACHES)
    @rule(choose=choosers)
    def create(self, choose):
        self.caches.append(self.pool.create(**choose.choice(SHAPES)._asdict()))

    @rule(choose=choosers)
    def append(self, choose):
        for _ in range(choose.randint(1, 3)):
            self.append_once(choose)

    def append_once(self, choose):
        step, positions = self.draw_step(choose)
        stated = choose.choice([positions, None])
        pages = sum(map(pages_written, positions, step.new))
        if not all(map(partial(sees_only_kept, step.layer), step.caches, step.rows)):
            assert_error(step.send(), 422, "invalid_request", "window")
            return
        if response := self.unless_full(lambda: step.send(positions=stated), step.caches[0].shape, pages):
            step.accept(response)
            self.changed(step.caches, step.layer)
            self.repeatable.append((step, positions))
            self.seen["append"] += 1

    @precondition(lambda self: self.repeatable)
    @rule(choose=choosers)
    def retry(self, choose):
        step, positions = choose.choice(self.repeatable)
        step.check(step.send(positions=positions))
        self.seen["retry"] += 1

    @rule(choose=choosers)
    def append_at_a_wrong_position(self, choose):
        step, lengths = self.draw_step(choose)
        positions, n = list(lengths), choose.randrange(len(lengths))
        positions[n] = choose.choice([p for p in (0, lengths[n] - 1, lengths[n] + 1) if 0 <= p != lengths[n]])
        assert_error(step.send(positions=positions), 409, "position_mismatch", lengths=lengths)

    @precondition(lambda self: len(self.caches) < MAX_CACHES)
    @rule(choose=choosers)
    def fork(self, choose):
        self.caches.append(choose.choice(self.caches).fork())
        self.append_once(choose)
        self.seen["fork"] += 1

    @rule(choose=choosers)
    def truncate(self, choose):
        cache = choose.choice(self.caches)
        length = choose.choice([PAGE, 1, choose.randint(0, max(cache.lengths) + 1)])
        if cache.shape.sink_tokens < length < max(cache.starts):
            assert_error(cache.try_truncate(length), 422, "invalid_request", "window")
            self.seen["dropped"] += 1
        else:
            cache.truncate(length)
            self.changed([cache])

    @rule(choose=choosers)
    def truncate_and_keep(self, choose):
        cache = choose.choice(self.caches)
        first = max(cache.starts)
        length = choose.choice([0, choose.randint(first, max(min(cache.lengths), first))])
        rest = range(max(length, first), min(cache.lengths))
        keep = sorted(choose.sample(rest, choose.randint(0, len(rest))))
        pages = cache.shape.layers * pages_written(length, len(keep))
        if response := self.unless_full(lambda: cache.try_truncate(length, keep), cache.shape, pages):
            cache.truncate(length, keep, response)
            self.changed([cache])
            self.seen["keep"] += bool(keep)

    @precondition(lambda self: len(self.caches) > 1)
    @rule(choose=choosers)
    def delete(self, choose):
        cache = self.caches.pop(choose.randrange(len(self.caches)))
        cache.delete()
        cache.assert_gone()
        self.changed([cache])

    @rule(choose=choosers)
    def expire(self, choose):
        used, ttl = self.used(), 0.05
        cache = self.pool.create(ttl_seconds=ttl, **choose.choice(SHAPES)._asdict())
        assert Step([cache], [130], [0]).send().status_code in (200, 404, 507)
        wait_until(lambda: self.is_back_at(used))
        # It may have had no page to give back. Each look restarts its idle time.
        wait_until(lambda: time.sleep(2 * ttl) or cache.try_get().status_code == 404)
        self.seen["expire"] += 1

    @invariant()
    def caches_hold_their_tokens(self):
        for cache in self.caches:
            assert_intact(cache)

    @invariant()
    def memory_is_accounted_for(self):
        sizes = [c.shape.page_bytes * pages_kept(c) for c in self.caches]
        most = min(sum(sizes) + TABLE_BYTES * len(sizes), self.budget)
        self.assert_settled(lambda: max(sizes) <= self.used() <= most)


class LastingCaches(Caches):
    """Two large caches push the others down. A 507 is deserved only by a call that passes the pool."""

    def __init__(self, lasting, seen):
        super().__init__(lasting.server, seen)
        self.lasting, self.budget, self.has_restarted = lasting, POOL_BYTES, False
        self.choose, lasting.pool = random.Random(seen.total()), self.pool
        self.ballast = [self.pool.create(30 * PAGE) for _ in range(2)]
        self.ballast_bytes = self.pool.server.metric("attnd_cache_total_bytes")

    def used(self):
        return self.pool.server.metric("attnd_cache_total_bytes") - self.ballast_bytes

    def is_back_at(self, used):
        """A snapshot keeps old pages for a moment, and `used` may have counted some."""
        return self.used() <= used

    def assert_settled(self, condition):
        wait_until(condition, 10)

    def unless_full(self, send, shape, pages):
        self.budget = POOL_BYTES
        return super().unless_full(send, shape, pages)

    @invariant()
    def memory_is_accounted_for(self):
        self.budget = math.inf
        super().memory_is_accounted_for()

    @invariant()
    def push_down_or_restart(self):
        """It is no rule, since Hypothesis may leave one out of a whole run."""
        if self.choose.random() < 0.4:
            for cache in self.choose.sample(self.ballast, self.choose.randint(1, 2)):
                Step([cache], rows=[1]).run()
            self.seen.update(cache.tier for cache in self.caches)
        if self.repeatable and not self.has_restarted and self.choose.random() < 0.3:
            self.lasting.restart()
            self.retry(self.choose)
            self.has_restarted = True
            self.seen["restart"] += 1


def run(machine, examples):
    quick = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=examples,
        stateful_step_count=30,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=quick)


def test_any_sequence_of_calls(cramped):
    seen = Counter()
    run(lambda: Caches(cramped, seen), 6)
    print(seen)
    assert all(seen[event] for event in ("append", "full", "retry", "fork", "keep", "expire"))


def test_any_sequence_of_calls_moves_and_restarts(tmp_path):
    seen = Counter()
    with Lasting(tmp_path, "--cache-bytes", POOL_BYTES, "--host-cache-bytes", POOL_BYTES // 2) as lasting:
        run(lambda: LastingCaches(lasting, seen), 4)
        assert lasting.server.metric("attnd_state_errors_total") == 0
    assert all(seen[event] for event in ("append", "retry", "fork", "host", "disk", "restart")), seen
