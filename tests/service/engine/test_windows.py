"""Caches whose layers keep only their sink tokens and a window."""

import pytest
import torch

from tests.service.caches import PAGE, TABLE_BYTES, Cache, Shape, Step, assert_intact
from tests.service.harness import assert_error, tensors_of

SMALL = {"kv_heads": 1, "head_dim": 16, "v_head_dim": 8}


def streamed(pool, tokens, chunk=100, **fields):
    cache = pool.create(**SMALL | fields)
    for done in range(0, tokens, chunk):
        for layer in range(cache.shape.layers):
            cache.append(min(chunk, tokens - done), layer)
    return cache


@pytest.mark.parametrize(("window", "sinks"), [(0, 0), (5, 0), (5, 4), (200, 128), (128, 130)])
def test_steps_see_the_window_and_the_sinks_at_their_true_positions(pool, window, sinks):
    cache = pool.create(window=window, sink_tokens=sinks, **SMALL)
    for count in 1, 126, 1, 1, 300, 1, 82, 1, 1, 128, 3:
        Step([cache], [count], [min(count, 5)], bias="alibi").run()
    assert cache.starts == [642 - window]
    assert_intact(cache)


def test_an_endless_stream_holds_constant_memory_in_a_pool_that_it_passes_many_times(small_pool):
    cache, sizes = small_pool.create(window=256, sink_tokens=4), set()
    for _ in range(40):
        Step([cache], [2 * PAGE], [1]).run()
        sizes.add((small_pool.used(), cache.try_get().json()["bytes"]))
    assert 80 * cache.shape.page_bytes > 4 * small_pool.capacity
    assert len(sizes) == 3 and max(sizes)[0] == 5 * cache.shape.page_bytes + 256 + 5 * 4
    assert_intact(cache)


def test_each_layer_has_its_own_window(pool):
    cache = streamed(pool, 600, layers=3, window=(10, None, 300))
    assert cache.starts == [490, 0, 200]
    assert pool.used() // cache.shape.page_bytes == 2 + 5 + 4
    for layer in range(3):
        Step([cache], [1], layer=layer).run()
    assert_intact(cache)


def test_caches_with_other_windows_share_a_request(pool):
    caches = [
        streamed(pool, n, window=window) for n, window in ((700, 20), (30, 20), (400, 150), (200, None))
    ]
    Step(caches, [1, 2, 3, 1]).run()


def last(count, keys):
    return (torch.arange(keys) >= keys - count)[None]


@pytest.mark.parametrize(
    ("masks", "is_hidden"),
    [
        ({"mask": "causal"}, False),
        ({"mask": None}, False),
        ({"mask": "b:20,0"}, True),
        ({"mask": "b:21,0"}, False),
        (
            {"mask": {"type": "window", "left": 3, "right": 0, "sink_tokens": 2, "align": "bottom_right"}},
            True,
        ),
        (
            {"mask": {"type": "window", "left": 3, "right": 0, "sink_tokens": 3, "align": "bottom_right"}},
            False,
        ),
        ({"mask": {"type": "chunked", "size": 16, "align": "bottom_right"}}, True),
        ({"mask": {"type": "chunked", "size": 128, "align": "bottom_right"}}, False),
        ({"mask": None, "mask_values": last(21, 501)}, True),
        ({"mask": None, "mask_values": last(22, 501)}, False),
        ({"mask": "b:30,0", "mask_values": ~last(31, 501) | last(5, 501)}, True),
        ({"mask": None, "key_ranges": torch.tensor([[[0, 2], [480, 600]]])}, True),
        ({"mask": None, "key_ranges": torch.tensor([[[0, 3], [480, 600]]])}, False),
    ],
)
def test_masks_that_together_show_a_dropped_token_are_refused(pool, masks, is_hidden):
    cache = streamed(pool, 500, chunk=250, window=20, sink_tokens=2)
    step = Step([cache], [1], **masks)
    if is_hidden:
        step.run()
    else:
        assert_error(step.send(), 422, "invalid_request", "from 2 to 479", "window of 20")
    assert_intact(cache)


def test_a_retry_a_fork_and_a_draft_work_as_on_any_cache(pool):
    cache = streamed(pool, 380, window=8, sink_tokens=1)
    step = Step([cache], [5], mask="b:4,0")
    first = step.accept(step.send(positions=[380]))
    assert torch.equal(tensors_of(step.send(positions=[380]))["out"], first["out"])

    fork = cache.fork()
    Step([fork], [200], [1]).run()
    Step([fork], [1]).run()
    Step([cache], [6], mask="b:4,0").run()
    cache.truncate(385, [387, 390])
    Step([cache], [1], mask="b:4,0").run()
    assert (cache.starts, fork.starts) == ([379], [577])
    assert_intact(cache, fork)


def test_a_truncate_may_not_end_among_the_dropped_tokens(pool):
    cache = streamed(pool, 600, window=50, sink_tokens=3)
    assert_error(cache.try_truncate(449), 422, "invalid_request", "length is 449", "from 3 to 449")
    assert_error(cache.try_truncate(4), 422, "invalid_request", "length is 4", "window")
    assert_error(cache.try_truncate(1, [2, 449]), 422, "invalid_request", "keep holds 449", "window")
    cache.truncate(450)
    assert_error(Step([cache], [1]).send(), 422, "invalid_request", "window of 50")
    assert_intact(cache)

    fork = streamed(pool, 600, window=50, sink_tokens=3).fork()
    fork.truncate(2, list(range(450, 600)))
    cache.truncate(3)
    assert cache.starts == fork.starts == [0]
    Step([cache, fork], [300, 1], [1, 1]).run()
    assert_intact(cache, fork)


def test_an_import_has_the_same_window_and_no_stray_bits(small_pool):
    cache = streamed(small_pool, 700, layers=2, window=(30, None), sink_tokens=5)
    file = cache.http.get(f"{cache.path}/export").content
    cache.delete()
    spoiled = small_pool.create(**SMALL)
    step = Step([spoiled], [30 * PAGE], [0])
    step.k[0].fill_(torch.nan), step.v[0].fill_(torch.nan)
    assert step.send().status_code == 200
    spoiled.delete()

    twin = Cache(small_pool, cache.shape, cache.http.post("/v1/caches/import", content=file))
    twin.k, twin.v, twin.starts = cache.k, cache.v, cache.starts
    assert twin.http.get(f"{twin.path}/export").content == file
    assert small_pool.used() < (3 + 6) * twin.shape.page_bytes + TABLE_BYTES
    Step([twin], [1]).run()
    Step([twin], [1], mask=None, mask_values=last(9, 702)).run()


@pytest.mark.parametrize(
    ("fields", "fragment"),
    [
        ({"window": -1}, "window is -1"),
        ({"window": "8"}, "window is"),
        ({"window": [8, 8.5]}, "window is"),
        ({"window": [8]}, "window lists 1 counts, but must list 2"),
        ({"window": 2**30 + 1}, "window is"),
        ({"window": 8, "sink_tokens": -1}, "sink_tokens is -1"),
        ({"sink_tokens": 4}, "no layer has a window"),
        ({"window": [None, None], "sink_tokens": 4}, "no layer has a window"),
    ],
)
def test_a_bad_window_is_named(pool, fields, fragment):
    assert_error(pool.try_create(Shape(layers=2), **fields), 422, "invalid_request", fragment)
