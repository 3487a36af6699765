"""Seeded random requests, as keyword arguments of `attention`."""

import math
import random

import torch

from attnd_kernels.spec.sparse import SPARSE_NAMES
from tests.kernels.jobs import checked
from tests.kernels.variants import (
    BIAS_NAMES,
    HEAD_SIZES,
    HOPPER_SPARSE_VARIANTS,
    HOPPER_VARIANTS,
    Variant,
    width,
)

TILES = (16, 32, 64, 128, 192, 256)
EDGES = (0, 1, *(tile + step for tile in TILES for step in (-1, 0, 1)))
STORAGES = ("contiguous", "transposed", "gapped", "misaligned", "inside")
MASKS = {
    "none": None,
    "top-left": "t",
    "bottom-right": "b",
    "window": "b:63,0",
    "two-sided": "t:17,64",
    "sink tokens": "b:30,0,33",
    "generic": "g:-15,65",
    "prefix": {"type": "prefix", "length": 65, "align": "bottom_right"},
    "chunked": {"type": "chunked", "size": 48, "align": "bottom_right"},
}
MIXES = [
    *((name,) for name in SPARSE_NAMES),
    ("key_ranges", "block_mask"),
    ("key_ranges", "block_mask", "token_positions"),
    SPARSE_NAMES,
]


