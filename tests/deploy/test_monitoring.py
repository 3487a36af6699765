"""The rules and the dashboard as files. test_fleet.py runs their queries over real replicas."""

import itertools
import json
import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.queries import ALERTS, DASHBOARD, RULES_FILE
from tests.deploy.tools import DEPLOY, attempt, output, tool

RULE_TESTS = RULES_FILE.with_name("rules.test.yaml")


def test_promtool_accepts_the_configuration_and_its_rules():
    report = output(tool("promtool"), "check", "config", "--lint=all", DEPLOY / "prometheus/prometheus.yaml")
    assert "rules found" in report


def test_alerts_fire_when_due_and_not_before():
    assert "SUCCESS" in output(tool("promtool"), "test", "rules", RULE_TESTS)


def test_every_alert_has_a_test():
    assert set(re.findall(r'alertname="(\w+)"', RULE_TESTS.read_text())) == set(ALERTS)


@pytest.mark.parametrize("alert", ALERTS.values(), ids=ALERTS)
def test_an_alert_says_what_to_do(alert):
    assert alert["annotations"].keys() == {"summary", "action"}
    assert alert["labels"]["severity"] in ("warning", "critical")


def test_the_operators_copy_of_the_rules_is_current():
    folder = DEPLOY / "kubernetes/monitoring"
    copy = (folder / "rules.yaml").read_text()
    assert copy == output(folder / "wrap-rules.sh")
    assert yaml.safe_load(copy)["spec"] == yaml.safe_load(RULES_FILE.read_text())


def test_the_dashboard_fits_the_schema_of_the_deployed_grafana(tmp_path):
    packages = Path(tool("tsc")).parents[1]
    (tmp_path / "node_modules").symlink_to(packages)
    version = json.loads((packages / "@grafana/schema/package.json").read_text())["version"]
    assert f"grafana/grafana:{version}\n" in (DEPLOY / "compose/compose.yaml").read_text()

    # Each of these must fail, or the types check nothing.
    wrong = {'"gridPos"': '"gridpos"', '"graphMode": "none"': '"graphMode": "no"', '"expr"': '"query"'}
    text, types = json.dumps(DASHBOARD, indent=1), Path(__file__).with_name("dashboard_schema.ts").read_text()
    files = {"sound.ts": text} | {
        f"wrong{n}.ts": text.replace(*pair, 1) for n, pair in enumerate(wrong.items())
    }
    for name, content in files.items():
        (tmp_path / name).write_text(f"{types}\nconst file: File = {content};\n")
    flags = "--strict --noEmit --skipLibCheck --module preserve --lib es2022 --typeRoots none"
    report = attempt(tool("tsc"), *flags.split(), *files, cwd=tmp_path).stdout
    assert set(re.findall(r"^(\S+)\(", report, re.M)) == files.keys() - {"sound.ts"}, report


def test_panels_have_ids_of_their_own_and_tile_the_grid():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(panels)
    cells = sorted(
        cell
        for at in (panel["gridPos"] for panel in panels)
        for cell in itertools.product(range(at["y"], at["y"] + at["h"]), range(at["x"], at["x"] + at["w"]))
    )
    assert cells == list(itertools.product(range(cells[-1][0] + 1), range(24)))
