"""Describes a mask and a bias with no tensors, and draws the mask."""

import re
from dataclasses import dataclass
from html import escape

import numpy as np

from attnd_kernels.spec.biases import NO_BIAS, parse_bias
from attnd_kernels.spec.lengths import limit_length
from attnd_kernels.spec.mask_syntax import parse_mask
from attnd_kernels.spec.parsing import Spec, as_integer
from attnd_kernels.spec.ranges import Ints, KeyRanges

PICTURE_SIZE = 64  # cells a side, at most

_EXACT_IN_JSON = 2**53  # a band's edge means the same here as anywhere further out


@dataclass(frozen=True, slots=True)
class Explanation:
    mask: str  # canonical, like `bias`
    bias: str
    y: int | None  # the mask as `g:y,x`; None unless it is one band
    x: int | None
    area: int  # visible pairs
    picture: list[str]  # "#" is visible. Scaled down, a cell is "#" if any of its pairs is visible


def explain(mask: Spec | None, bias: Spec | None, sq: int, sk: int) -> Explanation:
    the_mask, the_bias = parse_mask(mask), NO_BIAS if bias is None else parse_bias(bias)
    sq, sk = as_integer("sq", sq, least=0), as_integer("sk", sk, least=0)
    limit_length("sq", sq)
    limit_length("sk", sk)
    ranges = the_mask.ranges(sq, sk, batch=1)
    band = the_mask.as_generic(sq, sk)
    y, x = (max(-_EXACT_IN_JSON, min(edge, _EXACT_IN_JSON)) for edge in band) if band else (None, None)
    return Explanation(the_mask.canonical(), the_bias.canonical(), y, x, ranges.area(), _picture(ranges))


def svg(explanation: Explanation) -> str:
    """The picture as an image: rows run down, keys across, and visible pairs are dark."""
    picture = explanation.picture
    height, width = max(len(picture), 1), max(map(len, picture), default=0) or 1
    cell = min(16, 512 // max(height, width))  # pixels
    runs = "".join(
        f"M{run.start()} {row}h{len(run[0])}v1H{run.start()}z"
        for row, line in enumerate(picture)
        for run in re.finditer("#+", line)
    )
    grid = "".join(f"M0 {row}H{width}" for row in range(1, height))
    grid += "".join(f"M{key} 0V{height}" for key in range(1, width))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width * cell}" height="{height * cell}" '
        f'viewBox="0 0 {width} {height}">'
        f"<title>mask {escape(explanation.mask)}: {explanation.area} visible pairs</title>"
        f'<rect width="{width}" height="{height}" fill="#e5e7eb"/>'
        f'<path d="{runs}" fill="#1d4ed8"/>'
        f'<path d="{grid}" stroke="#fff" stroke-width="0.06"/>'
        "</svg>\n"
    )


def _picture(ranges: KeyRanges) -> list[str]:
    rows, keys = _cell_edges(int(ranges.sq[0]))[:, None], _cell_edges(int(ranges.sk[0]))
    # The ranges of consecutive rows touch, so a run of rows sees from its first start to its last stop.
    start, stop = ranges.start(rows[:-1]), ranges.stop(rows[1:] - 1)
    in_range = (np.maximum(start, keys[:-1]) < np.minimum(stop, keys[1:])) & (ranges.low < ranges.high)
    always = keys[:-1] < np.minimum(np.maximum(ranges.sinks, ranges.prefix), stop)
    return ["".join(line) for line in np.where(in_range | always, "#", ".").tolist()]


def _cell_edges(length: int) -> Ints:
    cells = min(length, PICTURE_SIZE)
    return np.arange(cells + 1, dtype=np.int64) * length // max(cells, 1)
