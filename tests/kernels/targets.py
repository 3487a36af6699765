"""The back ends that this machine can run, what each takes, and how to hold one to the reference."""

import itertools
import math
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from attnd_kernels import attention, reference
from attnd_kernels.eager import dispatcher_for
from attnd_kernels.spec.layouts import MAX_HEAD_DIM
from attnd_kernels.spec.sparse import SPARSE_NAMES

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)
# The interpreter computes in NumPy, which warns of the infinities that kernels rely on.
INTERPRETER_WARNINGS = "ignore:(divide by zero|overflow|invalid value|All-NaN .*) encountered:RuntimeWarning"


class Target(NamedTuple):
    name: str
    device: str
    dtypes: tuple[torch.dtype, ...]  # the most precise first
    max_head_dim: int = 512
    probs: bool = True
    any_scale: bool = True  # or else a scale and a softcap from 2^-30 to 2^30
    interpreted: bool = False  # and so a thousand times slower

    @property
    def compiled(self):
        """Whether each new kind of request costs a compile."""
        return self.name != "cpu" and not self.interpreted

    def skip_unless_it_takes(self, names=(), head_dim=1):
        """Skips a test of sparse masks, or of a head size, that the back end refuses."""
        backend = dispatcher_for(torch.device(self.device))._backends[self.name]
        if unread := set(names) & set(SPARSE_NAMES) - backend.sparse_masks:
            pytest.skip(f"the back end leaves this to another: {', '.join(sorted(unread))}")
        if head_dim > (self.max_head_dim if self.max_head_dim < MAX_HEAD_DIM else backend.max_head_dim):
            pytest.skip(f"the back end leaves this to another: head size {head_dim}")

    def attention(self, **request):
        return attention(**self.moved(request), backend=self.name)

    def moved(self, request):
        return {name: x.to(self.device) if torch.is_tensor(x) else x for name, x in request.items()}


CPU = Target("cpu", "cpu", (F32, F16, BF16, F64))
if HAS_GPU:
    PORTABLE = Target("portable", "cuda", (F32, F16, BF16))
else:  # the interpreter has no real bfloat16
    PORTABLE = Target("portable", "cpu", (F32, F16), interpreted=True)
HOPPER = Target("hopper", "cuda", (F16, BF16), max_head_dim=256, probs=False, any_scale=False)
WIDE = Target("wide", "cuda", (F16, BF16), probs=False)
TARGETS = (CPU, PORTABLE, HOPPER)


def param(target, *values, label=None):
    marks = [pytest.mark.gpu] if target.device == "cuda" else []
    if target.interpreted:
        marks.append(pytest.mark.filterwarnings(INTERPRETER_WARNINGS))
    if target in (HOPPER, WIDE):
        marks.append(pytest.mark.skipif(not HAS_HOPPER, reason="needs an sm_90 GPU"))
    return pytest.param(target, *values, marks=marks, id=target.name + (f"-{label}" if label else ""))


each_target = pytest.mark.parametrize("target", [param(target) for target in TARGETS])
each_triton_target = pytest.mark.parametrize("target", [param(PORTABLE), param(HOPPER)])
each_target_of_any_scale = pytest.mark.parametrize("target", [param(t) for t in TARGETS if t.any_scale])
each_target_with_and_without_probs = pytest.mark.parametrize(
    ("target", "probs"),
    [
        param(t, probs, label="probs" * probs)
        for t in TARGETS
        for probs in (False, True)
        if t.probs or not probs
    ],
)
each_target_and_dtype = pytest.mark.parametrize(
    ("target", "dtype"),
    [param(t, dtype, label=str(dtype).removeprefix("torch.")) for t in TARGETS for dtype in t.dtypes],
)


def each_target_and_seed(count, interpreted):
    seeds = [(t, seed) for t in TARGETS for seed in range(interpreted if t.interpreted else count)]
    return pytest.mark.parametrize(("target", "seed"), [param(t, seed, label=str(seed)) for t, seed in seeds])


def each_target_and_mix(**choices):
    """Every mix of the arguments' values. The interpreter gets every third."""
    mixes = list(itertools.product(*choices.values()))
    return pytest.mark.parametrize(
        ("target", *choices),
        [
            param(t, *mix, label="-".join(map(str, mix)))
            for t in TARGETS
            for mix in mixes[:: 3 if t.interpreted else 1]
        ],
    )


def named(results, request):
    names = ["out", *(name for name in ("lse", "probs") if request.get(f"return_{name}"))]
    return dict(zip(names, results if isinstance(results, tuple) else [results], strict=True))


def assert_accurate(target, request, strict=False):
    """Holds every output to the reference, and returns them.

    `strict` takes the promised bound to the letter. Plain PyTorch's error over a handful of numbers can
    be nothing by luck, so otherwise the bound's last term is a few roundings of the largest in `v`.
    """
    request = target.moved(request)
    exact = named(reference.attention(**request), request)
    plain = named(reference.attention(**request, plain=True), request)
    if getattr(target, "target", target).name == "hopper":  # few tests' shapes would reach its large tiles
        with mock.patch("attnd_kernels.backends.hopper.backend._wants_small_tiles", return_value=False):
            _assert_close(named(target.attention(**request), request), exact, plain, request, strict)
    ours = named(target.attention(**request), request)
    _assert_close(ours, exact, plain, request, strict)
    return ours


def _assert_close(ours, exact, plain, request, strict):
    dtype = request["q"].dtype
    # Steps taken in float32 show only where the dtype is no narrower.
    roundings = 1 if dtype in (F16, BF16) else 4 if dtype == F32 else 256
    v = request.get("v", request["k"])
    largest_v = float(v.nan_to_num(0).abs().max()) if v.numel() else 0

    for name, got in ours.items():
        assert got.dtype == (dtype if name == "out" or dtype == F64 else F32), name
        assert got.shape == exact[name].shape, name
        assert got.device == request["q"].device, name
        got, wanted, usual = got.double(), exact[name], plain[name]
        if name == "lse":
            empty = wanted == -math.inf
            assert torch.equal(got == -math.inf, empty), "lse is -inf for the wrong rows"
            # Relative where it is large, so that one huge row does not excuse the others.
            size = wanted[~empty].abs().clamp(min=1)
            got, wanted, usual = (lse[~empty] / size for lse in (got, wanted, usual))
            largest = 2 * roundings
        elif name == "probs":
            largest = 2 * roundings
        else:
            largest = None if strict and dtype != F64 else roundings * largest_v
        if got.numel():
            error = float((got - wanted).abs().max())
            bound = reference.error_bound(wanted, usual, dtype, largest)
            assert error <= bound, f"{name} is off by {error:.2e}, past {bound:.2e}, for {describe(request)}"

    if "lse" in ours:
        d_axis = (request.get("layout") or "bhsd"[-ours["out"].dim() :]).index("d")
        if "sink_logits" not in request:
            assert not ours["out"].movedim(d_axis, -1)[exact["lse"] == -math.inf].any(), (
                "an empty row is not 0"
            )


def describe(request):
    return {n: (x.dtype, tuple(x.shape), x.stride()) if torch.is_tensor(x) else x for n, x in request.items()}
