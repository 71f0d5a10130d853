"""The job's process groups, and sequence numbers for their collectives that are equal on all ranks.

Numbers come from each backend's own counter, which also counts calls from C++ code such as DDP. Gloo counts
sends and receives too. These differ between ranks, so the probe subtracts them.
"""

from __future__ import annotations

import itertools
import pickle
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from .. import wire
from .flight_recorder import FlightRecorder, NcclGroup, delay_gc
from .flight_records import Entry, GpuQueue
from .waiting_calls import may_dump_stacks, waiting_call

# Megatron creates a few dozen groups per rank. The limit keeps a report within one message.
MAX_GROUPS = 128
# A rank rarely waits in more than a few groups at once. This limit also keeps a report within one message.
MAX_WAITING_CALLS = 16
UNKNOWN = -1
# Reading gloo's Flight Recorder entries takes about 50 ms, so wait until a group has stalled for two seconds.
_REPORTS_BEFORE_ENTRIES = 8
# NCCL's Flight Recorder is read only after five seconds with no progress, which is rare in a healthy job.
_REPORTS_BEFORE_NCCL_ENTRIES = 20

_UNKNOWN_QUEUE = GpuQueue(wire.QUEUE_UNSPECIFIED)

_ids = itertools.count()


class Group:
    """One backend of one process group."""

    def __init__(self, id_: int, process_group: Any, backend: Any, counter: str, saw_creation: bool) -> None:
        self.id = id_
        self.counter = counter
        self.rank, self.size = process_group.rank(), process_group.size()
        self.is_gloo = backend.name() == "gloo"
        self.name = str(process_group.group_name) if self.is_gloo else NcclGroup(process_group, backend).name
        # Gloo's `wait` blocks the host until the operation ends. NCCL's `wait` only orders GPU streams.
        self.timing = wire.BLOCKING if self.is_gloo else wire.ENQUEUE
        self.read_counter = backend._get_sequence_number_for_group
        # The group's id in NCCL's Flight Recorder, and how far the GPU has got.
        self.uid = UNKNOWN if self.is_gloo else getattr(backend, "uid", UNKNOWN)
        self.queue = _UNKNOWN_QUEUE
        self.first_count = 0 if saw_creation else self.read_counter()
        # How much sends and receives have added to the counter, and whether one is in progress now.
        self.skipped = 0
        self.skipping = False
        self.per_message: int | None = None
        # (counter, skipped) after each send or receive, until `base` is known. See `wire.GroupState.base`.
        self.skips: list[tuple[int, int]] | None = [] if self.is_gloo and self.first_count else None
        self.base = 0 if self.skips is None else UNKNOWN
        # True if the base could not be looked up. It is then right only if nothing was sent or received.
        self.base_is_assumed = False
        # Counts of sends and receives by (op, peer). None if the probe may have missed some.
        untouched = saw_creation or (self.is_gloo and not self.first_count)
        self.messages: dict[tuple[int, int], int] | None = {} if untouched else None
        # The peer of each send or receive that may be unfinished, by a weak reference to its work.
        self.exchanges: dict[int, tuple[Any, int]] = {}
        self.entered = UNKNOWN
        self.reports_unmoved = 0
        self.completed = 0 if saw_creation and self.is_gloo else UNKNOWN
        # The highest number that has a row.
        self.recorded = UNKNOWN
        # The oldest unfinished collective, and `progress` at the time when it was looked up.
        self.waiting_call: wire.WaitingCall | None = None
        self.looked_up_at = (UNKNOWN, UNKNOWN)

    @property
    def progress(self) -> tuple[int, int]:
        return self.entered, self.completed

    @property
    def needs_lookup(self) -> bool:
        """Whether a collective is unfinished, and the group has moved since the last look at its entries."""
        return self.completed < self.entered and self.looked_up_at != self.progress

    def number(self) -> int:
        """Return the number of the latest collective, before the base is subtracted."""
        return self.read_counter() - self.skipped  # type: ignore[no-any-return]

    def skip(self, count_before: int, collectives: int) -> None:
        """Keep a call's increase of the counter out of the numbering, except for `collectives` of it."""
        count = self.read_counter()
        self.skipped += count - count_before - collectives
        skips = self.skips
        if skips is not None:
            skips.append((count, self.skipped))
        elif self.base_is_assumed and count != count_before:
            self.base = UNKNOWN
        self.skipping = False

    def skip_message(self, count_before: int) -> None:
        """Call `skip` for a send or receive. Once the base is settled, remember how much one of them adds."""
        skipped = self.skipped
        self.skip(count_before, 0)
        if self.skips is None:
            self.per_message = self.skipped - skipped

    def lose_count(self) -> None:
        """Stop numbering, after a call that failed at an unknown point."""
        self.messages, self.skips, self.skipping = None, None, False
        if self.is_gloo:
            self.base = UNKNOWN

    def advance(self) -> bool:
        """Update `entered` from the probe's thread, and return whether it changed."""
        skipped, was, old_skips = self.skipped, self.entered, len(self.skips or ())
        if not self.skipping:
            number = self.number()
            if not self.skipping and self.skipped == skipped:
                self.entered = number
                if self.skips and number == self.first_count:
                    del self.skips[: max(old_skips - 1, 0)]
        self.reports_unmoved = self.reports_unmoved + 1 if self.entered == was else 0
        return self.entered != was

    def set_entries(self, entries: list[Entry]) -> None:
        """Update a gloo group's progress from the entries of the Flight Recorder."""
        own = [entry for entry in entries if entry["process_group"][0] == self.name]
        self.waiting_call = None
        if own and not self.skipping:
            unfinished = [entry for entry in own if not entry["retired"]]
            self.completed = max(self.completed, self.entered - len(unfinished))
            if oldest := next((entry for entry in unfinished if not entry["is_p2p"]), None):
                number = self.entered - (own[-1]["collective_seq_id"] - oldest["collective_seq_id"])
                self.waiting_call = waiting_call(self.id, max(number, UNKNOWN), oldest, blocks_host=True)
        self.looked_up_at = self.progress

    def awaited_peer(self) -> int:
        """Return the peer of the oldest unfinished send or receive."""
        for key, (reference, peer) in self.exchanges.copy().items():
            work = reference()
            if work is not None and not work.is_completed():
                return peer
            if self.exchanges.get(key, (None,))[0] is reference:
                self.exchanges.pop(key, None)
        return self.queue.awaited_peer

    def set_queue(self, queue: GpuQueue) -> None:
        """Update an NCCL group's progress from the state of its queue on the GPU."""
        self.queue = queue
        if queue.state == wire.QUEUE_UNSPECIFIED:
            self.completed = UNKNOWN
        else:
            self.completed = self.entered if queue.first_unfinished is None else queue.first_unfinished - 1


