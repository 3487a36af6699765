"""The README's first example, run as it is written."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_curl_gets_the_answer_shown(server):
    ((command, shown),) = re.findall(r"^\$ (curl localhost:8000/.*?)\n(\{.*?\})\n", README, re.M | re.S)
    command = command.replace("localhost:8000", f"--noproxy '*' 127.0.0.1:{server.port}")
    answer = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
    assert answer.keys() == json.loads(shown).keys()
    np.testing.assert_allclose(answer["out"], json.loads(shown)["out"], rtol=1e-6, strict=True)


def test_every_page_is_listed():
    pages = {f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")}
    assert pages and pages <= set(re.findall(r"\]\((docs/[^)#]+)", README))
