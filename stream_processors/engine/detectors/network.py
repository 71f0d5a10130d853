"""Finds groups whose transfers take longer than before. A transfer starts when all members have arrived."""

import msgspec
import numpy as np

from rankwatch._internal.formatting import listing, percent, verb
from rankwatch._internal.model.columns import MEASURE_NAMES, Array
from rankwatch.anomalies import Cause, Kind
from rankwatch.v1.events_pb2 import Timing
from rankwatch.v1.measures_pb2 import Measure
from stream_processors.engine.detectors.base import Finding, Verdict, View
from stream_processors.engine.detectors.held_findings import Held, hold, verdict_on
from stream_processors.engine.detectors.leads import MIN_NIC_ERRORS_PER_S
from stream_processors.engine.steps.baseline import BASELINE_STEPS, RECENT_STEPS, adapt_baseline
from stream_processors.engine.steps.step_window import StepWindow
from stream_processors.engine.support.arrays import distinct, median, median_of_all, widen
from stream_processors.engine.support.state_codec import Saved

_SUBJECT = "job"
# Counters that point to a node, each with the level below which it means nothing.
_COUNTERS = (
    (Measure.MEASURE_NIC_ERRORS_PER_S, MIN_NIC_ERRORS_PER_S),
    (Measure.MEASURE_TCP_RETRANSMITS_PER_S, 1.0),
)
# gloo moves data with the CPU. Ranks that wait for a core for this share of the time transfer slowly.
_STARVED_RATIO = 0.1
# Such ranks also answer late, which causes some TCP retransmits. A counter must then be this much higher.
_STARVED_FACTOR = 10.0


class _State(Saved):
    # Each channel's name, because a restart or a replay changes the indexes. For each channel, `usual` has
    # the transfer time, payload and count of collectives in a step.
    channels: list[str] = msgspec.field(default_factory=list)
    usual: Array = msgspec.field(default_factory=lambda: np.zeros((3, 0)))
    since: float = np.nan
    # What a device-timing window found.
    held: Held = msgspec.field(default_factory=dict)