class Groups:
    """All groups of the process. This class keeps no group alive after the job has destroyed it."""

    def __init__(self, torch: Any, recorder: FlightRecorder, on_new: Callable[[], None]) -> None:
        self._torch = torch
        self._recorder = recorder
        self._messages = self._reports_unmoved = 0
        self._on_new = on_new
        self._is_closed = False
        self._native = torch._C._distributed_c10d
        self._c10d = torch.distributed.distributed_c10d
        self._older = weakref.WeakSet(self._registered())
        # By the process group's `id`: its backends for the CPU and the GPU, and weak references to it.
        self._known: dict[int, tuple[Group | None, Group | None, Any]] = {}
        # By the same `id`: the backend of each process group that has only one.
        self.sole: dict[int, Group] = {}

    def find(self, process_group: Any, on_gpu: bool) -> Group | None:
        """Return the backend that serves a call, or None if that backend keeps no counter."""
        return (self._known.get(id(process_group)) or self._add(process_group))[on_gpu]

    def known(self) -> list[Group]:
        return list(dict.fromkeys(g for entry in self._known.copy().values() for g in entry[:2] if g))

    def states(self, messages: int) -> list[wire.GroupState]:
        """Return each group's progress, even during a hang. `messages` counts all sends and receives."""
        for process_group in self._registered():
            self.find(process_group, False)
        groups = self.known()
        unmoved = [group for group in groups if not group.advance()]
        stalled = [group for group in unmoved if group.is_gloo and group.completed < group.entered]
        self._complete_from_statuses(stalled)
        self._complete_from_entries(
            [group for group in stalled if group.reports_unmoved >= _REPORTS_BEFORE_ENTRIES]
        )
        on_gpu = [group for group in groups if not group.is_gloo]
        has_moved = messages != self._messages or not all(group.reports_unmoved for group in on_gpu)
        self._messages, self._reports_unmoved = messages, 0 if has_moved else self._reports_unmoved + 1
        self._follow_queues(on_gpu)
        self._find_bases(groups)
        return [
            {
                "id": group.id,
                "name": group.name,
                "counter": group.counter,
                "rank": group.rank,
                "size": group.size,
                "timing": group.timing,
                "base": group.base,
                "entered": group.entered,
                "completed": min(group.completed, group.entered),
                "awaited_peer": group.awaited_peer(),
                "device_queue": group.queue.state,
            }
            for group in groups
        ]

    def waiting_calls(self) -> list[wire.WaitingCall]:
        """Return the oldest unfinished collective of each group that has stalled."""
        calls = (group.waiting_call for group in self.known() if group.looked_up_at == group.progress)
        return [call for call in calls if call][:MAX_WAITING_CALLS]

    def close(self) -> None:
        """Release the backends. A wrapper that the job still holds then finds no group."""
        self._is_closed = True
        self._known.clear()
        self.sole.clear()

    def _registered(self) -> list[Any]:
        return list(self._c10d._world.pg_map)

    def _add(self, process_group: Any) -> tuple[Group | None, Group | None, Any]:
        key, known = id(process_group), self._known
        # If torch has not registered a group, its ranks may not agree on its name.
        if self._is_closed or process_group not in self._c10d._world.pg_map or len(known) >= MAX_GROUPS:
            return None, None, None
        self._on_new()
        backends = {}
        for device in getattr(process_group, "_device_types", ()):
            backend = process_group._get_backend(device)
            if backend.name() in ("gloo", "nccl"):
                backends[backend.name()] = backend
        saw_creation = process_group not in self._older
        made = {
            name: Group(next(_ids), process_group, backend, name * (len(backends) > 1), saw_creation)
            for name, backend in backends.items()
        }
        gloo, nccl = made.get("gloo"), made.get("nccl")
        # `dict.pop` takes the dead reference as its default, so no Python code runs in the callback.
        references = [weakref.ref(process_group, partial(table.pop, key)) for table in (known, self.sole)]
        entry = known.setdefault(key, (gloo or nccl, nccl or gloo, references))
        if entry[0] is not None and entry[0] is entry[1]:
            self.sole[key] = entry[0]
        return entry

    def _follow_queues(self, on_gpu: list[Group]) -> None:
        """The host does not see NCCL's operations end, so read the Flight Recorder each second in a stall."""
        overdue = self._reports_unmoved - _REPORTS_BEFORE_NCCL_ENTRIES
        record = self._recorder.read() if on_gpu and overdue >= 0 and overdue % 4 == 0 else None
        if record or overdue < 0:
            for group in on_gpu:
                group.set_queue(record.queue(group.uid) if record else _UNKNOWN_QUEUE)
        # One report before the next reading, so that regular readings cannot use up the time for dumps.
        if overdue >= 0 and overdue % 4 == 3:
            self._look_up_on_gpu([g for g in on_gpu if g.needs_lookup and g.queue.first_unfinished])

    def _look_up_on_gpu(self, stalled: list[Group]) -> None:
        if not stalled or (entries := self._recorder.unfinished_entries()) is None:
            return
        for group in stalled:
            number = group.completed + 1
            own = (entry for entry in entries if entry["pg_id"] == group.uid and not entry["is_p2p"])
            oldest = next((entry for entry in own if entry["collective_seq_id"] == number), None)
            group.waiting_call = waiting_call(group.id, number, oldest, blocks_host=False) if oldest else None
            group.looked_up_at = group.progress

    def _gloo_record(self, with_entries: bool) -> dict[str, Any]:
        return pickle.loads(self._gloo_dump(with_entries, False))  # type: ignore[no-any-return]

    def _gloo_dump(self, with_entries: bool, with_stacks: bool) -> bytes:
        function = getattr(self._native, "_dump_fr_trace", None)
        return function(with_entries, with_stacks, False) if function else pickle.dumps({})

    def _complete_from_statuses(self, stalled: list[Group]) -> None:
        """Find in gloo's Flight Recorder the collectives that ended without the probe seeing it."""
        if not stalled:
            return
        statuses = [
            (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for status in self._gloo_record(False).get("pg_status", {}).values()
        ]
        for group in (group for group in stalled if not group.skipping):
            # Statuses have no group name. If several have this count, use the status that is furthest behind.
            count = group.entered + group.skipped
            behind = [queued - max(done, 0) for queued, done in statuses if queued == count]
            if behind or (statuses and all(queued == done for queued, done in statuses)):
                group.completed = max(group.completed, group.entered - max(behind, default=0))

    def _complete_from_entries(self, stalled: list[Group]) -> None:
        """Count unfinished entries. A status is not enough, because gloo's collectives end in any order."""
        doubtful = [group for group in stalled if group.needs_lookup]
        if not doubtful:
            return
        dump = self._gloo_dump(True, may_dump_stacks(self._torch))
        with delay_gc(dump):
            entries = pickle.loads(dump).get("entries", [])
            for group in doubtful:
                group.set_entries(entries)
            del entries

    def _find_bases(self, groups: list[Group]) -> None:
        """For gloo groups older than the probe, find how many sends and receives their counters include."""
        groups = [group for group in groups if group.skips is not None and group.entered > group.first_count]
        if not groups:
            return
        entries = self._gloo_record(True).get("entries", ())
        latest = {entry["process_group"][0]: entry for entry in entries}
        for group in groups:
            skips, entry = group.skips or [], latest.get(group.name)
            if entry is not None and entry["op_id"] > group.first_count:
                skipped = [0] + [total for after, total in skips if after < entry["op_id"]]
                group.base = entry["op_id"] - skipped[-1] - entry["collective_seq_id"]
            elif not skips:
                group.base, group.base_is_assumed = 0, True
            group.skips = None
