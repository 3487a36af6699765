"""A strict program can use the types that openapi-typescript makes of /openapi.json by default."""

import json
import re
import shutil
from pathlib import Path

import pytest

from tests.deploy.tools import output, tool

jsonschema = pytest.importorskip("jsonschema")

PROGRAM = Path(__file__).with_name("typed_client.ts")


@pytest.fixture(scope="module")
def document(server):
    return server.http.get("/openapi.json").json()


def test_a_program_passes_tsc_strict(document, tmp_path):
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    output(tool("openapi-typescript"), "openapi.json", "--output", "attnd.ts", cwd=tmp_path)
    shutil.copy(PROGRAM, tmp_path)
    output(tool("tsc"), "--strict", "--noEmit", "--lib", "es2022", PROGRAM.name, cwd=tmp_path)


def test_no_optional_field_has_a_null_default(document):
    """openapi-typescript makes a field with any default a required one."""
    assert not re.findall(r'.{80}"default": null', json.dumps(document["components"]))


@pytest.mark.parametrize("rank", [0, 1, 4, 5, 6, 7, 31])
def test_nested_lists_are_described_at_every_rank(server, document, rank):
    """The schemas spell out only the first ranks for code generators, and recurse from there."""

    def nested(value):
        return json.loads("[" * rank + json.dumps(value) + "]" * rank)

    def is_valid(name, value):
        schema = {"components": document["components"], "$ref": f"#/components/schemas/{name}"}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    for name, good, bad in ("Numbers", 0.5, "half"), ("Numbers", "-Infinity", None), ("Flags", True, 2):
        assert is_valid(name, nested(good))
        assert not is_valid(name, nested(bad))
    body = {"values": nested(0.5), "visible": nested(True)}
    assert is_valid("UploadRequest", body)
    for tensor_id in server.http.post("/v1/tensors", json=body).raise_for_status().json()["refs"].values():
        server.http.delete(f"/v1/tensors/{tensor_id}").raise_for_status()
