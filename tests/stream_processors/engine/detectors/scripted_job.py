"""A job that a test moves second by second, to put its ranks in any position. Each rank has its own node."""

from collections import defaultdict

from rankwatch._internal.model.batches import FORMAT_VERSION, key_of
from rankwatch._internal.model.columns import pack
from rankwatch.v1 import events_pb2 as e
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine import Engine
from tests.stream_processors.engine.feeding import feed, incidents, job_summaries, utc_ns

START_S = 1_800_000_000
STEP = (("0", e.OP_ALL_GATHER, 1024), ("0", e.OP_ALL_REDUCE, 4096), ("0", e.OP_ALL_REDUCE, 4))


def doing(**samples):
    """Return samples by the lower-case names of their measures. By default the rank is idle."""
    named = {"cpu_used_ratio": 0.01, "loader_blocked_ratio": 0, "blocked_on_storage": 0, **samples}
    return {Measure.Value(f"MEASURE_{name.upper()}"): value for name, value in named.items()}


IDLE, BUSY = doing(), doing(cpu_used_ratio=1)


class ScriptedJob:
    """`step` lists the calls of one step as (group, op, size). A rank skips the groups that it is not in."""

    def __init__(self, ranks=4, *, timing="blocking", marks=True, source="table", step=STEP, **more):
        self.ranks, self.step, self.marks, self.source = range(ranks), step, marks, source
        self.timing = e.Timing.Value(f"TIMING_{timing.upper()}")
        self.groups = more.pop("groups", {"0": self.ranks} if step else {})
        self.world_size = more.pop("world_size", ranks)
        # Whether the agents report ends, the GPUs' queues and waiting calls.
        self.sees_ends = more.pop("sees_ends", True)
        assert not more
        self.states = dict.fromkeys(self.ranks, e.PROCESS_STATE_RUNNING)
        self.exits = {}
        self.now_s, self.disturbed, self.batches = 0, False, []
        self._entered, self._rows, self._marks = defaultdict(int), defaultdict(list), defaultdict(list)
        self._waiting, self._peers = {}, {}
        # The batches that were last fed, and their results.
        self._fed = [], []

    def train(self, seconds=40, samples=BUSY, *, steps_per_s=1, step_s=1):
        """End every wait, and make steps."""
        self._waiting, self._peers = {}, {}
        self._level()
        for second in range(seconds):
            for part in range(steps_per_s if second % step_s == step_s - 1 else 0):
                self._step(self.now_s + part / steps_per_s, 1 / steps_per_s)
            self.pause(1, samples)
        self.stopped_s = self.now_s
        return self

    def _level(self):
        for group, members in self.groups.items():
            highest = max(self._entered[rank, group] for rank in members)
            self._entered.update({(rank, group): highest for rank in members})

    def _step(self, start_s, length_s):
        for rank in self.ranks:
            for place, (group, op, size) in enumerate(self.step):
                if rank in self.groups[group]:
                    self._add_row(rank, group, op, size, start_s + length_s * (0.5 + 0.05 * place))
            if self.marks:
                self._marks[rank].append(int((start_s + 0.95 * length_s) * 1e9))

    def _add_row(self, rank, group, op, size, at_s):
        self._entered[rank, group] += 1
        start_ns = int(at_s * 1e9)
        end_ns = start_ns + 100_000 * (self.timing != e.TIMING_ENQUEUE)
        self._rows[rank].append(
            (self._place(rank, group), op, self._entered[rank, group], start_ns, end_ns, size)
        )

    def _place(self, rank, group):
        return [name for name in self.groups if self._has_called(rank, name)].index(group)

    def _has_called(self, rank, group):
        """An agent learns of a group at the rank's first call in it. Groups that no step uses come last."""
        in_steps = any(group == name for name, _, _ in self.step)
        return rank in self.groups[group] and (in_steps or self._entered[rank, group] > 0)

    def finish(self, ranks, group, op, size):
        """Make a call that ends."""
        for rank in ranks:
            self._add_row(rank, group, op, size, self.now_s + 0.01 * len(self._rows[rank]))
        return self

    def enter(self, ranks, group, op, size, line=0):
        """Make a call that does not end."""
        for rank in ranks:
            if self.timing == e.TIMING_ENQUEUE:
                self.finish([rank], group, op, size)
            else:
                self._entered[rank, group] += 1
            call = e.WaitingCall(membership=self._place(rank, group), seq=self._entered[rank, group])
            call.op, call.size_bytes = op, size
            if line:
                call.location.file, call.location.line = "train.py", line
            self._waiting.setdefault((rank, group), call)
        return self

    def wait_for(self, *absent):
        """Let the other ranks enter the first call of the next step."""
        return self.enter([rank for rank in self.ranks if rank not in absent], *self.step[0])

    def receive(self, rank, peer):
        self._peers[rank, "0"] = peer
        return self

    def pause(self, seconds, samples=IDLE, of=None):
        """Let time pass. `of` gives the ranks that have other samples."""
        for _ in range(seconds):
            self.now_s += 1
            self.batches += [self._batch(rank, (of or {}).get(rank, samples)) for rank in self.ranks]
        return self

    def _batch(self, rank, samples):
        batch = e.Batch(format_version=FORMAT_VERSION, node=f"node-{rank}", stream_id=1, sequence=self.now_s)
        batch.job.MergeFrom(e.Job(id="job", name="job", world_size=self.world_size))
        batch.clock.utc_offset_ns, batch.clock.error_ns = START_S * 10**9, 1000
        batch.start_ns, batch.end_ns = (self.now_s - 1) * 10**9, self.now_s * 10**9
        batch.disturbed = self.disturbed
        batch.layout.processes.add(
            rank=rank, incarnation=1, state=self.states[rank], exit=self.exits.get(rank)
        )
        progress = []
        for group, members in self.groups.items():
            if self._has_called(rank, group):
                place = {"group_rank": members.index(rank), "group_size": len(members)}
                batch.layout.memberships.add(source=self.source, group=group, timing=self.timing, **place)
                progress.append((len(progress), *self._progress(rank, group)))
                if self.sees_ends and (call := self._waiting.get((rank, group))):
                    batch.waiting_calls.append(call)
        for table, kind, names, rows in (
            ("progress", e.Progress, "membership entered completed awaited_peer device_queue", progress),
            (
                "operations",
                e.Operations,
                "membership op seq start_ns end_ns size_bytes",
                self._rows.pop(rank, []),
            ),
            (
                "marks",
                e.Marks,
                "process mark time_ns",
                [(0, e.MARK_STEP, at) for at in self._marks.pop(rank, [])],
            ),
            ("process_samples", e.Samples, "subject measure value", [(0, *each) for each in samples.items()]),
        ):
            if rows:
                columns = dict(zip(names.split(), zip(*rows, strict=True), strict=True))
                getattr(batch, table).CopyFrom(pack(kind, **columns))
        return batch

    def _progress(self, rank, group):
        entered, call = self._entered[rank, group], self._waiting.get((rank, group))
        if not self.sees_ends:
            return entered, -1, -1, 0
        queue = (e.DEVICE_QUEUE_PENDING if call else e.DEVICE_QUEUE_EMPTY) * (self.timing == e.TIMING_ENQUEUE)
        return entered, call.seq - 1 if call else entered, self._peers.get((rank, group), -1), queue

    def results(self, taken_over_at_s=None):
        if taken_over_at_s is None:
            if self._fed[0] != self.batches:
                self._fed = list(self.batches), feed(self.batches, finish=False)
            return self._fed[1]
        key, first, second = key_of(self.batches[0]), Engine(), Engine()
        before = feed(self.batches[: taken_over_at_s * len(self.ranks)], first, finish=False)
        second.restore(key, first.checkpoint(key))
        later = [batch for batch in self.batches if utc_ns(batch) >= first.replay_from_ns(key)]
        return before + feed(later, second, finish=False)

    def hangs(self):
        return [record for record in incidents(self.results()) if record.kind == "hang"]

    def hang(self, *, within_s):
        """Return the only hang, which must have been found so soon after the last step."""
        (found,) = self.hangs()
        assert 0 < found.detected_at.seconds - START_S - self.stopped_s <= within_s
        return found

    def summary(self):
        return job_summaries(self.results())[-1]
