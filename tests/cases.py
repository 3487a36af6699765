"""Requests with exact answers, from faults reported against other attention libraries.

Everything here is JSON-serialisable, and answers are good to 1e-4 in float32. In most, q is 0 and v[j]
is j, so that `out` is the mean visible key and `lse` is the log of the number of visible keys.
"""

from math import exp, log

HIDDEN = "-Infinity"


def column(values):
    return [[value] for value in values]


def zeros(length):
    return column([0] * length)


def uniform(sq, sk, **options):
    """A request whose scores are all 0, and whose values are the keys' indices."""
    return {"q": zeros(sq), "k": zeros(sk), "v": column(range(sk)), **options}


def case(name, request, out, **others):
    return {"name": name, "request": request, "answer": {"out": out, **others}}


def seeing(name, request, *rows):
    """A `uniform` case, stated by the keys that each row sees."""
    out = column(sum(keys) / len(keys) if keys else 0.0 for keys in rows)
    if request.get("return_lse"):
        return case(name, request, out, lse=[log(len(keys)) if keys else HIDDEN for keys in rows])
    return case(name, request, out)


def alibi_weights(slope, position):
    return [exp(-slope * abs(position - key)) for key in range(4)]


def mean_key(weights):
    return sum(key * weight for key, weight in enumerate(weights)) / sum(weights)


def weighted(name, request, weights):
    """A `uniform` case of one row, stated by each key's weight."""
    return case(name, request, [[mean_key(weights)]], lse=[log(sum(weights))])


def band(rows, keys, left, right):
    return [range(max(i - left, 0), min(i + right + 1, keys)) for i in range(rows)]


EYE = [[1, 0], [0, 1]]
SECOND = 1 / (1 + exp(-(0.5**0.5)))  # the weight that the example's second row gives its own key