class Draw(random.Random):
    def __init__(self, seed, device="cpu"):
        super().__init__(seed)
        self.device = device
        self._generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape, dtype=torch.float32):
        return torch.randn(shape, generator=self._generator, dtype=torch.float64).to(self.device, dtype)

    def qkv(self, dtype, *, batch=1, heads=2, kv_heads=None, sq=20, sk=40, dim=16, v_dim=None):
        return {
            "q": self.normal(batch, heads, sq, dim, dtype=dtype),
            "k": self.normal(batch, kv_heads or heads, sk, dim, dtype=dtype),
            "v": self.normal(batch, kv_heads or heads, sk, v_dim or dim, dtype=dtype),
        }

    def length(self, longest):
        if self.random() < 0.4:
            return self.choice([edge for edge in EDGES if edge <= longest])
        return self.randint(0, longest)

    def mask(self, longest, batch=1):
        def size():
            return self.choice(
                [self.length(longest), self.randint(0, 6), self.randint(0, longest), 2**31 - 1]
            )

        def side():
            return self.choice([-1, size(), size()])

        def edge():
            return self.choice([-1, 1, 1, 1]) * size()

        letter, align = self.choice([("t", "top_left"), ("b", "bottom_right")])
        return self.choice(
            [
                None,
                letter,
                f"{letter}:{side()},{side()}",
                f"{letter}:{size()},{side()},{size()}",
                f"{letter}:{self.randint(0, 20)},0,{self.randint(1, 20)}",
                f"x{letter}:{size()}",
                f"g:{edge()},{edge()}",
                {"type": "prefix", "length": size(), "align": align},
                {"type": "prefix", "length": [size() for _ in range(batch)], "align": align},
                {"type": "chunked", "size": max(size(), 1), "align": align},
            ]
        )

    def relative(self, heads, dtype=torch.float32):
        """A relative bias and its table."""
        buckets, bidirectional = self.choice([4, 5, 7, 32, 32, 33, 320]), self.random() < 0.5
        exact = buckets // (4 if bidirectional else 2)
        max_distance = exact + self.choice([1, 10, 120, 120, 1000, 2**40])
        bias = {"type": "relative", "max_distance": max_distance, "bidirectional": bidirectional}
        return {"bias": bias, "bias_values": 2 * self.normal(buckets, heads, dtype=dtype)}

    def broadcasting(self, shape):
        """A shape that broadcasts to `shape`."""
        kept = [size if self.random() < 0.7 else 1 for size in shape]
        return kept[self.choice([0, 0, self.randint(0, len(shape))]) :]

    def order(self, letters):
        return "".join(self.sample(letters, len(letters)))

    def stored(self, tensor, storage=None):
        """The same values at other strides or addresses, with NaN all around them."""
        storage = storage or self.choice(STORAGES)
        if storage == "contiguous" or tensor.dim() == 0:
            return tensor.contiguous()
        if storage == "transposed":
            axes = list(reversed(range(tensor.dim())))
            return tensor.permute(axes).contiguous().permute(axes)
        poison = math.nan if tensor.is_floating_point() else 1
        if storage == "misaligned":
            return tensor.new_full((tensor.numel() + 2,), poison)[1:-1].view(tensor.shape).copy_(tensor)
        if storage == "gapped":
            return tensor.new_full((*tensor.shape, 2), poison)[..., 0].copy_(tensor)
        larger = [size + 1 for size in tensor.shape[:-1]] + [tensor.shape[-1] // 8 * 8 + 8]
        return tensor.new_full(larger, poison)[tuple(map(slice, tensor.shape))].copy_(tensor)

    def variant(self, target, dtype=None, dims=None):
        """Which features a request has, and its head sizes unless `dims` fixes them."""
        dtype = str(dtype or self.choice(target.dtypes)).removeprefix("torch.")
        if target.name == "hopper":
            listed = [variant for variant in HOPPER_VARIANTS if variant.dtype == dtype]
            return self.choice([v for v in listed if not dims or v[1:3] == tuple(map(width, dims))])
        if target.compiled:  # one width for each dtype, as every pair costs compiles
            widths = [128 if dtype == "bfloat16" else 64]
        else:
            widths = [64] if target.interpreted else [64, 64, 64, 80, 128]
        none, alibi, relative, *dense = BIAS_NAMES
        return Variant(
            dtype,
            self.choice(widths),
            self.choice(widths),
            bias=self.choice([none, none, alibi, alibi, relative, relative, *dense]),
            softcap=self.random() < 0.2,
            masked=self.random() < 0.25,
            split_kv=self.random() < 0.15 and not target.interpreted,
        )

    def sparse_variant(self, target):
        return self.choice(HOPPER_SPARSE_VARIANTS) if target.name == "hopper" else self.variant(target)

    def request(self, target, dtype=None, dims=None, longest=None, variant=None):
        """Any mix of what the target takes. All that lies past a length is NaN."""
        variant = variant or self.variant(target, dtype, dims)
        dtype, split_kv = getattr(torch, variant.dtype), variant.split_kv and not longest
        longest = longest or (70 if target.interpreted else self.choice([40, 300, 300, 700]))
        letters = self.choice(["sd", "hsd", "bsd", "bhsd", "bhsd", "thd", "thd"])
        packed = letters == "thd"
        batch = self.randint(1, 2 if target.interpreted else 5) if packed or "b" in letters else 1
        shares = [(1, 1), (2, 1), (2, 2)] + ([] if target.interpreted else [(3, 3), (6, 2), (5, 1), (8, 2)])
        heads, kv_heads = self.choice(shares) if "h" in letters else (1, 1)
        dim, v_dim = dims or (self.choice(HEAD_SIZES[largest]) for largest in variant[1:3])
        if not dims and variant.head_dim == variant.v_head_dim and self.random() < 0.6:
            v_dim = dim

        request = {"mask": self.mask(2000 if split_kv else longest, batch), "return_lse": self.random() < 0.7}
        sqs, sks = ([self.length(longest) for _ in range(batch)] for _ in "qk")
        if split_kv:  # with its padding, at most 128 rows against at least 1024 keys
            sqs = [self.length(self.choice([4, 125])) for _ in sqs]
            sks = [self.randint(1024, 3000), *(self.length(3000) for _ in sks[1:])]
        elif self.random() < 0.3:
            sks = sqs
        if split_kv or (variant.masked and target.name == "hopper"):  # an empty request takes another build
            sqs[0], sks[0] = max(sqs[0], 1), max(sks[0], 1)
        if packed or self.random() < 0.6:
            twins = [self.randint(0, n) for n in range(batch)]  # so that some sequences are alike
            sqs, sks = [sqs[n] for n in twins], [sks[n] for n in twins]
            request |= {"q_lens": sqs, "kv_lens": sks}
        else:
            sqs, sks = sqs[:1] * batch, sks[:1] * batch
        spare = self.choice([0, 3]) if "q_lens" in request and not packed else 0
        rows, keys = max(sqs) + spare, max(sks) + spare

        layout = "thd" if packed else self.choice([letters, self.order(letters)])
        request |= {"layout": layout, "v_layout": self.choice([None, self.order(letters)])}
        tensors = self.qkv(
            dtype, batch=batch, heads=heads, kv_heads=kv_heads, sq=rows, sk=keys, dim=dim, v_dim=v_dim
        )
        for name, lens in (("q", sqs), ("k", sks), ("v", sks)):
            order = request["v_layout"] or layout if name == "v" else layout
            request[name] = self.stored(laid_out(tensors[name], order, lens))

        if self.random() < 0.2:
            request["scale"] = self.choice([0.05, 0.3] + [0.0, -0.2] * target.any_scale)
        if variant.softcap:
            request["softcap"] = self.choice([0.5, 5.0, 50.0])
        if self.random() < 0.25:
            request["sink_logits"] = self.stored(2 * self.normal(heads))
        scores = [batch] * (packed or "b" in letters) + [heads] * ("h" in letters) + [rows, keys]
        return request | self._biases(target, variant, scores, batch, heads)

    def sparse_request(self, target, names, **choices):
        """As `request`, with those of the sparse masks and `token_positions`."""
        while True:
            request = self.request(target, **choices)
            problem = checked(request)[0]
            fits = not problem.batch or problem.ranges.shift.min() >= 0
            if "token_positions" not in names or (fits and is_bottom_right(request["mask"])):
                return request | self.sparse(problem, names)

    def sparse(self, problem, names):
        """Those tensors for the problem, in any shape, integer dtype and storage."""
        rows, keys, request = problem.rows, problem.keys, {}
        if "key_ranges" in names:
            shape = (*self.leading(problem), self.choice([1, rows, rows]), self.randint(1, 4))
            start = self.integers(-3, keys + 3, *shape)
            if self.random() < 0.5 and shape[-2] > 1:  # a band, so that some tiles are empty and some full
                start = start[..., :1, :] // 2 + torch.arange(rows, device=self.device)[:, None] // 2
            stop = start + self.integers(-2, self.choice([3, keys // 2 + 3, keys + 3]), *shape)
            request["key_ranges"] = self.far_ends(torch.stack([start, stop], -1), keys)
        if "block_mask" in names:
            height, width = (self.choice([1, 3, 16, 50, 64, 64, 128, 128, 200, 2**40]) for _ in "qk")
            size = self.choice([height, [height, width]])
            width = height if size == height else width
            shape = (*self.leading(problem), -(-rows // height), -(-keys // width))
            blocks = self.normal(*shape) < self.choice([-1, 0, 1.5])
            request |= {"block_mask": blocks.to(self.choice([torch.bool, torch.int64])), "block_size": size}
        if "key_indices" in names:
            leading = self.leading(problem)
            leading = (1, *leading) if len(leading) == 1 < len(problem.score_axes) else leading
            listed = self.integers(-2, keys + 2, *leading, rows, self.choice([0, 1, 5, 33, 64, 150]))
            request["key_indices"] = self.far_ends(listed, keys)
        if "token_positions" in names:
            earlier = int(problem.ranges.shift.min(initial=keys))
            count = rows + self.choice([0, self.randint(0, earlier), earlier])
            shape = (*self.choice([(), (1,), (problem.batch,)]), count)
            near = (keys - count + self.integers(-4, count // 2 + 1, *shape)).clamp(min=0)
            positions = self.choice([near, near, self.integers(0, 2 * keys + 1, *shape)])
            request["token_positions"] = positions.to(self.choice([torch.int32, torch.int64]))
        return {name: self.stored(x) if torch.is_tensor(x) else x for name, x in request.items()}

    def integers(self, low, stop, *shape):
        return torch.randint(low, stop, shape, generator=self._generator).to(self.device)

    def leading(self, problem):
        """The leading axes of a sparse mask."""
        sizes = {"b": [1, problem.batch], "h": [1, problem.kv_heads, problem.heads]}
        return [self.choice(sizes[axis]) for axis in problem.score_axes][self.choice([0, 0, 1, 2]) :]

    def far_ends(self, numbers, keys):
        """In some integer dtype, and perhaps with its extremes for the numbers before and past the keys."""
        dtype = self.choice([torch.int16, torch.int32, torch.int32, torch.int64])
        numbers, limits = numbers.to(dtype), torch.iinfo(dtype)
        if self.random() < 0.5:
            return numbers.masked_fill(numbers < 0, limits.min).masked_fill(numbers > keys, limits.max)
        return numbers

    def _biases(self, target, variant, scores, batch, heads):
        request = {}
        kind = BIAS_NAMES[variant.bias]
        if kind == "alibi" and self.random() < 0.5:
            request["bias"] = "alibi"
        elif kind == "alibi":
            shape = self.choice([(heads,), (1, heads), (batch, heads)])
            request["alibi_slopes"] = self.stored(self.normal(*shape).abs() / 8)
        elif kind == "relative":
            dtype = self.choice([torch.float32, torch.float16, torch.bfloat16, torch.float64])
            request = self.relative(heads, dtype)
            request["bias_values"] = self.stored(request["bias_values"])
        elif kind != "none":
            dtype = self.choice([torch.float32, torch.float64]) if kind == "float32" else getattr(torch, kind)
            values = self.normal(*self.broadcasting(scores), dtype=dtype)
            request["bias_values"] = self.stored(
                values.masked_fill(values < self.choice([-9, -1]), -math.inf)
            )
        if variant.masked:
            visible = self.normal(*self.broadcasting(scores)) < self.choice([-1.5, 0.5, 3])
            request["mask_values"] = self.stored(visible.to(self.choice([torch.bool, torch.int64])))
        if target.probs and self.random() < 0.25:
            request["return_probs"] = True
        return request


def is_bottom_right(mask):
    return mask is None or (mask["align"] == "bottom_right" if isinstance(mask, dict) else "b" in mask)


def laid_out(tensor, layout, lens=None):
    """Takes `bhsd` to the layout. Given `lens`, it packs the sequences, or fills their padding with NaN."""
    if "t" in layout:
        tokens = torch.cat([sequence[:, :n] for sequence, n in zip(tensor, lens, strict=True)], dim=1)
        return tokens.permute(["htd".index(axis) for axis in layout])
    tensor = tensor.clone()
    for sequence, n in enumerate(lens or []):
        tensor[sequence, :, n:] = math.nan
    absent = [axis for axis in "bh" if axis not in layout]
    return tensor.permute(["bhsd".index(axis) for axis in [*absent, *layout]])[(0,) * len(absent)]
