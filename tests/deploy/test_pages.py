"""The operator's page names every setting and alert that the files have."""

import re

import pytest

from tests.deploy.tools import ROOT

PAGE = (ROOT / "docs/operations.md").read_text()
NAMED = {
    "Dockerfile": r"^ARG (\w+)",
    "deploy/haproxy/*": r"\$\{(PROXY_\w+)",
    "deploy/compose/*.yaml": r"\$\{(\w+):-",
    "deploy/compose/up.sh": r"^  (--[a-z-]+)",
    "deploy/prometheus/rules.yaml": r"alert: (\w+)",
}


@pytest.mark.parametrize("files", NAMED)
def test_the_page_names_them_all(files):
    names = {name for file in ROOT.glob(files) for name in re.findall(NAMED[files], file.read_text(), re.M)}
    assert names
    assert {name for name in names if not re.search(f"`{name}[` ]", PAGE)} == set()