ATTENTION = [
    case(
        "two tokens, causal",
        {"q": EYE, "k": EYE, "v": [[1, 2], [3, 4]], "mask": "causal"},
        [[1.0, 2.0], [1 + 2 * SECOND, 2 + 2 * SECOND]],
    ),
    seeing("lse is a natural log", uniform(1, 8, return_lse=True), range(8)),
    seeing("a last tile of one key", uniform(1, 65), range(65)),
    seeing("top-left, few rows", uniform(2, 5, mask="t"), [0], [0, 1]),
    seeing("bottom-right, few rows", uniform(2, 5, mask="b"), range(4), range(5)),
    seeing(
        "bottom-right, few keys: empty rows", uniform(5, 2, mask=2, return_lse=True), [], [], [], [0], [0, 1]
    ),
    seeing(
        "a row hidden by mask_values",
        uniform(6, 10, mask="t", mask_values=column([True] * 5 + [False])),
        *band(5, 10, 5, 0),
        [],
    ),
    case(
        "a row hidden by its bias",
        uniform(2, 2, bias_values=[[0, 0], [HIDDEN, HIDDEN]], return_lse=True, return_probs=True),
        [[0.5], [0.0]],
        lse=[log(2), HIDDEN],
        probs=[[0.5, 0.5], [0.0, 0.0]],
    ),
    seeing(
        "a narrow band whose first tiles are empty", uniform(640, 640, mask="t:9,0"), *band(640, 640, 9, 0)
    ),
    seeing(
        "first tiles hidden by the bias",
        uniform(1, 640, bias_values=[HIDDEN] * 630 + [0] * 10),
        range(630, 640),
    ),
    seeing("a left side of 3 shows four keys", uniform(8, 8, mask="t:3,0"), *band(8, 8, 3, 0)),
    seeing(
        "a right side is not ignored",
        uniform(8, 8, mask={"type": "window", "left": 1, "right": 1}),
        *band(8, 8, 1, 1),
    ),
    seeing("xt with an even width leans left", uniform(6, 6, mask="xt:4"), *band(6, 6, 2, 1)),
    seeing("xb", uniform(2, 6, mask="xb:3"), [3, 4, 5], [4, 5]),
    seeing("generic", uniform(4, 6, mask="g:2,3"), *band(4, 6, 1, 2)),
    seeing("canonical form, other case, spaces", uniform(2, 4, mask=" B( 1 : 0 ) "), [1, 2], [2, 3]),
    seeing(
        "sink tokens",
        uniform(6, 6, mask="t:1,0,2", return_lse=True),
        *band(4, 6, 3, 0),
        [0, 1, 3, 4],
        [0, 1, 4, 5],
    ),
    seeing("prefix", uniform(5, 5, mask={"type": "prefix", "length": 3}), *map(range, (3, 3, 3, 4, 5))),
    seeing(
        "chunked, bottom-right",
        uniform(3, 6, mask={"type": "chunked", "size": 4, "align": "bottom_right"}),
        range(4),
        [4],
        [4, 5],
    ),
    weighted(
        "ALiBi is anchored at the last key",
        uniform(1, 4, bias="a", alibi_slopes=[0.5], return_lse=True),
        alibi_weights(0.5, position=3),
    ),
    weighted(
        "ALiBi follows a top-left mask",
        uniform(1, 4, mask="t:-1,-1", alibi_slopes=[0.5], return_lse=True),
        alibi_weights(0.5, position=0),
    ),
    case(
        "ALiBi's default slopes, six heads over two",
        {
            "q": [zeros(1)] * 6,
            "k": [zeros(4)] * 2,
            "v": [column(range(4))] * 2,
            "bias": "alibi",
            "layout": "hsd",
        },
        [[[mean_key(alibi_weights(1 / n, position=3))]] for n in (4, 16, 64, 256, 2, 8)],
    ),
    case(
        "softcap comes before the bias",
        uniform(1, 2, softcap=1, bias_values=[0, 3]),
        [[mean_key([1, exp(3)])]],
    ),
    case(
        "a sink logit counts once",
        uniform(1, 4, v=column([1] * 4), sink_logits=[0], return_lse=True),
        [[4 / 5]],
        lse=[log(5)],
    ),
    case(
        "an empty row with a sink logit",
        uniform(2, 1, mask="b", sink_logits=[1.5], return_lse=True),
        [[0.0], [0.0]],
        lse=[1.5, log(1 + exp(1.5))],
    ),
    seeing(
        "very negative scores are still seen", uniform(1, 4, q=[[200] * 64], k=[[-200] * 64] * 4), range(4)
    ),
    seeing(
        "NaN in padding stays there",
        uniform(1, 16, k=column([0] * 13 + ["NaN"] * 3), v=column([*range(13)] + ["NaN"] * 3), kv_lens=[13]),
        range(13),
    ),
    case(
        "each sequence has its own alignment",
        {name: [rows] * 2 for name, rows in uniform(2, 4).items()}
        | {"layout": "bsd", "q_lens": [2, 1], "kv_lens": [4, 2], "mask": "b", "return_lse": True},
        [[[1.0], [1.5]], [[0.5], [0.0]]],
        lse=[[log(3), log(4)], [log(2), HIDDEN]],
    ),
    case(
        "packed sequences do not see each other",
        {name: column(rows) for name, rows in uniform(5, 5).items()}
        | {"layout": "thd", "q_lens": [2, 3], "mask": "causal"},
        column(column([0.0, 0.5, 2.0, 2.5, 3.0])),
    ),
    case(
        "query heads share key heads in runs",
        {"layout": "hsd", "q": column(zeros(4)), "k": column(zeros(2)), "v": column(column([1, 2]))},
        column(column([1.0, 1.0, 2.0, 2.0])),
    ),
    case(
        "a bias for each head",
        {name: [[rows] * 2] for name, rows in uniform(1, 2).items()}
        | {"bias": "e:1", "bias_values": [[[[0, log(3)]], [[log(3), 0]]]]},
        [[[[0.75]], [[0.25]]]],
    ),
    seeing(
        "ranges that overlap, are empty or reach past the keys",
        uniform(
            3, 8, key_ranges=[[[1, 4], [2, 6]], [[5, 5], [7, 2]], [[-9, 1], [6, 2**40]]], return_lse=True
        ),
        range(1, 6),
        [],
        [0, 6, 7],
    ),
    seeing(
        "left padding as one range, under a causal mask",
        uniform(4, 4, mask="causal", key_ranges=[[[2, 4]]]),
        [],
        [],
        [2],
        [2, 3],
    ),
    case(
        "a range for each key head",
        {"layout": "hsd", "q": [zeros(1)] * 4, "k": [zeros(4)] * 2, "v": [column(range(4))] * 2}
        | {"key_ranges": [[[[0, 2]]], [[[3, 4]]]]},
        column(column([0.5, 0.5, 3.0, 3.0])),
    ),
    case(
        "packed sequences each count their keys from 0",
        {name: column(rows) for name, rows in uniform(5, 5).items()}
        | {"layout": "thd", "q_lens": [2, 3], "key_ranges": [[[1, 3]]]},
        column(column([1.0, 1.0, 3.5, 3.5, 3.5])),
    ),
    seeing(
        "blocks whose last row and column are short",
        uniform(3, 7, block_mask=[[True, False, True], [False, True, False]], block_size=[2, 3]),
        [0, 1, 2, 6],
        [0, 1, 2, 6],
        [3, 4, 5],
    ),
    seeing(
        "a block on the diagonal is still causal",
        uniform(4, 4, mask="causal", block_mask=[[1, 0], [0, 1]], block_size=2),
        [0],
        [0, 1],
        [2],
        [2, 3],
    ),
    seeing(
        "a key listed twice counts twice, and padding never",
        uniform(2, 6, key_indices=[[5, -1, 1, 5], [6, -7, 2**40, -1]], return_lse=True),
        [1, 5, 5],
        [],
    ),
    case(
        "the probs of a key listed twice is the sum",
        uniform(1, 3, key_indices=[[2, 0, 2, 2]], return_probs=True),
        [[1.5]],
        probs=[[0.25, 0.0, 0.75]],
    ),
    seeing(
        "a tree's window counts depths, not nodes",
        uniform(3, 6, mask="b:2,0", token_positions=[3, 4, 4])
        | {"mask_values": [[1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 1]]},
        [1, 2, 3],
        [2, 3, 4],
        [2, 3, 5],
    ),
    weighted(
        "ALiBi compares positions",
        uniform(1, 4, alibi_slopes=[0.5], token_positions=[7, 5], return_lse=True),
        [exp(-0.5 * distance) for distance in (5, 4, 2, 0)],
    ),
    case(
        "v is the start of k",
        {"q": [[0, log(3)]], "k": [[4, 0], [8, 1]], "v_from_k": 1, "scale": 1},
        [[7.0]],
    ),
]