class NetworkDetector:
    """All slow groups make one incident, narrowed to the nodes that they have in common."""

    name = "network"

    def __init__(self) -> None:
        self.state = _State()
        self._columns = np.zeros(0, np.int64)
        self._numbered_for: object = None

    def evaluate(self, view: View) -> Verdict | None:
        """With enqueue times, transfers are seen only while device times arrive too."""
        job, state = view.job, self.state
        if job.steps.timing != Timing.TIMING_ENQUEUE:
            return self._decide(view, job.steps.window)
        if not (job.device or state.held or view.open_subjects):
            return None
        if not job.has_device_times:
            state.since = np.nan
        if (window := job.device_window) and (verdict := self._decide(view, window)):
            step = window.step_time(BASELINE_STEPS)
            if verdict.cleared:
                state.held.clear()
            for finding in verdict.findings:
                timed = msgspec.structs.replace(finding, evidence={**finding.evidence, "timing": job.timing})
                hold(state.held, timed, view.now, step, (finding.cost or 0) * step)
        return verdict_on(state.held, view)

    def _decide(self, view: View, window: StepWindow) -> Verdict | None:
        state, thresholds = self.state, view.thresholds
        if not window.fresh or len(window) < BASELINE_STEPS or view.job.steps.basis == "slices":
            return None
        lately = median(
            np.array([window[name][-BASELINE_STEPS:] for name in ("transfer", "size", "count")]), 1
        )
        if np.isnan(lately[0]).all():
            return None
        columns = self._columns_of(view)[: lately.shape[1]]
        usual = state.usual[:, columns]
        # A larger payload or more collectives may take longer in proportion.
        work = np.fmax.reduce(lately[1:] / np.where(usual[1:] > 0, usual[1:], np.nan), axis=0)
        expected = usual[0] * np.fmax(work, 1)
        step = window.step_time(BASELINE_STEPS)
        slack = 0.5 if view.open_subjects else 1.0
        slower = lately[0] >= expected * (1 + slack * (thresholds.network_transfer_ratio - 1))
        slow = slower & (lately[0] - expected >= slack * thresholds.network_cost_ratio * step)

        usual[:, (np.abs(work - 1) > 0.2) & ~slower] = np.nan
        current = median(window["transfer"][-RECENT_STEPS:])
        usual[0] = adapt_baseline(
            usual[0],
            np.where(np.isnan(usual[0]), lately[0], current),
            window,
            young=view.baseline.young,
            steady=~slower,
        )
        usual[1:] = np.where(np.isnan(usual[1:]), lately[1:], usual[1:])
        state.usual[:, columns] = usual

        # The steps must have become longer too. A transfer that is hidden behind work costs nothing.
        rise = step - view.baseline.usual_s
        if not slow.any() or rise < slack * thresholds.network_cost_ratio * step / 2:
            state.since = np.nan
            return Verdict(cleared={_SUBJECT})
        if np.isnan(state.since):
            state.since = float(window["start"][-BASELINE_STEPS // 2])
        if not view.open_subjects and (
            view.now - state.since < thresholds.slowdown_persist_s / 2 or _starved(view, slow)
        ):
            view.needs_evaluation = True
            return None
        worst = int(np.where(slow, lately[0] - expected, 0).argmax())
        cost = float(np.fmin(lately[0, worst] - expected[worst], rise)) / step
        fine = np.isfinite(lately[0] + expected) & (
            lately[0] < expected * (1 + (thresholds.network_transfer_ratio - 1) / 2)
        )
        return Verdict(
            [_describe(view, slow, slower, fine, (lately[0, worst], expected[worst]), cost, state.since)]
        )

    def _columns_of(self, view: View) -> Array:
        memberships, state = view.topology.memberships, self.state
        if self._numbered_for is not memberships or len(self._columns) < len(memberships.channels):
            known = {name: column for column, name in enumerate(state.channels)}
            names = [
                "/".join(map(str, (*channel.source, channel.counter, channel.group)))
                for channel in memberships.channels
            ]
            self._columns = np.array([known.setdefault(name, len(known)) for name in names], np.int64)
            self._numbered_for = memberships
            state.channels, state.usual = list(known), widen(state.usual, len(known))
        return self._columns


def _ranks_in(view: View, channels: Array) -> Array:
    memberships = view.topology.memberships
    return distinct(memberships.rank[widen(channels, len(memberships.channels), False)[memberships.channel]])


def _starved(view: View, slow: Array) -> bool:
    gauges, ranks = view.job.gauges, _ranks_in(view, slow)
    shares = [
        gauges.smoothed(m)[ranks]
        for m in (Measure.MEASURE_CPU_THROTTLED_RATIO, Measure.MEASURE_RUN_QUEUE_RATIO)
    ]
    return bool(np.any(np.array(shares) > _STARVED_RATIO)) and _counter(view, ranks, _STARVED_FACTOR) is None


def _counter(view: View, ranks: Array, factor: float = 1.0) -> tuple[int, Array] | None:
    """Return the first counter that is raised, and the ranks on which it is highest."""
    for measure, least in _COUNTERS:
        values = view.job.gauges.smoothed(measure)[ranks]
        highest = np.nanmax(values, initial=0)
        if highest >= factor * least:
            return measure, ranks[values >= highest / 3]
    return None


def _common_nodes(view: View, slower: Array, fine: Array) -> set[int]:
    topology = view.topology
    nodes: dict[int, set[int]] = {}
    for channel, node in zip(
        topology.memberships.channel.tolist(), topology.node[topology.memberships.rank].tolist(), strict=True
    ):
        nodes.setdefault(channel, set()).add(node)
    touched = [nodes[channel] for channel in np.flatnonzero(slower).tolist()]
    common = set.intersection(*touched) or set.union(*touched)
    # A healthy group inside one node does not use the NIC, so it proves nothing about that node's link.
    proven = [nodes[channel] for channel in np.flatnonzero(fine).tolist() if len(nodes[channel]) > 1]
    return common.difference(*proven) or common


def _describe(
    view: View,
    slow: Array,
    slower: Array,
    fine: Array,
    transfer: tuple[float, float],
    cost: float,
    since: float,
) -> Finding:
    job = view.job
    topology = job.topology
    affected = _ranks_in(view, slower)
    ranks = affected[np.isin(topology.node[affected], list(_common_nodes(view, slower, fine)))]
    groups = sorted({topology.memberships.group_name(channel) for channel in np.flatnonzero(slow)[:64]})
    ratio = transfer[0] / max(transfer[1], 1e-9)
    evidence = {"transfer_ratio": ratio, "transfer_s": transfer[0], "usual_transfer_s": transfer[1]}
    counter = _counter(view, ranks)
    if counter:
        measure, ranks = counter
        evidence[MEASURE_NAMES[measure]] = rate = median_of_all(job.gauges.smoothed(measure)[ranks])
        what = (
            "errors on its RDMA ports" if measure == Measure.MEASURE_NIC_ERRORS_PER_S else "TCP retransmits"
        )
    nodes = topology.node_names(ranks)
    narrowed = len(ranks) < len(affected)
    if counter:
        advice = (
            f"{listing(nodes)}: {rate:,.1f} {what} a second. Check the link, its cable and the switch port."
        )
    elif narrowed:
        advice = f"The slow groups all pass through {listing(nodes)}: check the links there."
    else:
        advice = (
            "Nothing singles out a node: look for congestion from other jobs, and at the switches "
            "between them."
        )
    where = f" through {listing(nodes)}" if narrowed else ""
    return Finding(
        subject=_SUBJECT,
        kind=Kind.NETWORK_FAULT,
        cause=Cause.NETWORK if counter else Cause.UNKNOWN,
        started=since,
        ranks=topology.numbers(ranks) if narrowed else (),
        nodes=nodes,
        victims=topology.numbers(np.setdiff1d(affected, ranks) if narrowed else affected),
        summary=(
            f"Transfers{where} take {ratio:,.1f} times as long as before in "
            f"{verb(groups, 'group', 'groups')} {listing(groups)}; "
            f"the job runs {percent(cost / (1 - cost))} slower."
        ),
        cost=cost,
        evidence=evidence,
        advice=(advice,),
    )
