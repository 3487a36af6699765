"""Runs a page's examples in order, in the current folder: python -m tests.examples PAGE HOST:PORT

| block | is run |
|---|---|
| python | in one namespace for the page; as a doctest if it starts with >>> |
| js | by Node, as a module |
| console | by bash. The lines under a `$ ` command are its output, in which `...` is any lines. |

A line `<!-- not run: reason -->` before a block exempts it.
"""

import doctest
import math
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

ADDRESS = "localhost:8000"
LANGUAGES = "python", "js", "console"

_BLOCK = re.compile(r"^(<!-- not run: .+? -->\n+)?```(\w*)\n(.*?)^```$", re.M | re.S)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.M)
_NUMBER = re.compile(r"-?\d+(?:\.\d+(?:e[-+]?\d+)?|e[-+]?\d+)")  # a whole number must be exact
_END = "\0"


class Block(NamedTuple):
    line: int
    language: str
    text: str


def blocks(page, languages=LANGUAGES):
    text = page.read_text("utf-8")
    return [
        Block(text.count("\n", 0, found.start(3)), found[2], found[3])
        for found in _BLOCK.finditer(text)
        if found[2] in languages and not found[1]
    ]


def is_shown(shown, printed):
    """Whether `shown` is that text. Errors of rounding are tiny, and differ between processors."""

    def same(wanted, line):
        pairs = zip(_NUMBER.findall(wanted), _NUMBER.findall(line), strict=True)
        return _NUMBER.sub("#", wanted).split() == _NUMBER.sub("#", line).split() and all(
            math.isclose(float(a), float(b), rel_tol=0.02, abs_tol=1e-5) for a, b in pairs
        )

    def match(wanted, lines):
        if wanted and wanted[0].strip() == "...":
            return any(match(wanted[1:], lines[start:]) for start in range(len(lines) + 1))
        if not (wanted and lines):
            return not wanted and not lines
        return same(wanted[0], lines[0]) and match(wanted[1:], lines[1:])

    return match(shown.strip("\n").splitlines(), printed.strip("\n").splitlines())


def run_console(text):
    """One shell runs the block, so that its variables last."""
    commands = _COMMAND.findall(text)
    assert commands and text.startswith("$ "), "a console block starts with a command"
    script = "".join(f"{{ {command}\n}} || exit; printf '\\0'\n" for command, _ in commands)
    quiet = 'curl() { command curl --no-progress-meter "$@"; }\n'  # as on a terminal
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", quiet + script],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
    assert done.returncode == 0, f"exit status {done.returncode} after:\n{done.stdout}"
    for (command, shown), printed in zip(commands, done.stdout.split(_END)[:-1], strict=True):
        assert is_shown(shown, printed), f"$ {command}\nprints:\n{printed}\nbut the page shows:\n{shown}"


def run_page(page, address):
    sys.modules["__main__"] = script = ModuleType("__main__")  # Dynamo finds a function's globals there
    namespace = vars(script)
    for line, language, written in blocks(page):
        print(f"{page}:{line}", flush=True)
        text = written.replace(ADDRESS, address)
        if language == "console":
            run_console(text)
        elif language == "js":
            subprocess.run(["node", "--input-type=module"], input=text.encode(), check=True)
        elif text.startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(text, namespace, page.name, str(page), line)
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            namespace |= test.globs
        else:
            exec(compile("\n" * line + text, str(page), "exec"), namespace)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), sys.argv[2])
