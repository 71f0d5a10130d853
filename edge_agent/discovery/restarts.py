"""Follows a job that has no rendezvous of its own through a restart, as by a shell loop or systemd."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from edge_agent.discovery import procfs
from edge_agent.discovery.rank_finder import Worker
from edge_agent.discovery.table import Process, ProcessTable, read_arguments

# A command that starts again within this time is a restart. A later one is someone's next run.
_RESTART_S = 60.0
# The agent sees an end up to this much too late. A command that started earlier ran beside the other.
_LATE_S = 5.0
# How long a restarted command may take to load its data and become a job again.
_KEEP_S = 3600.0


class _Run(NamedTuple):
    command: tuple[object, ...]
    first_root: Process
    # Only a job of several ranks or a named process counts: a user may run one small script many times.
    is_followed: bool = False
    ended_s: float = 0.0


class Restarts:
    """A new process tree continues one that has just ended, if the same parent runs the same command."""

    def __init__(self) -> None:
        self._running: dict[Process, _Run] = {}
        self._ended: list[_Run] = []

    def link(
        self, workers: Sequence[Worker], sizes: Mapping[Process, int], table: ProcessTable
    ) -> list[Worker]:
        """Return the workers, each with the top process of its job's first attempt."""
        self._ended = [run for run in self._ended if table.now_s - run.ended_s < _KEEP_S]
        roots = {worker.root for worker in workers if worker.guessed and not worker.launcher}
        for root, run in list(self._running.items()):
            if table.processes.get(root.pid) is not root:
                if run.is_followed:
                    self._ended.append(run._replace(is_followed=False, ended_s=table.now_s))
                # Its workers may live on for a moment.
                self._running[root] = run._replace(is_followed=False)
                if root not in roots:
                    del self._running[root]
        for root in roots:
            if table.processes.get(root.pid) is root:
                run = self._running.get(root) or self._begin(root)
                several = sizes.get(root, 1) > 1
                self._running[root] = run._replace(is_followed=run.is_followed or several or bool(root.named))
        firsts = {root: run.first_root for root, run in self._running.items()}
        return [worker._replace(first_root=firsts.get(worker.root, worker.root)) for worker in workers]

    def _begin(self, root: Process) -> _Run:
        # A container's runtime gives each restart of a server a new parent.
        command = (root.uid, None if root.named else root.stat.parent, root.arguments or read_arguments(root))
        started_s = root.stat.start_ticks / procfs.TICKS_PER_S
        for run in reversed(self._ended):
            if run.command == command and -_LATE_S < started_s - run.ended_s < _RESTART_S:
                self._ended.remove(run)
                return run._replace(is_followed=True)
        return _Run(command, root)
