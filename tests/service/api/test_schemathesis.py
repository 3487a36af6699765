"""Requests drawn from /openapi.json, sound and unsound, get no 500 and only the answers that it describes.

Set ATTND_TEST_EXAMPLES for a longer run.
"""

import os
import subprocess
import sys

import pytest

from tests.service.harness import Server

pytest.importorskip("schemathesis")

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
    "use_after_free",
]
TWINS = "/versions/|/cudasharedmemory/(?!region/.*/register)"  # routes that share their code with others
# A tiny timeout_ms earns a 504.
CONFIG = 'checks.not_a_server_error.expected-statuses = ["2xx", "4xx", "504"]'
HOOKS = """
import schemathesis

@schemathesis.serializer("application/x-safetensors")
def as_header(context, value):
    text = str(value).encode(errors="replace")
    return len(text).to_bytes(8, "little") + text
"""


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    "phases", ["examples,fuzzing", pytest.param("coverage,stateful", marks=pytest.mark.slow)]
)
def test_no_500_and_no_undescribed_answer(tmp_path, phases):
    examples = os.environ.get("ATTND_TEST_EXAMPLES", "2")
    (tmp_path / "hooks.py").write_text(HOOKS)
    (tmp_path / "schemathesis.toml").write_text(CONFIG)
    variables = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "NO_PROXY": "127.0.0.1"}
    with Server("--device", "cpu", "--workers", "1") as server:  # its own: nobody deletes what is made
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.http.base_url}/openapi.json"]
        command += [
            "--checks",
            ",".join(CHECKS),
            "--max-examples",
            examples,
            "--seed",
            "1",
            "--phases",
            phases,
        ]
        command += ["--generation-database", "none", "--suppress-health-check", "all", "--no-color"]
        command += ["--exclude-path-regex", TWINS] if examples == "2" else []
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        print(result.stdout[-8000:], result.stderr[-2000:])
        assert result.returncode == 0
        assert server.metric("attnd_requests_total", status="500") == 0
        assert server.metric("attnd_requests_total", route="/v1/attention", status="422") > 0
