"""Runs one job's detectors in order, and hands their verdicts to its incidents."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rankwatch.anomalies import Anomaly
from stream_processors.engine.detectors import DETECTORS
from stream_processors.engine.detectors.base import View
from stream_processors.engine.detectors.hang.detector import HangDetector
from stream_processors.engine.detectors.slowdown import SlowdownDetector
from stream_processors.engine.results.incidents import Context, Incidents
from stream_processors.engine.steps.baseline import BASELINE_STEPS


class DetectorChain:
    def __init__(self) -> None:
        self._detectors = [build() for build in DETECTORS]
        # The job's summary also reports a rise that is too small for an incident.
        self.slowdown = next(each for each in self._detectors if isinstance(each, SlowdownDetector))
        # It also reports a stall that is not yet a hang.
        self.hang = next(each for each in self._detectors if isinstance(each, HangDetector))

    def run(self, view: View, incidents: Incidents, context: Context) -> Iterator[Anomaly]:
        # Most jobs are healthy most of the time, so skip the incidents while there are none.
        has_incident = incidents.open_count() > 0
        for detector in self._detectors:
            view.open_subjects = incidents.open_subjects(detector.name) if has_incident else {}
            verdict = detector.evaluate(view)
            has_incident = has_incident or bool(verdict and verdict.findings)
            if has_incident:
                if verdict:
                    if verdict.findings:
                        context = replace(context, measured_cost=_measured_cost(view))
                    yield from incidents.apply(detector.name, verdict, context)
                view.explained = max(view.explained, incidents.cost(detector.name))

    def save(self) -> dict[str, Any]:
        return {detector.name: detector.state for detector in self._detectors}

    def load(self, saved: dict[str, Any]) -> None:
        for detector in self._detectors:
            detector.state.restore(saved.get(detector.name, {}))


def _measured_cost(view: View) -> float:
    step, usual = view.window.step_time(BASELINE_STEPS), view.baseline.usual_s
    return 1 - usual / step if step > usual else 0.0
