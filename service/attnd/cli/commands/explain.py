"""`attnd explain`: prints what GET /v1/explain and GET /v1/tiles return, with no server."""

import json
from dataclasses import asdict
from pathlib import Path

from attnd.cli.commands.saving import save
from attnd.cli.invocation import OK
from attnd.errors import invalid
from attnd_kernels.spec.explain import Explanation, explain, svg
from attnd_kernels.spec.tiles import Tiling, tiling

DEFAULT_LENGTH = 16
_FORMATS = {".json": "json", ".svg": "svg", ".txt": "text", "": "text"}


def main(
    mask: str,
    sq: int | None = None,
    sk: int | None = None,
    bias: str | None = None,
    tile: tuple[int, int] | None = None,
    format: str | None = None,
    output: Path | None = None,
) -> int:
    sq, sk = (
        next(n for n in (own, other, DEFAULT_LENGTH) if n is not None) for own, other in ((sq, sk), (sk, sq))
    )
    format = format or _FORMATS.get(output.suffix.lower() if output else "")
    if format is None:
        raise invalid(f"--output is {output}, but must end in .txt, .json or .svg unless --format is given")
    explanation = explain(mask, bias, sq, sk)
    tiles = tiling(mask, sq, sk, *tile) if tile else None
    if format == "svg" and tiles:
        raise invalid("--tile came, but svg draws the mask alone: drop it, or use --format text or json")

    if format == "svg":
        text = svg(explanation)
    elif format == "json":
        text = json.dumps(asdict(explanation) | ({"tiles": asdict(tiles)} if tiles else {}), indent=2) + "\n"
    else:
        text = "\n".join([*_facts(explanation, sq, sk, tiles), *_drawing(explanation, sq, sk, tiles), ""])
    if output:
        save(output, [text.encode()])
    else:
        print(text, end="")
    return OK


def _facts(explanation: Explanation, sq: int, sk: int, tiles: Tiling | None) -> list[str]:
    band = "" if explanation.y is None else f", the band g:{explanation.y},{explanation.x}"
    share = f" ({explanation.area / (sq * sk):.1%})" if sq * sk else ""
    lines = [
        f"mask     {explanation.mask}{band}",
        f"bias     {explanation.bias}",
        f"visible  {explanation.area:,} of {sq:,} x {sk:,} pairs{share}",
    ]
    if tiles:
        lines.append(f"tiles    {tiles.skipped:,} skipped, {tiles.edge:,} edge, {tiles.interior:,} interior")
    return lines


def _drawing(explanation: Explanation, sq: int, sk: int, tiles: Tiling | None) -> list[str]:
    if not sq * sk:
        return []
    picture = tiles.picture if tiles else explanation.picture
    height, width = len(picture), len(picture[0])
    if tiles:
        first_rows = list(range(0, sq, tiles.tile_rows))
        legend = f"A cell is a tile of {tiles.tile_rows} x {tiles.tile_keys}: # interior, + edge, . skipped."
    else:
        first_rows = [line * sq // height for line in range(height)]
        scaled = f"A cell is about {sq / height:,.6g} x {sk / width:,.6g} pairs, and is # if any is visible."
        legend = "# is visible." if (height, width) == (sq, sk) else scaled
    # A terminal's cell is twice as tall as it is wide.
    lines = [" ".join(line) if width <= 32 else line for line in picture]
    margin, last = len(str(first_rows[-1])), str(sk - 1)
    ruler = "0" if sk == 1 else "0 " + last.rjust(len(lines[0]) - 2)
    return [
        "",
        f"{'':{margin}}  {ruler}",
        *(f"{row:>{margin}}  {line}" for row, line in zip(first_rows, lines, strict=True)),
        "",
        f"Rows run down and keys across. {legend}",
    ]
