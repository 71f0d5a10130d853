import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from deploy.monitoring.__main__ import FOLDER, render
from deploy.monitoring.boards import BOARDS
from deploy.monitoring.rules import GROUPS
from rankwatch._internal.metrics import CATALOGUE, MEASUREMENTS
from rankwatch.anomalies import Kind
from rankwatch.v1.measures_pb2 import Measure
from scripts.fetch_test_programs import find
from tests.deploy.cluster import DEPLOY
from tests.deploy.queries import is_influx, queries_of

CASES = Path(__file__).with_name("rules_test.yaml")
RULES = [rule for rules in GROUPS.values() for rule in rules]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
QUERIES = [found for board in BOARDS.values() for found in queries_of(board)]
FIGURES = ["own_time_s", "wait_time_s", *(name.removeprefix("MEASURE_").lower() for name in Measure.keys())]  # noqa: SIM118
LABELS = {
    metric.name.replace("<figure>", figure): metric.labels
    for metrics in CATALOGUE.values()
    for metric in metrics
    for figure in FIGURES
}


def test_the_generated_files_are_current():
    written = {path: path.read_text() for path in FOLDER.rglob("*.*")}
    assert written == render(), "Run: python -m deploy.monitoring"


@pytest.mark.live
def test_promtool_passes_the_cases():
    for arguments in (("check", "rules", FOLDER / "rules.yaml"), ("test", "rules", CASES)):
        done = subprocess.run([find("promtool"), *arguments], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_cases_have_each_alert_firing_and_quiet():
    cases = yaml.safe_load(CASES.read_text())["tests"]
    expected = str([check["exp_samples"] for case in cases for check in case.get("promql_expr_test", ())])
    checks = [check for case in cases for check in case.get("alert_rule_test", ())]
    assert set(re.findall(r'alertname="(\w+)"', expected)) == ALERTS.keys()
    assert {check["alertname"] for check in checks if "exp_alerts" not in check} == ALERTS.keys()


def test_the_rules_name_only_real_kinds_and_each_alert_has_a_runbook():
    assert set(re.findall(r'kind="(\w+)"', " ".join(rule["expr"] for rule in ALERTS.values()))) <= set(Kind)
    sections = re.findall(r"^### (\w+)$", (DEPLOY.parent / "docs/runbooks.md").read_text(), re.MULTILINE)
    assert sorted(sections) == sorted(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"].endswith(f"#{name.lower()}")


def test_promql_names_only_what_the_catalogue_has():
    texts = [" ".join([rule["expr"], *rule.get("annotations", {}).values()]) for rule in RULES]
    texts += [query for _, query, target in QUERIES if not is_influx(target)]
    texts += re.findall(r"series: '?(.*)", CASES.read_text())
    recorded = {rule["record"] for rule in RULES if "record" in rule}
    for text in texts:
        assert set(re.findall(r"rankwatch:[\w:]+", text)) <= recorded
        for name, selector in re.findall(r"\b(rankwatch_\w+)(?:\{(.*?)\})?", text):
            assert name in LABELS, text
            assert set(re.findall(r"(\w+)[=!]~?[\"'%]", selector)) <= {*LABELS[name], "instance"}, text


def test_influxql_names_only_what_the_catalogue_has():
    for _, query, _ in filter(lambda found: is_influx(found[2]), QUERIES):
        names = set(re.findall(r'"(\w+)"', re.sub(r'AS "\w+"', "", query)))
        [measurement] = [each for each in MEASUREMENTS if each.name in names]
        fields = FIGURES if "figure" in measurement.fields else re.findall(r"`(\w+)`", measurement.fields)
        assert names <= {measurement.name, *measurement.tags, *fields}, query


@pytest.mark.parametrize("name", BOARDS)
def test_a_board_defines_its_variables_and_its_panels_do_not_overlap(name):
    board = BOARDS[name]
    own = {variable["name"] for variable in board["templating"]["list"]}
    used = set(re.findall(r"\$\{?(?!__|tag_|col\b|timeFilter)(\w+)", json.dumps(board)))
    assert used <= own
    assert set(re.findall(r"/d/([\w-]+)", json.dumps(board))) <= {each["uid"] for each in BOARDS.values()}
    places = [panel["gridPos"] for panel in board["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(cells) == len(set(cells))
    assert max(x for x, _ in cells) < 24