def drawn(mask, canonical, y, x, picture):
    rows = picture.split()
    answer = {"mask": canonical, "y": y, "x": x, "area": picture.count("#"), "picture": rows}
    return {"query": {"mask": mask, "sq": len(rows), "sk": len(rows[0])}, "answer": answer}


def spelled(bias, canonical):
    return {"query": {"bias": bias, "sq": 1, "sk": 1}, "answer": {"bias": canonical}}


MILLION = 10**6

# An answer lists only the fields to compare.
EXPLAIN = [
    drawn("0", "n", 3, 4, "#### #### ####"),
    drawn("1", "t(-1:0)", 3, 1, "#.... ##... ###.."),
    drawn("2", "b(-1:0)", 3, 3, "###.. ####. #####"),
    drawn("b", "b(-1:0)", 5, -2, ".. .. .. #. ##"),
    drawn("b:1,0", "b(1:0)", 0, 3, ".##. ..##"),
    drawn("t:2,1", "t(2:1)", 3, 2, "##... ###.. ####. .#### ..###"),
    drawn("xt:4", "t(2:1)", 3, 2, "##.... ###... ####.. .####. ..#### ...###"),
    drawn("xb:0", "b(-1:0)", 2, 2, "##. ###"),
    drawn("g:2,3", "g(2:3)", 2, 3, "###... ####.. .####. ..####"),
    {
        "query": {"mask": "t", "sq": MILLION, "sk": MILLION},
        "answer": {"mask": "t(-1:0)", "y": MILLION, "x": 1, "area": MILLION * (MILLION + 1) // 2},
    },
    spelled("0", "n"),
    spelled("1", "e"),
    spelled("elementwise:0", "e"),
    spelled("e:2", "e[2]"),
    spelled("2", "alibi"),
    spelled("a:1", "alibi[1]"),
    spelled("alibi[1]", "alibi[1]"),
]


def refused(name, request, *words):
    return {"name": name, "request": request, "status": 422, "error_contains": list(words)}


REFUSED = [
    *(
        refused(f"mask {mask}", uniform(2, 2, mask=mask), f"invalid mask value: {mask}")
        for mask in ("3", "t:4", "z:1,2", "t:1,2x", "xt:")
    ),
    *(
        refused(f"bias {bias}", uniform(2, 2, bias=bias), f"invalid bias {fault}: {bias}")
        for bias, fault in (("e:3", "rank"), ("a:2", "rank"), ("rope", "value"))
    ),
    refused("causal with unequal lengths", uniform(2, 3, mask="causal"), "top_left", "bottom_right"),
    refused("PyTorch's name for an option", uniform(2, 2, is_causal=True), "is_causal", "mask"),
    refused("a float mask", uniform(1, 2, mask_values=[0.0, HIDDEN]), "bias_values"),
    refused("a bias with no values", uniform(1, 2, bias="e"), "bias_values"),
    refused("a tensor that would go unused", uniform(1, 2, bias="alibi", bias_values=[0, 1]), "bias_values"),
    refused("three axes with no layout", {name: [zeros(1)] for name in "qkv"}, "layout"),
    refused(
        "heads that do not divide",
        {"q": column(zeros(3)), "k": column(zeros(2)), "v": column(zeros(2)), "layout": "hsd"},
        "head",
    ),
    refused("a length past the tensor", uniform(1, 2, kv_lens=[3]), "kv_lens"),
    refused("ranges of floats", uniform(1, 2, key_ranges=[[[0.5, 1.5]]]), "key_ranges", "integers"),
    refused("a range with no axis of ranges", uniform(2, 2, key_ranges=[[0, 1], [0, 2]]), "key_ranges"),
    refused("five ranges", uniform(1, 2, key_ranges=[[[0, 1]] * 5]), "key_ranges", "1 to 4"),
    refused("ranges for other rows", uniform(3, 2, key_ranges=[[[0, 1]]] * 2), "key_ranges", "3 or 1"),
    refused("ranges for heads that are not there", uniform(1, 2, key_ranges=[[[[0, 1]]]]), "leading axes"),
    refused("blocks of no size", uniform(2, 2, block_mask=[[True]]), "block_size is missing"),
    refused("a size of no blocks", uniform(2, 2, block_size=2), "block_size", "block_mask"),
    refused("a block size of 0", uniform(2, 2, block_mask=[[True]], block_size=[2, 0]), "block_size"),
    refused(
        "blocks of another size", uniform(4, 4, block_mask=[[True]], block_size=2), "block_mask", "[2, 2]"
    ),
    refused("a block that is not 0 or 1", uniform(2, 2, block_mask=[[2]], block_size=2), "block_mask"),
    refused("a mask as indices", uniform(1, 2, key_indices=[[True, False]]), "key_indices", "integers"),
    refused(
        "FlashMLA's three axes of indices",
        {name: [[rows]] for name, rows in uniform(1, 2).items()} | {"key_indices": [[[0]]]},
        "key_indices",
        "four axes",
    ),
    *(
        refused(f"positions under {mask}", uniform(2, 2, mask=mask, token_positions=[0, 1]), "bottom-right")
        for mask in ("t", "g:2,1")
    ),
    *(
        refused(f"the positions {numbers}", uniform(2, 3, token_positions=numbers), "token_positions")
        for numbers in ([0], [0, 1, 2, 3], [-1, 0], [0, 2**30], [0, 2**32])
    ),
    refused(
        "a position too far for a relative bias that tells all distances apart",
        uniform(1, 1, bias={"type": "relative", "max_distance": 2**40}, bias_values=zeros(4))
        | {"token_positions": [2**29]},
        "token_positions",
        "max_distance",
    ),
    refused("v beside v_from_k", uniform(1, 2, v_from_k=1), "v_from_k"),
    refused("latent attention with no scale", {"q": EYE, "k": EYE, "v_from_k": 1}, "scale is missing"),
    refused("more values than a key has", {"q": EYE, "k": EYE, "v_from_k": 3}, "v_from_k is 3"),
    refused("null inside a tensor", uniform(1, 2, v=[[0], [None]]), "null"),
]
