"""Decides where a job's steps end.

One reference rank sets the cuts for all: a step ends when the last collective that this rank entered in it
ends. Between two cuts, every rank does one whole round of its work, wherever it is in a pipeline. So the
ranks' own step counts are not needed.
"""

from collections.abc import Callable

import numpy as np

from rankwatch._internal.model.columns import Array, Columns
from rankwatch.v1.events_pb2 import Mark
from stream_processors.engine.steps.host_pauses import HostPauses
from stream_processors.engine.steps.interruptions import (
    BACKWARD,
    interrupted_step,
    signatures,
    usual_signature,
)
from stream_processors.engine.steps.period import find_period
from stream_processors.engine.support.arrays import append, select

# Enough for four steps of 2,000 operations.
_HISTORY = 8192
# The search for a period stops after this long and this many steps. Otherwise a job that logs every hundred
# steps would end up with a period of a hundred steps.
_SETTLED_S = 30.0
_SETTLED_STEPS = 16
_LONGEST_STEP_S = 600.0
# With neither marks nor a period after this many operations, slices of time stand in for steps.
_SLICE_AFTER_OPERATIONS = 64
_SLICE_S = 2.0
# If there is no pattern after this many passes and this long, the busiest channel's calls are irregular.
_IRREGULAR_AFTER_PASSES = 24
_IRREGULAR_AFTER_S = 10.0
# A channel is thinned when this many of its numbers are missing from one evaluation, and a quarter of all.
_THINNED_NUMBERS = 32
_MARKED = (Mark.MARK_GRADIENTS_QUEUED, Mark.MARK_STEP)


