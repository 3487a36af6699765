"""The shipped rules and the dashboard, as data."""

import json

import yaml

from tests.deploy.tools import DEPLOY

RULES_FILE = DEPLOY / "prometheus/rules.yaml"
RULES = [rule for group in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in group["rules"]]
RECORDS = [rule["record"] for rule in RULES if "record" in rule]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
DASHBOARD = json.loads((DEPLOY / "grafana/dashboards/attnd.json").read_text())
