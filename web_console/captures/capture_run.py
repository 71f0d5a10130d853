"""Runs one capture from its order to its outcome. Every wait has a timeout."""

import asyncio
import contextlib
import itertools
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Any

from rankwatch._internal.captures.model import Capture, CaptureState, Origin, RankState
from rankwatch._internal.captures.orders import FORMAT_VERSION, OrderBus
from rankwatch.v1.capture_pb2 import Cue, Locate, Order, Start, Statuses, Subject, Window
from web_console.captures import search

# During a capture, an agent reports every few seconds. This is longer than a gateway takes to restart.
_SILENCE_S = 45.0
# Enough for two recording windows of the maximum length, and then a slow upload.
_LONGEST_S = 1800.0
# Agents wait 20 s for their cue. Attaching and importing the profiler take a few seconds.
_READY_S = 15.0
_CUE_LEAD_S = 2.0
_ORDER_TTL_S = 30.0
# With this many nodes in an order, each order stays small and a large job still needs few messages.
_NODES_PER_ORDER = 32
_CHECK_S = 0.1
_LATEST_NS = 2**62


class CaptureRun:
    """Sends one capture's orders, and watches its record while the agents' reports update it."""

    def __init__(self, capture: Capture, bus: OrderBus, *, sole_gateway: bool) -> None:
        self.capture = capture
        self.search = search.TargetSearch(capture, sole_gateway=sole_gateway)
        self._bus = bus
        self._last_seen_s: dict[str, float] = {}
        self._proposals: dict[str, Cue] = {}

    async def start(self) -> None:
        """Find the processes and tell them to get ready. Raises `RankwatchError` or `OSError`."""
        request, target, node = self.capture.request, self.search.target, self.search.node
        past = None
        if request.past_s:
            end_ns = int((request.until or self.capture.created_at).timestamp() * 1e9)
            end_ns = max(0, min(end_ns, _LATEST_NS))
            past = Window(from_utc_ns=end_ns - int(request.past_s * 1e9), to_utc_ns=end_ns)
        locate = Locate(**target._asdict(), periodic=self.capture.origin == Origin.PERIODIC, past=past)
        await self._send([node] if node else [], search.LIMIT_S, locate=locate)
        await _until(self.search.is_over)
        by_node: dict[str, list[Subject]] = {}
        for subject in self.search.choose():
            by_node.setdefault(subject.node, []).append(subject)
        self.capture.state = CaptureState.RUNNING
        nodes = iter(by_node)
        while some := list(itertools.islice(nodes, _NODES_PER_ORDER)):
            start = Start(
                subjects=[subject for node in some for subject in by_node[node]],
                types=request.types,
                steps=request.steps or 0,
                seconds=request.seconds or 0,
                native=request.native,
                max_events=request.max_events or 0,
                python_calls=request.python_calls,
                dump=request.dump,
                past=past,
                cued=len(by_node) > 1,
            )
            await self._send(some, start=start)

    async def cue(self) -> None:
        """Wait until every node has proposed a start. Then send the latest proposal to all of them."""
        request = self.capture.request
        if request.dump or request.past_s or len({rank.node for rank in self.capture.ranks} - {""}) < 2:
            return
        await _until(lambda elapsed_s: elapsed_s >= _READY_S or self._busy_nodes() <= self._proposals.keys())
        if not (proposals := self._proposals.values()):
            return
        cue = Cue(utc_ns=max(each.utc_ns for each in proposals))
        if cue.utc_ns <= time.time_ns():
            # The proposals are in the past, because the other nodes waited for one that never got ready.
            cue.utc_ns = time.time_ns() + int(_CUE_LEAD_S * 1e9)
        elif self.capture.job_id and len(groups := {each.group for each in proposals if each.group}) == 1:
            # A rank that does not know the group starts at `utc_ns`. So do all ranks if there are several
            # jobs.
            cue.group, cue.seq = groups.pop(), max(each.seq for each in proposals)
        await self._send(self._busy_nodes(), cue=cue)

    async def follow(self) -> None:
        """Wait for each rank's outcome. Fail the ranks whose agent stops reporting or takes too long."""
        began_s = time.monotonic()

        def ended(elapsed_s: float) -> bool:
            for rank in self.capture.ranks:
                if rank.finished:
                    continue
                if time.monotonic() > self._last_seen_s.get(rank.node, began_s) + _SILENCE_S:
                    reason = f"The agent on {rank.node} has been silent for {_SILENCE_S:g} s."
                elif elapsed_s > _LONGEST_S:
                    reason = f"It had not arrived after {_LONGEST_S / 60:g} minutes."
                else:
                    continue
                rank.state, rank.message = RankState.FAILED, f"{reason} Files that still come will be added."
            return not self._busy_nodes()

        await _until(ended)

    async def cancel(self, nodes: Iterable[str]) -> None:
        """Order the agents to stop. An agent that misses the order finds out at its next report."""
        with contextlib.suppress(OSError):
            await self._send(nodes, _CUE_LEAD_S, cancel={})

    def note_activity(self, node: str, statuses: Statuses | None = None) -> None:
        """Record that a node's agent is alive, and the start that it proposes, if any."""
        self._last_seen_s[node] = time.monotonic()
        if statuses and statuses.HasField("proposal"):
            self._proposals[node] = statuses.proposal

    def _busy_nodes(self) -> set[str]:
        return {rank.node for rank in self.capture.ranks if not rank.finished}

    async def _send(self, nodes: Iterable[str], ttl_s: float = _ORDER_TTL_S, **kind: Any) -> None:
        await self._bus.send(new_order(self.capture.id, nodes, ttl_s, **kind))


def new_order(capture_id: str, nodes: Iterable[str], ttl_s: float, **kind: Any) -> Order:
    """Return an order for the agents of `nodes`, or for all agents if there are none."""
    return Order(
        format_version=FORMAT_VERSION,
        id=secrets.token_hex(8),
        capture_id=capture_id,
        expires_utc_ns=time.time_ns() + int(ttl_s * 1e9),
        nodes=nodes,
        **kind,
    )


async def _until(condition: Callable[[float], bool]) -> None:
    began_s = time.monotonic()
    while not condition(time.monotonic() - began_s):  # noqa: ASYNC110
        await asyncio.sleep(_CHECK_S)
