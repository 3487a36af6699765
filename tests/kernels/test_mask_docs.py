"""The pictures in docs/masks.md are what the code gives."""

import itertools
import re
from pathlib import Path

from attnd_kernels.spec.explain import explain, svg

DOCS = Path(__file__).parents[2] / "docs"


def pictures():
    """A `picture` block holds masks side by side, each with its rows under it."""
    for block in re.findall(r"```picture\n(.*?)```", (DOCS / "masks.md").read_text("utf-8"), re.DOTALL):
        masks, *lines = block.splitlines()
        starts = [mask.start() for mask in re.finditer(r"\S+", masks)]
        for start, stop in itertools.pairwise([*starts, None]):
            rows = [line[start:stop].replace(" ", "") for line in lines]
            yield masks[start:stop].strip(), [row for row in rows if row]


def test_text_pictures():
    found = list(pictures())
    assert len(found) > 10
    for mask, rows in found:
        assert explain(mask, None, len(rows), len(rows[0])).picture == rows, mask


def test_image():
    assert (DOCS / "images/window-with-sinks.svg").read_text() == svg(
        explain("b:1023,0,128", None, 4096, 4096)
    )
