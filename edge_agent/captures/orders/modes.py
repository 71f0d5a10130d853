"""What the profiling modes do without an order: sample stacks, and report when a periodic capture is due."""

import asyncio
import sqlite3
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from edge_agent.captures.orders.continuous import StackStore
from edge_agent.captures.settings import CaptureSettings, ProfilingPolicy
from edge_agent.collector import Rank
from rankwatch._internal.captures.model import Mode
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Due

_T = TypeVar("_T")


class ModeScheduler:
    """Follows the policies from tick to tick, so a change needs no restart."""

    def __init__(self, settings: CaptureSettings, data_dir: Path) -> None:
        self._interval_ns = int(settings.interval_s * 1e9)
        self._stacks = StackStore(data_dir / "stacks.sqlite", settings.keep_stacks_s)
        self._thread = ThreadPoolExecutor(1, "stacks")
        self._following: Future[str] | None = None
        self._rounds: dict[str, int] = {}
        # Why a rank that should be sampled is not.
        self.problem = ""

    def on_tick(self, policies: Mapping[Rank, ProfilingPolicy], now_ns: int) -> list[Due]:
        """Update the continuous sampling, and return the jobs whose periodic capture has become due."""
        if self._following is None or self._following.done():
            if self._following:
                error = self._following.exception()
                self.problem = str(error) if error else self._following.result()
            sampled = {rank for rank, policy in policies.items() if policy.mode == Mode.CONTINUOUS}
            self._following = self._thread.submit(self._stacks.follow, sampled, now_ns)
        jobs = {rank.job.id: policy for rank, policy in policies.items() if policy.mode == Mode.PERIODIC}
        # Each job has its own offset in the interval, which is the same on all its nodes.
        before, self._rounds = self._rounds, {job: self._round(job, now_ns) for job in jobs}
        return [
            Due(job_id=job, types=policy.types, interval_s=self._interval_ns / 1e9)
            for job, policy in jobs.items()
            if self._rounds[job] > before.get(job, self._rounds[job])
        ]

    def _round(self, job_id: str, now_ns: int) -> int:
        return (now_ns + (zlib.crc32(job_id.encode()) * self._interval_ns >> 32)) // self._interval_ns

    async def with_stacks(self, function: Callable[[StackStore], _T]) -> _T:
        """Call a function on the stack store's thread. Raises `RankwatchError` or `OSError`."""
        try:
            return await asyncio.wrap_future(self._thread.submit(function, self._stacks))
        except sqlite3.Error as error:
            raise RankwatchError(f"The agent's stacks.sqlite cannot be read ({error}): delete it.") from error

    def close(self, now_ns: int) -> None:
        self._thread.submit(self._stacks.close, now_ns)
        self._thread.shutdown()