class StepCutter:
    """Follows one reference rank. All times are on its node's clock."""

    def __init__(self, reference_rank: int) -> None:
        self.reference_rank = reference_rank
        # marks, backward (a pattern with backward passes), pattern or slices. Empty until known.
        self.basis = ""
        # Channels whose collectives were seen to run while the reference rank kept working.
        self.overlapped: set[int] = set()
        self.pauses = HostPauses()
        self._history: Columns = {}
        self._marks = {mark: np.zeros(0) for mark in (*_MARKED, Mark.MARK_BACKWARD)}
        self.mark: Mark.ValueType | None = None
        self._period: int | None = None
        self._settled = False
        self._ignored: list[int] = []
        self._seen = self._searched_at = 0
        self._trains = False
        self._search_by = -np.inf
        # The start of the operation that ended the last step.
        self._cut_after = -np.inf
        self._last_basis = ""
        self._last_pass = -np.inf
        # Of a settled pattern: its signature, and for how much longer it has fitted than not.
        self._signature, self._fitted_s = 0, 0.0

    @property
    def is_searching(self) -> bool:
        """Whether the rule for the cuts may still change."""
        return self.mark is None and not self._settled and self.basis != "slices"

    def add(self, operations: Columns, marks: Columns) -> None:
        """Take in the reference rank's operations (channel, token, p2p, start, end) and its marks."""
        if marks:
            for mark, times in self._marks.items():
                self._marks[mark] = np.append(times, marks["time"][marks["mark"] == mark])[-_HISTORY:]
            self.mark = next((m for m in _MARKED if m == self.mark or len(self._marks[m])), None)
        if not operations or not len(operations["start"]):
            return
        if self.mark is None:
            passes = self._backward_passes(operations["start"].max())
            if self._ignored:
                operations = select(operations, ~np.isin(operations["channel"], self._ignored))
            operations = append(passes, operations)
        if len(operations["start"]):
            self._seen += len(operations["start"])
            history = append(self._history, operations)
            self._history = select(history, np.argsort(history["start"], kind="stable"))

    def _backward_passes(self, until: float) -> Columns:
        """Return as operations the passes up to a time. Marks may come sooner than the rows before them."""
        times = self._marks[Mark.MARK_BACKWARD]
        if not len(times):
            return {}
        times, self._marks[Mark.MARK_BACKWARD] = times[times <= until], times[times > until]
        if len(times) and not self._trains:
            self._trains = True
            self._search_again()
        same = np.full(len(times), BACKWARD)
        return {"channel": same, "token": same, "p2p": same > 0, "start": times, "end": times}

    def note_numbers(self, channel: Array, seq: Array) -> None:
        """Ignore a channel whose rows are thinned, because it has no pattern. Backward passes replace it."""
        if self.mark is not None or not self._trains or len(seq) < _THINNED_NUMBERS:
            return
        for each in np.setdiff1d(channel, self._ignored).tolist():
            numbers = seq[(channel == each) & (seq >= 0)]
            skips = np.count_nonzero(np.diff(np.sort(numbers)) > 1)
            if skips >= max(_THINNED_NUMBERS / 2, len(numbers) / 4):
                self._ignore(each)
                self._search_again()

    def _ignore(self, channel: int) -> None:
        self._ignored.append(channel)
        if self._history:
            self._history = select(self._history, self._history["channel"] != channel)
            self._seen = self._searched_at = len(self._history["start"])

    def _search_again(self) -> None:
        self._settled, self._period, self._searched_at = False, None, 0
        self.basis = "slices" if self.basis == "slices" else ""

    def cuts(self, subgroups: Callable[[], Array], *, final: bool) -> tuple[Array, bool]:
        """Return the new ends of steps, and whether earlier steps were cut by another rule.

        `subgroups` gives the reference rank's channels that are smaller than the job.
        """
        if not self._history or not len(self._history["start"]):
            return np.zeros(0), False
        rule = (self.basis, self._period)
        if self.mark is None:
            self._search(subgroups)
        else:
            self.basis, self._period, self._settled = "marks", None, True
        start = self._history["start"]
        first = int(np.searchsorted(start, self._cut_after, "right"))
        if self.mark is not None:
            last = self._marked(self.mark, final)
        elif self._period:
            ahead = self._period - 1
            if rule != (self.basis, self._period):
                ahead = (self._end_of_step(self._period) - first) % self._period
            last = np.arange(first + ahead, len(start), self._period)
        elif self.basis:
            last = np.flatnonzero(np.diff(start // _SLICE_S))
        else:
            last = np.zeros(0, np.int64)
        last = last[last >= first]
        ends = np.maximum.accumulate(self._history["end"])[last]
        changed = bool(rule[0]) and rule != (self.basis, self._period)
        if len(last):
            if self.basis == "backward":
                ends = ends[self._has_trained(last)]
            elif self._settled and self._period:
                self._check_fit(last, self._period)
            # Steps from before the first backward pass were batches of evaluation.
            changed |= self._last_basis not in ("", self.basis)
            self._last_basis = self.basis
            self._cut_after = start[last[-1]]
        keep = max(int(np.searchsorted(start, self._cut_after)), 0) if self._settled else 0
        self._history = select(self._history, slice(max(keep, len(start) - _HISTORY), None))
        return ends, changed

    def _has_trained(self, last: Array) -> Array:
        """Tell which cuts follow a backward pass. Without the others, an evaluation is part of one step."""
        start = self._history["start"]
        passes = np.where(self._history["token"] == BACKWARD, start, self._last_pass)
        latest = np.maximum.accumulate(passes)[last]
        self._last_pass = float(latest[-1])
        # If passes are no longer reported, the job must not stay without steps.
        is_overdue = start[last] - latest > _LONGEST_STEP_S
        return np.asarray((latest > np.append(self._cut_after, start[last[:-1]])) | is_overdue)

    def _check_fit(self, last: Array, period: int) -> None:
        """Search again once a pattern has been absent for longer than present: it was an evaluation's."""
        last = last[last >= period]
        start = self._history["start"]
        fits = signatures(self._history["token"], period)[last - period + 1] == np.uint64(self._signature)
        self._fitted_s += float(np.where(fits, 1, -1) @ (start[last] - start[last - period]))
        if self._fitted_s < 0:
            self._settled, self._seen, self._searched_at = False, 0, 0

    def _end_of_step(self, period: int) -> int:
        """Return the place in the history of an operation that ends a step.

        That is the one whose like comes again the latest, as the last gradient bucket. Of several that come
        once a step, it is the one before the longest pause.
        """
        token, start, end = (self._history[name][-2 * period :] for name in ("token", "start", "end"))
        order = token.argsort(kind="stable")
        until_next = np.zeros(len(token))
        until_next[order[:-1]] = np.diff(start[order]) * (np.diff(token[order]) == 0)
        until_next = np.where(token == BACKWARD, 0, until_next)[:period]
        pause = np.where(until_next >= 0.9 * until_next.max(), (start[1:] - end[:-1])[:period], -np.inf)
        return len(self._history["start"]) - 2 * period + int(pause.argmax())

    def _marked(self, mark: Mark.ValueType, final: bool) -> Array:
        start, times = self._history["start"], self._marks[mark]
        # An operation under way at the mark is reported only when it ends: a later one proves that it has.
        ready = np.full(len(times), True) if final else times < start[-1]
        self._marks[mark] = times[~ready]
        last = np.searchsorted(start, times[ready], "right") - 1
        if mark == Mark.MARK_GRADIENTS_QUEUED:
            under_way = (last >= 0) & (self._history["end"][last] > times[ready])
            self.overlapped.update(self._history["channel"][last[under_way]].tolist())
        return np.unique(last)

    def _search(self, subgroups: Callable[[], Array]) -> None:
        start, channel = self._history["start"], self._history["channel"]
        due = self._seen >= 1.2 * self._searched_at or start[-1] >= self._search_by
        if self._settled or not due:
            return
        self._searched_at, self._search_by = self._seen, start[-1] + _LONGEST_STEP_S
        period = find_period(self._history["token"], start, self._history["end"])
        # A pattern that leaves out one of the rank's groups is only a layer or a microbatch, unless that
        # group has been unused for longer than any step.
        span = start[-1] - start[0]
        in_use = (
            subgroups()
            if span < _LONGEST_STEP_S
            else np.intersect1d(subgroups(), channel[start > start[-1] - _LONGEST_STEP_S])
        )
        in_use = np.setdiff1d(in_use, self._ignored)
        passes = np.count_nonzero(channel == BACKWARD)
        if passes:
            in_use = np.append(in_use, BACKWARD)
        whole = np.isin(in_use, channel[-period:] if period else channel).all()
        pipelined = self._history["p2p"].any()
        if step := interrupted_step(self._history, in_use, self._period, period):
            period = step
        if period and (whole or step):
            self.basis, self._period = "backward" if passes else "pattern", period
            enough = (
                span >= (_LONGEST_STEP_S if pipelined else _SETTLED_S)
                and len(start) >= _SETTLED_STEPS * period
            )
            self._settled = bool(enough) or len(start) >= _HISTORY
            if self._settled:
                self._signature, self._fitted_s = usual_signature(self._history, period), float(span)
        elif not self._period and self._seen >= _SLICE_AFTER_OPERATIONS:
            history_full = len(start) >= _HISTORY
            irregular = passes >= _IRREGULAR_AFTER_PASSES and span >= _IRREGULAR_AFTER_S and not pipelined
            if (history_full or (irregular and not period)) and len(np.unique(channel)) > 1:
                # A tensor group's thousands of calls push whole steps out of the history. Use the other
                # groups.
                self._ignore(int(np.bincount(channel[channel != BACKWARD]).argmax()))
            elif not pipelined and (history_full or span >= _LONGEST_STEP_S or irregular or not len(in_use)):
                # Never in a pipeline, where a slice is a part of a step in which stages do different things.
                self.basis = "slices"
