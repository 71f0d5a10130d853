"""Reaching the probe for one capture, and letting it go afterwards."""

import time
from collections.abc import Mapping
from contextlib import ExitStack

from edge_agent.captures.recorder.capture_run import POLL_S, Course
from edge_agent.captures.recorder.in_process.connection import HangUpError, Line, open_line
from edge_agent.captures.recorder.in_process.session import Inside, TakePart
from edge_agent.captures.recorder.plan import FIRST_STEP_S, WHOLE_STEP_S
from edge_agent.probe.capture_wire import DONE
from rankwatch.errors import RankwatchError

# For a probe that came for this capture to leave.
_LEAVE_S = 2.0


class ProbeAccess:
    """Sets `inside` and `by_steps` of the course, or its `probe_problem`."""

    def __init__(self, course: Course) -> None:
        self._course = course
        # Keeps an attached probe in place until the end, whatever becomes of the capture's own line.
        self._anchor: Line | None = None
        self._has_attached = False

    def open(self, takers: Mapping[str, TakePart]) -> None:
        """Reach the probe, and learn the pace of the steps. `takers` has the files that it may send."""
        try:
            try:
                inside = self._reach(takers)
            except HangUpError:
                # The probe of the capture before was about to leave.
                if self._anchor:
                    self._anchor.close()
                inside = self._reach(takers)
            self._course.inside = inside
            self._await_steps(inside)
        except RankwatchError as error:
            self._course.lose_probe(error)

    def close(self) -> None:
        """Hang up, and see an attached probe off."""
        if self._course.inside:
            self._course.inside.close()
        if self._anchor:
            self._anchor.close()
        until = time.monotonic() + _LEAVE_S
        while self._has_attached and self._course.process.target.has_probe() and time.monotonic() < until:
            time.sleep(POLL_S)

    def _reach(self, takers: Mapping[str, TakePart]) -> Inside:
        course, plan = self._course, self._course.plan
        self._has_attached = not course.process.target.has_probe()
        self._anchor = open_line(course.process, may_attach=plan.may_attach, remedy=plan.remedy)
        with ExitStack() as lines:
            line = open_line(course.process, may_attach=plan.may_attach, remedy=plan.remedy)
            lines.callback(line.close)
            inside = Inside(line, course.subject, plan, course.windows, course.files, takers)
            lines.pop_all()
        return inside

    def _await_steps(self, inside: Inside) -> None:
        course, began = self._course, time.monotonic()
        while course.plan.steps and inside.status["has_torch"] and not course.cancel.is_set():
            course.by_steps = inside.pace is not None
            patience_s = WHOLE_STEP_S if inside.status["backward_passes"] else FIRST_STEP_S
            if course.by_steps or time.monotonic() - began > patience_s or inside.status["phase"] == DONE:
                return
            inside.listen(POLL_S)
