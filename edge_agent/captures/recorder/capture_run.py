"""The state of one process's capture, which the capture types share."""

import threading
import time
from dataclasses import dataclass, field

from edge_agent.captures.recorder.files import CaptureFiles
from edge_agent.captures.recorder.in_process.session import ProbeSession
from edge_agent.captures.recorder.plan import Plan
from edge_agent.captures.recorder.processes import ProcessInfo
from rankwatch.errors import RankwatchError

POLL_S = 0.05
# A dying process closes its sockets before the kernel shows it as ended.
_DYING_S = 1.0


@dataclass
class CaptureRun:
    """What has happened so far in the capture of one process."""

    process: ProcessInfo
    plan: Plan
    files: CaptureFiles
    cancel: threading.Event
    # How many windows are recorded, one after another.
    windows: int
    session: ProbeSession | None = None
    by_steps: bool = False
    # Why the probe cannot be used, and why the capture was cut short.
    probe_problem: str = ""
    early_stop: str = ""
    notes: list[str] = field(default_factory=list)
    # The window that the types share, in Unix time, and whether it ended before any early stop.
    start_ns: int = 0
    end_ns: int = 0
    window_finished: bool = False

    def lose_probe(self, error: RankwatchError) -> None:
        """Go on without the probe, and check whether the process has exited too."""
        self.by_steps, until = False, time.monotonic() + _DYING_S
        while self.session and self.process.is_alive and time.monotonic() < until:
            time.sleep(POLL_S)
        if self.process.is_alive:
            self.probe_problem = str(error)
        else:
            self.probe_problem = self.early_stop = f"PID {self.process.pid} exited during the capture."
