"""Adds a detector of a new kind to a copy of the source, as docs/contributing.md says, and runs it."""

import shutil
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect

import rankwatch
from tests.browser import card, chromium, visit, watched_page
from tests.jobs import wait_until
from tests.servers import Running, start_up

pytestmark = pytest.mark.live

PACKAGES = (
    "edge_agent",
    "ingest_gateway",
    "profile_analysis",
    "rankwatch",
    "rankwatch_cli",
    "sinks",
    "stream_processors",
    "web_console",
)
DETECTOR = """
from rankwatch.anomalies import Kind, Severity
from stream_processors.engine.detectors.base import Finding, Verdict
from stream_processors.engine.support.state_codec import Saved

class ShortStepsDetector:
    name = "short_steps"

    def __init__(self):
        self.state = Saved()

    def evaluate(self, view):
        if len(view.window) < 5 or view.window.step_time() > 0.5:
            return None
        finding = Finding(
            subject="job",
            kind=Kind.SHORT_STEPS,
            started=view.now,
            summary="The steps are too short.",
            evidence={"step_time_s": view.window.step_time()},
            advice=("Use larger batches.",),
            severity=Severity.WARNING,
        )
        return Verdict([finding])
"""
IMPORT = "from stream_processors.engine.detectors.short_steps import ShortStepsDetector\n"


def insert(path, line, before):
    text = path.read_text()
    assert text.count(before) == 1
    path.write_text(text.replace(before, line + before))


@pytest.fixture
def up(tmp_path, monkeypatch):
    source = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(Path(rankwatch.__file__).parents[1] / package, source / package)
    detectors = source / "stream_processors/engine/detectors"
    (detectors / "short_steps.py").write_text(DETECTOR)
    insert(detectors / "__init__.py", IMPORT, before="from stream_processors.engine.detectors.slowdown ")
    insert(detectors / "__init__.py", "    ShortStepsDetector,\n", before="    HangDetector,\n")
    kinds = source / "rankwatch/_internal/model/kinds.py"
    insert(kinds, '    SHORT_STEPS = "short_steps"\n', before="    HANG = ")

    monkeypatch.chdir(source)
    monkeypatch.setenv("PYTHONPATH", str(source))
    with (
        start_up(tmp_path, "--no-agent") as up,
        Running(tmp_path, "simulate", "--gateway", up.grpc, "--step-s", 0.2, "--steps", 1000),
    ):
        yield up
        assert "Traceback" not in up.log()


def test_a_new_kind_takes_a_file_an_entry_and_a_line(up):
    [record] = wait_until(lambda: up.api("anomalies", kind="short_steps"), "the new anomaly")
    assert (record["state"], record["summary"]) == ("open", "The steps are too short.")
    assert up.api("anomalies", kind="hang") == []

    silence = {"kind": "short_steps", "reason": "It is by design.", "duration_s": 600}
    answer = httpx.post(f"{up.http}/api/v1/silences", json=silence, trust_env=False).raise_for_status()
    assert answer.json()["covers"] == [record["id"]]
    wait_until(lambda: up.api("anomalies", kind="short_steps")[0].get("silence"), "the engine to silence it")

    with chromium() as browser, watched_page(browser, up.http) as page:
        visit(page, "/silences")
        expect(page.get_by_label("Kind")).to_contain_text("Short steps")
        visit(page, "/anomalies")
        page.get_by_label("Kind").select_option(label="Short steps")
        page.get_by_role("link", name=record["summary"]).click()
        expect(page.locator("h1")).to_have_text(record["summary"])
        expect(card(page, "What to do")).to_contain_text("Use larger batches.")
        expect(page.locator("main").get_by_role("link", name="Capture", exact=True)).to_be_visible()
