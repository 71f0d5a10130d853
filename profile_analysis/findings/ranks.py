"""Findings about communication: time that no compute overlaps, and time spent waiting for a slow rank."""

from profile_analysis.cross_rank.alignment import Cohort
from profile_analysis.findings import host
from profile_analysis.findings.finding import Finding, time_finding, time_share
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.support.intervals import Intervals
from rankwatch._internal.formatting import duration_us
from rankwatch.anomalies import Kind, to_dict

_BALANCE_ADVICE = "Most of it is waiting, not transfer: balance the work and the input among the ranks first."


def _waiting_us(cohort: Cohort, profile: RankProfile) -> float | None:
    """Return the rank's exposed waiting time: its time in collectives beyond that of the last to arrive."""
    rank = profile.trace.rank
    if rank is None or not cohort.matched:
        return None
    starts, ends = [], []
    for views in cohort.matched:
        if rank in views:
            starts.append(views[rank].start_us)
            ends.append(views[rank].end_us - min(one.end_us - one.start_us for one in views.values()))
    return (Intervals.of(starts, ends) & profile.activity.exposed_comm).total


def exposed_communication(cohort: Cohort) -> list[Finding]:
    findings = []
    for profile in cohort.profiles:
        activity = profile.activity
        exposed_us, waiting_us = (activity.exposed_comm & profile.window).total, _waiting_us(cohort, profile)
        if waiting_us and stragglers(cohort):
            # The straggler's finding already has this wait as its cost, so leave it out here.
            exposed_us, waiting_us = exposed_us - waiting_us, 0.0
        exposed = f"{time_share(profile, exposed_us)} of {profile.label}"
        if waiting_us:
            exposed += f"; {duration_us(waiting_us)} of it is waiting for other ranks to arrive"
        summary = f"Communication that no compute hides takes {exposed}."
        advice = [
            "Overlap it: start collectives with async_op=True and wait late, tune DDP's bucket_cap_mb, or "
            "prefetch in FSDP.",
            "Send less: bfloat16 gradients (a DDP communication hook), or accumulate under no_sync().",
            "Check the transport: NCCL_DEBUG=INFO shows whether NVLink and RDMA are used."
            if activity.on_gpu
            else "Check that gloo uses the fastest interface (GLOO_SOCKET_IFNAME).",
        ]
        if waiting_us and waiting_us > exposed_us / 2:
            advice.insert(0, _BALANCE_ADVICE)
        evidence = {
            "exposed_us": exposed_us,
            "waiting_us": waiting_us,
            "comm_overlapped_pct": activity.comm_overlapped_pct,
        }
        findings += time_finding(profile, "exposed_communication", exposed_us, summary, evidence, advice)
    return findings


def _host_advice(culprits: list[RankProfile], others: list[RankProfile], cost_us: float) -> list[str]:
    """Look in the culprit's trace for a cause on its host. The engine sees only collectives, so it cannot."""
    for profile in culprits[:1]:
        for rule in (host.input_starvation, host.host_waits, host.cpu_bound):
            usual_us = sum(finding.max_gain_us or 0 for finding in rule(others[0]))
            for finding in rule(profile):
                if (finding.max_gain_us or 0) - usual_us >= cost_us / 2:
                    return [f"The delay is on the host of {profile.label}. {finding.summary}"]
    return []


def stragglers(cohort: Cohort) -> list[Finding]:
    """Turn the engine's anomalies into findings. The cost is the median wait of the other ranks."""
    findings = []
    for anomaly in cohort.anomalies:
        culprits = [profile for profile in cohort.profiles if profile.trace.rank in anomaly.ranks]
        others = [profile for profile in cohort.profiles if profile not in culprits]
        if anomaly.kind not in (Kind.STRAGGLER, Kind.IMBALANCE) or not others:
            continue
        waits = [(_waiting_us(cohort, profile) or 0.0, profile.window.total) for profile in others]
        gain_us, window_us = sorted(waits)[len(waits) // 2]
        evidence = {"name": anomaly.id, "ranks": list(anomaly.ranks), **to_dict(anomaly)["evidence"]}
        files = [profile.trace.path for profile in culprits or others]
        advice = _host_advice(culprits, others, gain_us) or [
            *anomaly.advice,
            "`rankwatch diff PEER_TRACE SLOW_TRACE` names the kernels and operators that differ.",
        ]
        ratio = gain_us / max(window_us, 1e-3)
        findings.append(Finding(anomaly.kind, anomaly.summary, evidence, advice, ratio, gain_us, files=files))
    return findings


RULES = (stragglers, exposed_communication)
