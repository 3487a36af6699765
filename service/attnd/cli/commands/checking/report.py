"""The findings as text."""

from itertools import groupby

from attnd.cli.commands.checking.findings import Json

MOST_RUNS, MOST_LINES, MOST_TILES = 8, 16, 96  # limits of the text report; JSON has everything


def as_text(found: Json) -> str:
    results = found["results"]
    lines = [*_request(found["request"]), "", f"{'':7}{'error':>9}{'allowed':>10}{'plain':>10}"]
    for name, result in results.items():
        figures = "".join(f"{float(result[figure]):>10.2e}" for figure in ("error", "allowed", "plain_error"))
        lines.append(f"{name:6}{figures}  {'ok' if result['ok'] else 'WRONG'}")
    if skipped := found["not_compared"]:
        lines += [
            "",
            f"Not compared, since NaN or infinity in the inputs spoils it: {_counted(len(skipped), 'head')}, "
            f"from head {skipped[0]['head']} of sequence {skipped[0]['sequence']} on.",
        ]
    if loose := found["loose"]:
        lines += [
            "",
            f"out's verdict says little: plain PyTorch is itself far off, at sequence {loose['sequence']}, "
            f"head {loose['head']}, row {loose['row']}, and that loosens the bound for every row. "
            "Try smaller scores, or -inf in place of a large negative bias.",
        ]
    wrong = [name for name, result in results.items() if not result["ok"]]
    for name in wrong:
        lines += ["", *_where(name, results[name])]
    if wrong:
        lines += ["", *_picture(wrong[0], results[wrong[0]]), "", *_why(found)]
    return "\n".join([*lines, "", f"{'Within' if found['ok'] else 'Outside'} the promised accuracy."])


def _request(request: Json) -> list[str]:
    dim = request["head_dim"]
    sizes = f"{dim}" if dim == request["v_head_dim"] else f"{dim} (v: {request['v_head_dim']})"
    softcap = f", softcap {request['softcap']:g}" if request["softcap"] else ""
    return [
        f"{request['dtype']} {request['layout']}: {_counted(request['batch'], 'sequence')}, "
        f"{request['heads']}/{request['kv_heads']} heads of size {sizes}, "
        f"{_counted(request['rows'], 'row')}, {_counted(request['keys'], 'key')}",
        f"mask {request['mask']}, bias {request['bias']}, scale {request['scale']:g}{softcap}",
    ]


def _where(name: str, result: Json) -> list[str]:
    worst = result["worst"]
    column = f", {'key' if name == 'probs' else 'column'} {worst['column']}" if "column" in worst else ""
    actual, expected = (f"{float(worst[number]):.9g}" for number in ("came", "wanted"))
    return [
        f"{name} is wrong in {result['wrong_rows']:,} of {_counted(result['all_rows'], 'row')}",
        *(f"  {axis:11}{_listed(result[axis])}" for axis in ("sequences", "heads", "rows")),
        f"  {'tiles':11}{_listed(result['tiles'])} (of {_counted(result['tile_rows'], 'row')} each)",
        f"  {'worst':11}sequence {worst['sequence']}, head {worst['head']}, row {worst['row']}{column}: "
        f"{actual}, but must be {expected}",
    ]


def _picture(name: str, result: Json) -> list[str]:
    picture, step = result["picture"], -(-len(result["picture"][0]) // MOST_TILES)
    span = "tile" if step == 1 else f"{step} tiles"
    lines, head = [], 0
    for line, same in groupby(picture):
        count = len(list(same))
        cells = (set(line[first : first + step]) for first in range(0, len(line), step))
        heads = f"head {head}" if count == 1 else f"heads {head}-{head + count - 1}"
        lines.append(f"  {heads:14}" + "".join(cell.pop() if len(cell) == 1 else "x" for cell in cells))
        head += count
    more = ["  ..."] if len(lines) > MOST_LINES else []
    title = f"{name} in sequence {result['worst']['sequence']}, a letter for each {span} of rows"
    return [f"{title}: X all wrong, x some, . none", *lines[:MOST_LINES], *more]


def _why(found: Json) -> list[str]:
    if causes := found["explanation"]:
        return ["This explains every difference:", *(f"  - {cause['text']}" for cause in causes)]
    return [
        "No other alignment, window off by one, scale, head grouping or other usual slip explains it.",
        *found["hints"],
    ]


def _listed(runs: list[list[int]]) -> str:
    shown = ", ".join(f"{first}" if first == last else f"{first}-{last}" for first, last in runs[:MOST_RUNS])
    return shown + (f" and more, up to {runs[-1][1]}" if len(runs) > MOST_RUNS else "")


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
