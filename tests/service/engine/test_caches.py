"""Caches, one call at a time: what a step computes, what each route does, and what is refused."""

import math

import pytest
import torch

from tests.service.caches import DTYPES, PAGE, TABLE_BYTES, Shape, Step, assert_intact, encode, plain
from tests.service.harness import assert_answer, assert_error, assert_near, tensors_of, wait_until

HEADS = 4  # of a step on a cache of the default shape
OLD = [300, 0, 127, 700]
NEW = {"decode": [1, 1, 1, 1], "draft": [5, 2, 3, 0], "prefill": [150, 260, 1, 70]}

FEATURES = {
    "no mask": {"mask": None},
    "causal": {"mask": "causal"},
    "no align": {"mask": {"type": "window", "left": 9, "right": 0}},
    "top left": {"mask": "t"},
    "top-left window": {"mask": "t:20,140"},
    "window": {"mask": "b:130,0"},
    "centred window": {"mask": "xb:9"},
    "sink tokens": {"mask": "b:40,0,4"},
    "sink tokens past a page": {"mask": "b:40,0,131"},
    "generic": {"mask": "g:3,200"},
    "generic with blind rows": {"mask": "g:-200,900"},
    "prefix": {"mask": {"type": "prefix", "length": [400, 2, 0, 702]}},
    "chunked": {"mask": {"type": "chunked", "size": 100}},
    "alibi": {"bias": "alibi"},
    "alibi slopes": {"mask": "b:200,0", "alibi_slopes": lambda random, b, *_: random(b, HEADS).abs() / 50},
    "elementwise": {"bias_values": lambda random, b, sq, sk: random(b, HEADS, sq, sk)},
    "bias of keys": {"bias_values": lambda random, b, sq, sk: random(sk).half()},
    "relative": {
        "bias": {"type": "relative", "max_distance": 128, "bidirectional": False},
        "bias_values": lambda random, *_: random(32, HEADS),
    },
    "softcap": {"softcap": 2.5, "scale": 0.3},
    "sink logits": {"sink_logits": lambda random, *_: random(HEADS) + 4},
    "mask values": {"mask_values": lambda random, b, sq, sk: random(b, 1, sq, sk) > 0},
    "mask values of heads": {"mask": None, "mask_values": lambda random, b, sq, sk: random(HEADS, 1, sk) > 1},
    "mask of new keys": {
        "mask": None,
        "mask_span": "new",
        "mask_values": lambda random, b, sq, sk: random(b, 1, sq, sq) > 0,
    },
    "probs": {"mask": "b:200,0,3", "return_probs": True},
    "out alone": {"return_lse": False},
    "all together": {
        "mask": "b:150,0,2",
        "bias": "alibi",
        "softcap": 4,
        "sink_logits": lambda random, *_: random(HEADS),
        "mask_span": "new",
        "mask_values": lambda random, b, sq, sk: random(sq, sq) > -1,
    },
}


def ragged_step(pool, dtype, new, feature):
    caches = [pool.create(tokens, dtype=dtype) for tokens in OLD]
    sizes = len(OLD), max(new), max(map(sum, zip(OLD, new, strict=True)))
    options = {n: v(pool.random, *sizes) if callable(v) else v for n, v in FEATURES[feature].items()}
    return Step(caches, new, **options)


@pytest.mark.parametrize("kind", NEW)
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.sampled(5)
def test_masks_and_biases(pool, feature, kind):
    ragged_step(pool, "float16", NEW[kind], feature).run()


