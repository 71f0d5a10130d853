"""Captures several processes of this node over the same steps."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from edge_agent.captures.recorder.outcomes import Outcome, Progress
from edge_agent.captures.recorder.plan import AGREE_S, WHOLE_STEP_S, Plan
from edge_agent.captures.recorder.process_capture import ProcessCapture
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.captures.recorder.starts import StartPoint, propose
from edge_agent.captures.recorder.types import RECORDERS
from edge_agent.collector import Roots
from edge_agent.support.clock import NS_PER_S
from rankwatch.errors import RankwatchError

# Each process needs a few threads and two runs of py-spy. The largest nodes have 16 ranks.
MAX_PROCESSES = 64


def record(
    processes: Sequence[ProcessRef],
    plan: Plan,
    folder: Path,
    *,
    agree: Callable[[StartPoint], StartPoint] | None = None,
    on_progress: Callable[[Progress], None] = lambda _: None,
    cancel: threading.Event | None = None,
    utc_correction_ns: int = 0,
    roots: Roots | None = None,
) -> list[Outcome]:
    """Record each process into a folder of its own, and return their outcomes in order.

    `agree` gets this node's proposal once its ranks are ready, and returns the start for all nodes.
    Both are in UTC as `utc_correction_ns` corrects it. `on_progress` is called from several threads.
    """
    if not 0 < len(processes) <= MAX_PROCESSES:
        raise RankwatchError(f"A capture takes 1 to {MAX_PROCESSES} processes a node, not {len(processes)}.")
    if len({process.folder for process in processes}) < len(processes):
        raise RankwatchError("Two processes have the same rank and would share a folder: capture them apart.")
    cancel = cancel or threading.Event()
    captures = [ProcessCapture(each, plan, folder, on_progress, cancel) for each in processes]
    with ExitStack() as held, ThreadPoolExecutor(len(captures), "capture") as pool:
        counters = {
            name: held.enter_context(closing(RECORDERS[name].counters_class(processes, roots or Roots())))
            for name in plan.types
        }
        try:
            list(pool.map(lambda each: each.prepare(counters), captures))
            prepared_s = time.monotonic()
            for sampling in counters.values():
                sampling.wait_until_ready(prepared_s)
            start = _choose_start(captures, plan, agree, utc_correction_ns)
            return list(pool.map(lambda each: each.record(start, utc_correction_ns), captures))
        except BaseException:
            cancel.set()
            pool.shutdown()
            raise
        finally:
            with ThreadPoolExecutor(len(captures), "capture") as closers:
                list(closers.map(ProcessCapture.close, captures))


def _choose_start(
    captures: list[ProcessCapture],
    plan: Plan,
    agree: Callable[[StartPoint], StartPoint] | None,
    correction_ns: int,
) -> StartPoint:
    latest_steps = [step for each in captures if (step := each.latest_step())]
    own = propose(latest_steps, time.time_ns(), plan.start_delay_s)
    if agree is None:
        return own
    agreed = agree(replace(own, utc_ns=own.utc_ns + correction_ns))
    latest_ns = own.utc_ns + round((AGREE_S + WHOLE_STEP_S) * NS_PER_S)
    return replace(agreed, utc_ns=min(max(agreed.utc_ns - correction_ns, time.time_ns()), latest_ns))
