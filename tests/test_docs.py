"""The README and the docs: their examples run as they are written, and their links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import examples
from tests.hub import require_hub
from tests.service.harness import Server, environment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAMS = "curl", "jq", "node"


def name(page):
    return page.name


@pytest.fixture(scope="module")
def address():
    with Server("--shared-memory", "all") as server:
        yield f"127.0.0.1:{server.port}"


def run(page, address, folder):
    variables = environment(
        PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        no_proxy=f"127.0.0.1,{os.environ.get('no_proxy', '')}",
    )
    command = [sys.executable, "-m", "tests.examples", page, address]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("page", [page for page in PAGES if examples.blocks(page)], ids=name)
def test_the_examples_run(page, address, tmp_path):
    words = {word for block in examples.blocks(page) for word in re.findall(r"\w+", block.text)}
    words |= {"node"} if examples.blocks(page, ["js"]) else set()
    if missing := [program for program in PROGRAMS if program in words and not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)}: see scripts/install-tools.sh")
    if "from_pretrained" in words:
        require_hub()
    done = run(page, address, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(
    "block",
    ["python\nassert 1 == 2", "python\n>>> 1\n2", "console\n$ echo 1.5\n2.5", "console\n$ false\n$ true"],
)
def test_a_wrong_example_fails(block, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```{block}\n```\n")
    assert "AssertionError" in run(page, "", tmp_path).stderr


def test_no_request_hides_in_a_block_that_is_not_run():
    for page in PAGES:
        for block in examples.blocks(page, ["sh", "bash", "py", "javascript", ""]):
            assert not re.search(rf"curl .*{examples.ADDRESS}/v\d", block.text), f"{page}:{block.line}"


def anchors(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"^\| \[.*?\]\(docs/([^)#]+)", PAGES[0].read_text("utf-8"), re.M))
    assert listed == set(map(name, PAGES[1:]))
