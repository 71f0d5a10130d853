"""The continuous mode: stacks sampled at a low rate, and kept on the node until someone asks for them."""

import contextlib
import dataclasses
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import msgspec

from edge_agent.captures.orders.statuses import failure
from edge_agent.captures.recorder.processes import ProcessRef
from edge_agent.captures.recorder.stacks.collapsed import as_bytes
from edge_agent.captures.recorder.stacks.sampling import StackSampler
from edge_agent.collector import Rank
from edge_agent.support.clock import NS_PER_S
from rankwatch._internal.captures.model import RankState
from rankwatch._internal.sqlite import open_database, transaction
from rankwatch.errors import RankwatchError
from rankwatch.v1.capture_pb2 import Status, Window

_SCHEMA = Path(__file__).with_name("stacks")
# Stacks are stored in slices of this length, so a past window is no more precise than this.
_SLICE_NS = 10 * NS_PER_S
# The reason why a sampler cannot start, such as missing privileges, seldom goes away sooner.
_RETRY_NS = 300 * NS_PER_S
_MAX_BYTES = 256 << 20
_OVERLAPS = "to_utc_ns > ?1 AND from_utc_ns < ?2"


class StackStore:
    """Samples stacks and stores them. Methods block, and one thread calls them all. The file opens lazily."""

    def __init__(self, path: Path, keep_s: float) -> None:
        self._path = path
        self._keep_ns = int(keep_s * NS_PER_S)
        self._held = contextlib.ExitStack()
        self._opened: sqlite3.Connection | None = None
        # Each sampler, with the start of its current slice.
        self._samplers: dict[Rank, tuple[StackSampler, int]] = {}
        self._failures: dict[Rank, tuple[str, int]] = {}
        self._pruned_ns = 0

    @property
    def _database(self) -> sqlite3.Connection:
        if self._opened is None:
            # Stacks show the inside of other users' jobs.
            self._path.touch(0o600)
            self._opened = self._held.enter_context(open_database(self._path, _SCHEMA))
        return self._opened

    def follow(self, ranks: Collection[Rank], now_ns: int) -> str:
        """Sample these ranks and no others. Return why one of them cannot be sampled."""
        self._failures = {
            rank: failed for rank, failed in self._failures.items() if rank in ranks and now_ns < failed[1]
        }
        for rank, (_, since_ns) in list(self._samplers.items()):
            if rank not in ranks or not 0 <= now_ns - since_ns < _SLICE_NS:
                self._cut(rank, now_ns, last=rank not in ranks)
        for rank in set(ranks) - self._samplers.keys() - self._failures.keys():
            try:
                self._samplers[rank] = StackSampler(ProcessRef(rank.pid, rank.rank)), now_ns
            except (RankwatchError, OSError) as error:
                self._failures[rank] = str(error), now_ns + _RETRY_NS
        if abs(now_ns - self._pruned_ns) >= _SLICE_NS and self._path.exists():
            self._prune(now_ns)
        return next((reason for rank, (reason, _) in self._failures.items() if rank in ranks), "")

    def _cut(self, rank: Rank, now_ns: int, *, last: bool = False) -> None:
        sampler, since_ns = self._samplers[rank]
        self._samplers[rank] = sampler, now_ns
        stacks = {}
        try:
            stacks = sampler.take()
        except (RankwatchError, OSError) as error:
            self._failures[rank], last = (str(error), now_ns + _RETRY_NS), True
        if last:
            del self._samplers[rank]
            sampler.close()
        if stacks and now_ns > since_ns:
            bare = msgspec.json.encode(dataclasses.replace(rank, environment={}, helper_pids=()))
            row = str(rank.incarnation), since_ns, now_ns, bare, zlib.compress(msgspec.json.encode(stacks))
            with transaction(self._database):
                self._database.execute("INSERT INTO slices VALUES (?, ?, ?, ?, ?)", row)

    def _prune(self, now_ns: int) -> None:
        self._pruned_ns, database = now_ns, self._database
        pages, free, size = (
            database.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("page_count", "freelist_count", "page_size")
        )
        with transaction(database):
            database.execute("DELETE FROM slices WHERE to_utc_ns < ?", (now_ns - self._keep_ns,))
            if (pages - free) * size > _MAX_BYTES:
                database.execute(
                    "DELETE FROM slices WHERE rowid IN "
                    "(SELECT rowid FROM slices ORDER BY rowid LIMIT (SELECT count(*) / 10 + 1 FROM slices))"
                )

    def ranks_in(self, window: Window, now_ns: int) -> list[Rank]:
        """Return the processes that have stacks in a window, ended ones too."""
        for rank, (_, since_ns) in list(self._samplers.items()):
            if since_ns < window.to_utc_ns and now_ns - since_ns > NS_PER_S:
                self._cut(rank, now_ns)
        if not self._path.exists():
            return []
        rows = self._database.execute(
            f"SELECT rank FROM slices WHERE {_OVERLAPS} GROUP BY incarnation",
            (window.from_utc_ns, window.to_utc_ns),
        )
        return [msgspec.json.decode(rank, type=Rank) for (rank,) in rows]

    def write(self, incarnation: int, window: Window, folder: Path) -> Status:
        """Write a process's stacks in a window to its folder. Slices at the edges count pro rata."""
        seconds: dict[str, float] = defaultdict(float)
        rows = self._database.execute(
            f"SELECT from_utc_ns, to_utc_ns, stacks FROM slices WHERE {_OVERLAPS} AND incarnation = ?3",
            (window.from_utc_ns, window.to_utc_ns, str(incarnation)),
        )
        spans = []
        for from_ns, to_ns, stacks in rows:
            spans.append((max(from_ns, window.from_utc_ns), min(to_ns, window.to_utc_ns)))
            share = (spans[-1][1] - spans[-1][0]) / (to_ns - from_ns)
            for stack, time_s in msgspec.json.decode(zlib.decompress(stacks)).items():
                seconds[stack] += time_s * share
        if not spans:
            return failure(folder.name, "Its stacks of that time have just expired.")
        folder.mkdir(exist_ok=True)
        (folder / "cpu.txt").write_bytes(as_bytes(seconds))
        covered_s = sum(end - start for start, end in spans) / NS_PER_S
        asked_s = (window.to_utc_ns - window.from_utc_ns) / NS_PER_S
        short = covered_s < asked_s - 2
        return Status(
            label=folder.name,
            state=RankState.DONE,
            progress_ratio=1,
            started_utc_ns=min(spans)[0],
            ended_utc_ns=max(spans)[1],
            notes=[f"There are stacks for {covered_s:,.0f} of the {asked_s:,.0f} s."] * short,
        )

    def close(self, now_ns: int) -> None:
        with self._held:
            for rank in list(self._samplers):
                with contextlib.suppress(RankwatchError, OSError):
                    self._cut(rank, now_ns, last=True)
