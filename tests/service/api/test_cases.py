"""The exact cases, over HTTP."""

import json
from xml.etree import ElementTree

import pytest

from tests.cases import ATTENTION, EXPLAIN, REFUSED
from tests.service.harness import assert_answer, assert_error


@pytest.mark.parametrize("case", ATTENTION, ids=lambda case: case["name"])
def test_attention(server, case):
    assert_answer(server.post(case["request"]), **case["answer"])


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case["name"])
def test_refused(server, case):
    assert_error(server.post(case["request"]), case["status"], "invalid_request", *case["error_contains"])


@pytest.mark.parametrize("case", EXPLAIN, ids=lambda case: json.dumps(case["query"]))
def test_explain(server, case):
    query = {
        name: json.dumps(value) if isinstance(value, dict) else value for name, value in case["query"].items()
    }
    answer = server.http.get("/v1/explain", params=query).json()
    assert {name: answer[name] for name in case["answer"]} == case["answer"]


def test_explain_takes_objects_and_blank_specs(server):
    query = {"mask": '{"type":"prefix","length":2}', "bias": "", "sq": 3, "sk": 3}
    answer = server.http.get("/v1/explain", params=query).json()
    assert (answer["picture"], answer["bias"], answer["y"]) == (["##.", "##.", "###"], "n", None)


def test_explain_draws_svg(server):
    response = server.http.get("/v1/explain?mask=t&sq=3&sk=3", headers={"accept": "image/svg+xml"})
    assert response.headers["content-type"] == "image/svg+xml"
    assert "6 visible pairs" in ElementTree.fromstring(response.text).findtext("{*}title")


@pytest.mark.parametrize(
    ("query", "fragment"),
    [
        ("sq=2", "sk is missing"),
        ("sq=-1&sk=2", 'sq is "-1"'),
        ("sq=2&sk=2.5", 'sk is "2.5"'),
        ("sq=2&sk=2&masks=t", "did you mean mask?"),
        ("sq=2&sk=2&sk=3", "twice"),
        ("sq=2&sk=2&mask=t:4", "invalid mask value: t:4"),
        ("sq=2&sk=3&mask=causal", "bottom_right"),
    ],
)
def test_explain_refuses(server, query, fragment):
    assert_error(server.http.get(f"/v1/explain?{query}"), 422, "invalid_request", fragment)


def test_explain_refuses_a_huge_length(server):
    assert_error(server.http.get(f"/v1/explain?sq=1&sk={10**30}"), 413, "too_large", "sk")
