"""Connects to the probe for one capture, and releases it afterwards."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass

from edge_agent.captures.recorder.capture_run import POLL_S, CaptureRun
from edge_agent.captures.recorder.in_process.connection import (
    ProbeClosedError,
    ProbeConnection,
    connect_to_probe,
)
from edge_agent.captures.recorder.in_process.session import PartReceiver, ProbeSession
from edge_agent.captures.recorder.plan import FIRST_STEP_S, WHOLE_STEP_S
from edge_agent.probe.capture_wire import DONE
from rankwatch.errors import RankwatchError

# How long to wait for a probe that was attached for this capture to leave.
_LEAVE_S = 2.0


@dataclass
class ProbeAccess:
    """Sets `session` and `by_steps` of the run, or its `probe_problem`."""

    run: CaptureRun
    # A second connection keeps an attached probe in the job, even if the session's connection breaks.
    _anchor: ProbeConnection | None = None
    _has_attached: bool = False

    def open(self, receivers: Mapping[str, PartReceiver]) -> None:
        """Connect, and wait for a whole step. `receivers` names the files that the probe may send."""
        try:
            try:
                session = self._reach(receivers)
            except ProbeClosedError:
                # The probe of the previous capture was about to leave.
                if self._anchor:
                    self._anchor.close()
                session = self._reach(receivers)
            self.run.session = session
            self._await_steps(session)
        except RankwatchError as error:
            self.run.lose_probe(error)

    def close(self) -> None:
        """Close the connections, and wait for an attached probe to leave."""
        if self.run.session:
            self.run.session.close()
        if self._anchor:
            self._anchor.close()
        until = time.monotonic() + _LEAVE_S
        while self._has_attached and self.run.process.target.has_probe() and time.monotonic() < until:
            time.sleep(POLL_S)

    def _reach(self, receivers: Mapping[str, PartReceiver]) -> ProbeSession:
        run, plan = self.run, self.run.plan
        self._has_attached = not run.process.target.has_probe()
        self._anchor = connect_to_probe(run.process, may_attach=plan.may_attach, remedy=plan.remedy)
        with ExitStack() as on_error:
            connection = connect_to_probe(run.process, may_attach=plan.may_attach, remedy=plan.remedy)
            on_error.callback(connection.close)
            session = ProbeSession(connection, run.process.ref, plan, run.windows, run.files, receivers)
            on_error.pop_all()
        return session

    def _await_steps(self, session: ProbeSession) -> None:
        run, began = self.run, time.monotonic()
        while run.plan.steps and session.status["has_torch"] and not run.cancel.is_set():
            run.by_steps = session.latest_step is not None
            timeout_s = WHOLE_STEP_S if session.status["backward_passes"] else FIRST_STEP_S
            if run.by_steps or time.monotonic() - began > timeout_s or session.status["phase"] == DONE:
                return
            session.listen(POLL_S)