@pytest.mark.parametrize("kind", ["draft", "prefill"])
@pytest.mark.parametrize("feature", ["causal", "all together"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_dtypes(pool, dtype, feature, kind):
    step = ragged_step(pool, dtype, NEW[kind], feature)
    step.run()
    assert_intact(*step.caches)


@pytest.mark.parametrize(
    ("layout", "v_layout"),
    [("bhsd", "bhsd"), ("bshd", "bshd"), ("sbhd", "sbhd"), ("bhsd", "bhds"), ("dshb", "bshd")],
)
def test_padding_is_never_appended(pool, layout, v_layout):
    caches = [pool.create(tokens, v_head_dim=48) for tokens in (126, 0, 20)]
    Step(caches, [4, 140, 0], layout=layout, v_layout=v_layout, padding=3).run()
    Step(caches, [1, 1, 1], layout=layout, v_layout=v_layout).run()
    Step(caches, [0, 2, 5], rows=[3, 1, 0], layout=layout, v_layout=v_layout, return_probs=True).run()
    assert_intact(*caches)


@pytest.mark.parametrize(
    ("layout", "kv_heads", "group"), [("hsd", 2, 2), ("shd", 2, 2), ("sd", 1, 1), ("ds", 1, 1), ("bsd", 1, 1)]
)
def test_layouts_that_lack_an_axis(pool, layout, kv_heads, group):
    cache = pool.create(kv_heads=kv_heads)
    for new in (130, 1):
        Step([cache], [new], layout=layout, group=group).run(q_lens=None)
    Step([cache], rows=[2], layout=layout, group=group, return_probs=True).run(q_lens=None)
    assert_intact(cache)


@pytest.mark.parametrize(
    ("kv_heads", "group", "head_dim", "v_head_dim", "dtype"),
    [
        (1, 1, 1, 1, "float32"),
        (3, 1, 7, 33, "float32"),
        (3, 5, 37, 5, "float16"),
        (1, 71, 64, 64, "float16"),
        (8, 4, 128, 128, "bfloat16"),
        (2, 3, 100, 72, "bfloat16"),
        (1, 16, 192, 128, "bfloat16"),
        (1, 2, 512, 300, "float16"),
        (2, 2, 3, 9, "float64"),
    ],
)
def test_heads_and_their_sizes(pool, kv_heads, group, head_dim, v_head_dim, dtype):
    sizes = {"kv_heads": kv_heads, "head_dim": head_dim, "v_head_dim": v_head_dim, "dtype": dtype}
    caches = [pool.create(tokens, **sizes) for tokens in (120, 0)]
    for new in ([20, 140], [1, 1], None):
        Step(caches, new, group=group).run()
    assert_intact(*caches)


@pytest.mark.parametrize("dtype", DTYPES)
def test_chunked_prefill_and_then_decoding(pool, dtype):
    cache = pool.create(dtype=dtype)
    for new in (256, 300, 1, 82, 1, 1, 520):
        Step([cache], [new], layout="bhsd").run()
    assert_intact(cache)


@pytest.mark.parametrize("mask", ["causal", "b:1023,0,4"])
def test_a_long_cache_whose_pages_lie_among_those_of_another(pool, mask):
    caches = [pool.create(kv_heads=1) for _ in range(2)]
    for _ in range(6):
        Step(caches, [2000, 300], rows=[0, 0]).run()
    Step(caches, [1, 1], group=4, mask=mask).run()


def test_attending_appends_nothing(pool):
    caches = [pool.create(tokens, v_head_dim=24) for tokens in (200, 0, 3)]
    for layout in ("thd", "bhsd"):
        Step(caches, rows=[1, 2, 7], layout=layout).run()
        Step(caches, rows=[0, 0, 0], layout=layout).run()
        Step(caches, [0, 0, 0], rows=[1, 1, 1], layout=layout).run()
    assert_intact(*caches)


def test_layers_are_apart(pool):
    cache = pool.create(layers=3)
    for layer, new in [(2, 130), (0, 5), (2, 1), (0, 1)]:
        Step([cache], [new], layer=layer).run()
    Step([cache], [1]).run(layer=None)
    Step([cache], layer=1).run()
    assert cache.lengths == [7, 0, 131]
    assert_intact(cache)


def test_json(pool):
    cache = pool.create(kv_heads=1, head_dim=2, v_head_dim=2, dtype="float32")
    first = {"q": [[1, 0]], "k": [[1, 0]], "v": [[1, 2]], "caches": [cache.id], "positions": [0]}
    second = {"q": [[0, 1]], "k": [[0, 1]], "v": [[3, 4]], "caches": [cache.id], "positions": [1]}
    assert_answer(pool.server.post(first), out=[[1, 2]])
    assert_answer(pool.server.post(second), out=[[2.3395, 3.3395]])
    assert_answer(
        pool.server.post({"q": [[0, 1]], "return_probs": True}, params={"caches": f'["{cache.id}"]'}),
        out=[[2.3395, 3.3395]],
        probs=[[0.33024, 0.66976]],
    )


# What is no longer in a cache


def append_nan(cache, tokens):
    step = Step([cache], [tokens], rows=[0])
    step.k[0][:] = step.v[0][:] = math.nan
    assert step.send().status_code == 200


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_reused_page_does_not_show_its_last_owner(small_pool, dtype):
    spoiled = small_pool.create(kv_heads=1, dtype=dtype)
    append_nan(spoiled, PAGE * int((small_pool.capacity - TABLE_BYTES) // spoiled.shape.page_bytes))
    spoiled.delete()
    # Head sizes that leave room in a page's rows, too.
    caches = [small_pool.create(kv_heads=1, head_dim=35, v_head_dim=59, dtype=dtype) for _ in range(2)]
    for new in ([1, 3], [130, 1], [1, 1]):
        Step(caches, new, mask=None).run()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("forked", [False, True])
def test_tokens_that_were_cut_off_do_not_show(pool, dtype, forked):
    cache = pool.create(140, dtype=dtype)
    append_nan(cache, 200)
    if forked:  # the page keeps its NaN, for the other cache
        cache.pool.paths.add(f"/v1/caches/{cache.try_fork().json()['id']}")
    cache.truncate(140)
    for rows in (1, 150):
        Step([cache], rows=[rows], mask=None).run()
    Step([cache], [1]).run()
    Step([cache], [90]).run()


def test_nan_in_one_cache_spoils_no_other(pool):
    caches = [pool.create(100) for _ in range(3)]
    append_nan(caches[1], 100)
    step = Step(caches, [1, 1, 1])
    clean = Step(caches[::2], [1, 1])
    clean.q, clean.k, clean.v = step.q[::2], step.k[::2], step.v[::2]
    out = tensors_of(step.send())["out"]
    assert_near(out[::2], tensors_of(clean.send(k=None, v=None))["out"].double())
    assert out.isnan().flatten(1).any(1).tolist() == [False, True, False]


# The routes


def test_a_cache_from_first_to_last(pool):
    http = pool.server.http
    fields = {"layers": 2, "kv_heads": 8, "head_dim": 128, "dtype": "bfloat16"}
    created = http.post("/v1/caches", json=fields)
    assert created.status_code == 201
    name = created.json()["id"]
    pool.paths.add(path := f"/v1/caches/{name}")
    defaults = {"v_head_dim": 128, "ttl_seconds": 600, "name": None} | plain("bfloat16", 2)
    assert created.json() == fields | defaults | {
        "id": name,
        "lengths": [0, 0],
        "bytes": 0,
        "idle_seconds": 0,
    }
    replica, secret = name.split(".")
    assert replica == created.headers["x-attnd-replica"] and len(secret) >= 16
    assert http.get(path).json() == created.json()
    assert http.delete(path).status_code == 204
    assert_error(http.get(path), 404, "cache_not_found", ids=[name])


def test_route_labels_are_templates(pool):
    cache = pool.create()
    cache.try_get(), cache.fork(), cache.truncate(0), cache.delete(), cache.assert_gone()
    (ref,) = pool.upload(q=torch.ones(1)).values()
    pool.server.http.delete(f"/v1/tensors/{ref}")
    routes = {sample.labels.get("route") for sample in pool.server.samples()}
    assert {f"/v1/caches{rest}" for rest in ("", "/{id}", "/{id}/fork", "/{id}/truncate")} <= routes
    assert "/v1/tensors/{id}" in routes
    metrics = pool.server.http.get("/metrics").text
    assert cache.id not in metrics and ref not in metrics


def test_memory_follows_the_pages(pool):
    cache = pool.create(layers=2)
    assert pool.used() < TABLE_BYTES
    for new, pages in [(1, 1), (PAGE - 1, 1), (1, 2), (3 * PAGE, 5)]:
        cache.append(new)
        assert 0 < pool.used() - pages * cache.shape.page_bytes < TABLE_BYTES
    for length, pages in [(4 * PAGE, 4), (PAGE + 1, 2), (0, 0)]:
        cache.truncate(length)
        assert pool.used() // cache.shape.page_bytes == pages


def test_a_fork_copies_no_page_until_it_writes(pool):
    cache = pool.create(10 * PAGE + 5, layers=2)
    forks = [cache.fork() for _ in range(3)]
    assert pool.used() // cache.shape.page_bytes == 22
    Step(forks[:1], [1]).run()
    assert pool.used() // cache.shape.page_bytes == 23
    cache.delete()
    assert pool.used() // cache.shape.page_bytes == 23
    assert_intact(*forks)


@pytest.mark.parametrize("tokens", [0, 100, PAGE, 2 * PAGE + 1])
@pytest.mark.parametrize("writers", [[0], [1], [0, 1], [2, 0, 1]], ids=str)
def test_forks_do_not_see_what_the_others_write(pool, tokens, writers):
    family = [pool.create(tokens)]
    family += [family[0].fork()]
    family += [family[1].fork()]
    Step([family[n] for n in writers], [3 + 60 * n for n in writers]).run()
    assert_intact(*family)
    for cache in family:
        Step([cache], [1]).run()
    assert_intact(*family)


@pytest.mark.parametrize(
    ("length", "keep"),
    [
        (0, None),
        (100, None),
        (PAGE, []),
        (290, None),
        (10**6, None),
        (0, [299]),
        (120, [120, 121, 125, 130, 131, 140, 200, 255, 256, 257, 299]),
        (PAGE, [PAGE + 1]),
        (5, list(range(6, 280))),  # every token moves onto one that moves too
    ],
    ids=lambda value: str(value)[:20],
)
@pytest.mark.parametrize("forked", [False, True])
def test_truncate(pool, length, keep, forked):
    cache = pool.create(300, layers=2)
    cache.append(10, layer=1)
    others = [cache.fork()] if forked else []
    cache.truncate(length, keep)
    assert_intact(cache, *others)
    Step([cache], [2], layer=1).run()
    assert_intact(cache, *others)


def test_truncate_leaves_a_shorter_layer_alone(pool):
    cache = pool.create(10, layers=2)
    cache.append(200, layer=1)
    cache.truncate(150)
    assert cache.lengths == [10, 150]
    assert_intact(cache)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_draft_tree_equals_decoding_its_accepted_path(pool, dtype):
    parents, path, start = [None, 0, 0, 1, 2, 2, 4, 5, 7, 3], [0, 2, 5, 7, 8], PAGE - 3
    tree = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in list(enumerate(parents))[1:]:
        tree[node] |= tree[parent]
    drafting = pool.create(start, layers=2, dtype=dtype)
    plodding = drafting.fork()

    for layer in range(2):
        draft = Step([drafting], [len(parents)], layer=layer, mask=None, mask_values=tree, mask_span="new")
        at_once = draft.run()["out"]
        for node in path:
            step = Step([plodding], [1], layer=layer)
            step.q, step.k, step.v = ([part[0][[node]]] for part in (draft.q, draft.k, draft.v))
            assert_near(at_once[[node]], step.run()["out"].double())
    drafting.truncate(start, [start + node for node in path])

    assert_intact(drafting, plodding)
    for layer in range(2):
        step = Step([drafting], [1], layer=layer)
        assert step.send().content == step.send(caches=[plodding.id]).content


def test_only_an_idle_cache_expires(pool):
    busy = pool.create(ttl_seconds=2)
    assert busy.try_get().json()["ttl_seconds"] == 2
    busy.append(PAGE)
    alone = pool.used()
    idle = busy.fork()
    idle.append(1)
    wait_until(lambda: busy.assert_described(busy.try_get()) or pool.used() == alone)
    idle.assert_gone()
    assert_intact(busy)


# Retries


def test_a_repeat_changes_nothing_and_is_answered_afresh(pool):
    caches = [pool.create(tokens, layers=2) for tokens in (127, 0)]
    step = Step(caches, [2, 130])
    first = step.send(positions=[127, 0])
    step.accept(first)
    Step(caches, [1, 1], layer=1).run(positions=[127, 0])
    Step(caches).run()
    assert step.send(positions=[127, 0]).content == first.content
    step.q, step.options["mask"] = [-q for q in step.q], "b:3,0"
    step.check(step.send(positions=[127, 0]))
    assert_intact(*caches)


def test_without_positions_the_same_tokens_go_in_twice(pool):
    step = Step([pool.create()], [2])
    step.run(), step.run()
    assert_intact(*step.caches)


@pytest.mark.parametrize("positions", [[9, 200], [10, 201], [200, 10], [0, 0], [10, 2**40]], ids=str)
def test_wrong_positions_get_the_true_lengths(pool, positions):
    caches = [pool.create(layers=2) for _ in range(2)]
    Step(caches, [10, 200], layer=1).run()
    for new in ([1, 1], None):
        response = Step(caches, new, layer=1).send(positions=positions)
        assert_error(response, 409, "position_mismatch", lengths=[10, 200])
    Step(caches, layer=1).run(positions=[10, 200])
    assert_intact(*caches)


@pytest.mark.parametrize("part", ["k", "v"])
def test_a_repeat_with_one_other_bit_is_refused(pool, part):
    caches = [pool.create(127), pool.create(127)]
    step = Step(caches, [3, 140])
    step.run(positions=[127, 127])
    getattr(step, part)[1].view(torch.int16)[-1, -1, -1] ^= 1
    assert_error(step.send(positions=[127, 127]), 409, "position_mismatch", lengths=[130, 267])
    assert_intact(*caches)


def test_a_long_repeat_is_compared_to_its_last_token(pool):
    cache = pool.create(kv_heads=8, head_dim=128, v_head_dim=128)
    step = Step([cache], [6000], rows=[0])
    step.run(positions=[0])
    step.check(step.send(positions=[0]))
    step.v[0][-1, -1, -1] += 1
    assert_error(step.send(positions=[0]), 409, "position_mismatch", lengths=[6000])


def test_a_repeat_is_of_bytes_so_nan_equals_nan(pool):
    step = Step([pool.create()], [2])
    step.k[0][0, 0, :2] = torch.tensor([math.nan, 0.0])
    assert [step.send(positions=[0]).status_code for _ in range(2)] == [200, 200]
    step.k[0][0, 0, 1] = -0.0
    assert_error(step.send(positions=[0]), 409, "position_mismatch", lengths=[2])


def test_only_the_whole_of_the_last_append_repeats(pool):
    cache, fresh = pool.create(5), pool.create(5)

    def assert_refused(caches, positions, **changes):
        response = step.send(caches=[each.id for each in caches], positions=positions, **changes)
        assert_error(response, 409, "position_mismatch", lengths=[each.lengths[0] for each in caches])
        assert_intact(*caches)

    step = Step([cache], [4])
    step.run()
    (q,), (k,), (v,) = step.q, step.k, step.v
    assert_refused([cache], [5], kv_lens=[2], k=k[:2], v=v[:2])
    assert_refused([cache], [7], kv_lens=[2], k=k[2:], v=v[2:])
    twice = {"q": torch.cat([q, q]), "k": torch.cat([k, k]), "v": torch.cat([v, v])}
    assert_refused([cache, fresh], [5, 5], q_lens=[4, 4], **twice)
    assert_refused([cache.fork()], [5])
    cache.append(1)
    assert_refused([cache], [5])
    cache.truncate(7)
    assert_refused([cache], [5])
    cache.truncate(5)
    step.run(positions=[5])
    assert_intact(cache)


# Refusals


def test_missing_caches_are_listed(pool):
    first, alive, second = (pool.create(3) for _ in range(3))
    first.delete(), second.delete()
    response = Step([first, alive, second], [1, 1, 1]).send()
    assert_error(response, 404, "cache_not_found", ids=[first.id, second.id])
    for response in (first.try_get(), first.try_fork(), first.try_truncate(0), first.try_delete()):
        assert_error(response, 404, "cache_not_found", ids=[first.id])
    assert_intact(alive)


def test_the_cache_of_another_replica(pool, small_pool):
    ours, theirs = pool.create(3), small_pool.create(3)
    http = pool.server.http
    for response in (
        Step([ours, theirs], [1, 1]).send(),
        http.get(theirs.path),
        http.delete(theirs.path),
        http.post(f"{theirs.path}/fork"),
        http.post(f"{theirs.path}/truncate", json={"length": 0}),
    ):
        assert_error(response, 421, "wrong_replica", "cramped")
    assert_intact(ours)
    assert_intact(theirs)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("layers", 0),
        ("kv_heads", 0),
        ("kv_heads", None),
        ("head_dim", 513),
        ("head_dim", 1.5),
        ("v_head_dim", 0),
        ("dtype", "int8"),
        ("ttl_seconds", -1),
        ("ttl_seconds", "long"),
        ("kv_head", 2),
    ],
)
def test_bad_descriptions(pool, name, value):
    assert_error(pool.try_create(Shape(), **{name: value}), 422, "invalid_request", name)


def test_too_many_layers(pool):
    assert pool.create(layers=1024).lengths == [0] * 1024
    response = pool.try_create(Shape(layers=1025))
    assert response.status_code in (413, 422) and "1024" in response.text.replace(",", "")


@pytest.mark.parametrize(
    ("length", "keep", "name"),
    [
        (-1, None, "length"),
        (None, None, "length"),
        (5, [4], "keep"),
        (5, [7, 6], "keep"),
        (5, [6, 6], "keep"),
        (5, [6, 10], "keep"),  # only one layer holds it
        (5, [2**70], "keep"),
    ],
    ids=str,
)
def test_bad_truncations(pool, length, keep, name):
    cache = pool.create(10, layers=2)
    cache.append(5)
    assert_error(cache.try_truncate(length, keep), 422, "invalid_request", name)
    assert_intact(cache)


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("changes", "fragment"),
    [
        ({name: half(2, 2, 64).float() for name in "qkv"}, "float16"),
        ({"q": half(2, 4, 32), "k": half(2, 2, 32)}, "head_dim"),
        ({"v": half(2, 2, 32)}, "v_head_dim"),
        ({"k": half(2, 1, 64), "v": half(2, 1, 64)}, "kv_heads"),
        ({"q": half(2, 3, 64), "k": None, "v": None}, "kv_heads"),
        ({"q": None}, "q"),
        ({"v": None}, "v"),
        ({"layer": 1}, "layer"),
        ({"layer": -1}, "layer"),
        ({"positions": [3]}, "positions"),
        ({"positions": [3, -1]}, "positions"),
        ({"q_lens": [2]}, "caches"),
        ({"caches": [1, 2]}, "caches"),
        ({"caches": None, "layer": None, "positions": [0, 0]}, "positions"),
        ({"caches": None, "layer": 1}, "layer"),
        ({"mask_span": "new"}, "mask_span"),
        ({"mask_span": "old", "mask_values": torch.ones(1, 1).bool()}, "mask_span"),
        ({"mask_span": "new", "mask_values": torch.ones(1, 4).bool()}, "mask_values"),
        ({"mask_values": torch.ones(1, 3).bool()}, "mask_values"),  # the length before the append
        ({"bias_values": half(1, 5)}, "bias_values"),
        ({"mask": "b:1"}, "invalid mask value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_bad_steps_change_nothing(pool, changes, fragment):
    caches = [pool.create(3), pool.create()]
    assert_error(Step(caches, [1, 1]).send(**changes), 422, "invalid_request", fragment)
    assert_intact(*caches)


def test_caches_that_cannot_share_a_step(pool):
    cache = pool.create(3)
    assert_error(Step([cache, cache], [1, 1]).send(), 422, "invalid_request", "caches")
    for sizes in ({"dtype": "bfloat16"}, {"kv_heads": 1}, {"head_dim": 63}, {"v_head_dim": 63}):
        other = pool.create(2, **sizes)
        for new in ([1, 1], None):
            assert_error(Step([cache, other], new).send(), 422, "invalid_request")
        assert_intact(cache, other)


def fill(pool, pages_left):
    """A cache of the default shape that leaves room for so many of its pages."""
    cache = pool.create()
    cache.append(PAGE * int((pool.capacity - pool.used() - TABLE_BYTES) // Shape().page_bytes - pages_left))
    return cache


def test_a_full_pool_changes_nothing(small_pool):
    caches = [small_pool.create(tokens) for tokens in (10, PAGE, PAGE)]
    big = fill(small_pool, pages_left=1)
    used = small_pool.used()
    step = Step(caches, [1, 1, 1])
    for response in (step.send(), Step(caches[:1], [2 * PAGE]).send(), Step(caches[:1], [3000], [0]).send()):
        assert_error(response, 507, "cache_full")
        assert small_pool.used() == used
    assert_intact(big, *caches)
    big.truncate(big.lengths[0] - PAGE)
    step.run(positions=[10, PAGE, PAGE])
    step.check(step.send(positions=[10, PAGE, PAGE]))  # a repeat needs no room
    assert_intact(big, *caches)


def test_a_full_pool_can_fork_but_not_copy(small_pool):
    cache = small_pool.create(10)
    fill(small_pool, pages_left=0)
    fork = cache.fork()
    assert_error(Step([fork], [1]).send(), 507, "cache_full")
    assert_error(fork.try_truncate(2, [5]), 507, "cache_full")
    assert_intact(cache, fork)
    fork.truncate(5)
    cache.delete()
    Step([fork], [1]).run()
    assert_intact(fork)


def test_scattered_small_pages_make_room_for_a_large_one(small_pool):
    caches = [small_pool.create(100, kv_heads=1) for _ in range(30)]  # of 32 that the pool could hold
    for cache in caches[::2]:
        cache.delete()
    large = small_pool.create(200, kv_heads=7)
    assert_intact(large, *caches[1::2])


def test_work_counts_the_cached_keys(small_pool):
    cache = small_pool.create(3000, kv_heads=1)
    step = Step([cache], [100], group=32)  # 2.5e9 flops, of which the new keys are 4e7
    assert_error(step.send(), 413, "too_large", "max-flops")
    assert_intact(cache)
    assert step.send(mask="b:100,0").status_code == 200


def test_the_answer_is_limited_by_its_true_size(small_pool):
    cache = small_pool.create(3000, kv_heads=1)
    assert_error(Step([cache], [100], group=4, return_probs=True).send(), 413, "too_large")
    assert_intact(cache)
    wide = small_pool.create(1, kv_heads=1, head_dim=1, v_head_dim=512)
    response = small_pool.server.post(encode(q=half(5000, 1), caches=[wide.id]))
    assert_error(response, 413, "too_large")
