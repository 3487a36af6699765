"""Random sequences of calls on a small pool, held to plain tensors of tokens.

The shapes have pages of three sizes, so that the free memory gets scattered and the pool must compact it.
"""

import math
import time
from collections import Counter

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

SHAPES = [Shape(2, 2, 64, 64, "float16"), Shape(1, 1, 20, 9, "float32"), Shape(2, 5, 37, 64, "bfloat16")]
MAX_CACHES = 7
COUNTS = [1, 130, 0, 127, 2, 300, 128, 60]

# Hypothesis favours a few rules and the simplest values in each run, which would seldom fill the pool.
choosers = st.randoms(use_true_random=True)


def pages_written(start, count):
    return math.ceil((start + count) / PAGE) - start // PAGE if count else 0


class Caches(RuleBasedStateMachine):
    def __init__(self, server, seen):
        super().__init__()
        self.pool, self.seen = Pool(server), seen
        self.caches = []
        self.repeatable = []  # steps that are still the last append of all their caches, with their positions

    def teardown(self):
        self.pool.__exit__()
        assert self.pool.server.metric("attnd_cache_bytes") == 0

    def unless_full(self, send, shape, pages):
        """The answer to a call that writes so many pages, or None after a 507, which must be deserved."""
        used, response = self.pool.used(), send()
        if response.status_code != 507:
            return response
        assert_error(response, 507, "cache_full")
        assert used + pages * shape.page_bytes + TABLE_BYTES > self.pool.capacity
        assert self.pool.used() == used
        self.seen["full"] += 1
        return None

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
        cache.truncate(choose.choice([PAGE, choose.randint(0, max(cache.lengths) + 1)]))
        self.changed([cache])

    @rule(choose=choosers)
    def truncate_and_keep(self, choose):
        cache = choose.choice(self.caches)
        length = choose.randint(0, min(cache.lengths))
        rest = range(length, min(cache.lengths))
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
        used, ttl = self.pool.used(), 0.05
        cache = self.pool.create(ttl_seconds=ttl, **choose.choice(SHAPES)._asdict())
        assert Step([cache], [130], [0]).send().status_code in (200, 404, 507)
        wait_until(lambda: self.pool.used() == used)
        # It may have had no page to give back. Each look restarts its idle time.
        wait_until(lambda: time.sleep(2 * ttl) or cache.try_get().status_code == 404)
        self.seen["expire"] += 1

    @invariant()
    def caches_hold_their_tokens(self):
        assert_intact(*self.caches)

    @invariant()
    def memory_is_accounted_for(self):
        sizes = [c.shape.page_bytes * sum(pages_written(0, n) for n in c.lengths) for c in self.caches]
        most = min(sum(sizes) + TABLE_BYTES * len(sizes), self.pool.capacity)
        assert max(sizes) <= self.pool.used() <= most


def test_any_sequence_of_calls(cramped):
    seen = Counter()
    quick = settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=6,
        stateful_step_count=30,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: Caches(cramped, seen), settings=quick)
    print(seen)
    assert all(seen[event] for event in ("append", "full", "retry", "fork", "keep", "expire"))
