"""The data behind the page's views, within budgets that keep any report to a few megabytes."""

from dataclasses import asdict

import numpy as np

from profile_analysis.analysis import Analysis
from profile_analysis.export.document import TOP, Document, json_document, steps_document
from profile_analysis.model.frames import Stack, brief, is_user_code, user_line
from profile_analysis.model.memory import Pool
from profile_analysis.model.trace import Host, Work
from profile_analysis.per_rank.rank import RankProfile
from profile_analysis.report.flames import sampled_flame
from profile_analysis.report.packing import Strings, downsample, largest, listed
from profile_analysis.report.timeline import COLOURS, RankTimeline
from profile_analysis.support.kernel_names import short_name

# Spans in all timelines together. A browser parses and draws this many in a fraction of a second.
_SPAN_BUDGET = 240_000
_BLOCK_BUDGET = 48_000
# Nobody scrolls through more ranks, and each one's part of the budget would be too small to show anything.
MAX_RANKS = 32
_MAX_BLOCKS = 8000
_MAX_TABLE_ROWS = 300
_MAX_STEPS = 2000
_HEAT_ROWS, _HEAT_COLUMNS = 16, 120


def shown_profiles(analysis: Analysis) -> list[RankProfile]:
    """Return as many traces as a page holds, preferring those that the findings name."""
    named = {finding.files[0] for finding in analysis.findings}
    chosen = sorted(analysis.profiles, key=lambda profile: profile.trace.path not in named)[:MAX_RANKS]
    return [profile for profile in analysis.profiles if profile in chosen]


def page_data(analysis: Analysis) -> Document:
    strings, profiles = Strings(), shown_profiles(analysis)
    sampled = [*analysis.samples, *(worker for samples in analysis.samples for worker in samples.workers)]
    flames = [sampled_flame(samples, strings) for samples in sampled[:MAX_RANKS]]
    ranks, cohorts = [], []
    for cohort in analysis.cohorts:
        members = [profile for profile in cohort.profiles if profile in profiles]
        if members:
            label = members[0].trace.path.name + f" and {len(members) - 1} more" * (len(members) > 1)
            cohorts.append({"label": label, "aligned": cohort.align is not None})
        for profile in members:
            timeline = RankTimeline(cohort, profile, _SPAN_BUDGET // len(profiles), strings)
            position = {"cohort": len(cohorts) - 1, "index": profiles.index(profile)}
            ranks.append(timeline.document(flames, analysis.requests) | _tables(profile) | position)
    bursts = {profile.trace.path: profile.bursts for profile in profiles}
    pools = analysis.pools[:MAX_RANKS]
    return {
        "colours": COLOURS,
        "cohorts": cohorts,
        "ranks": sorted(ranks, key=lambda rank: rank["index"]),
        "flames": flames,
        "pools": [_pool(pool, min(_BLOCK_BUDGET // len(pools), _MAX_BLOCKS), strings) for pool in pools],
        "bursts": [
            burst._asdict() | {"label": path.name, "stack": _stack(burst.stack, strings)}
            for path, found in [*bursts.items(), *((pool.path, pool.bursts) for pool in pools)]
            for burst in found[:TOP]
        ],
        "strings": strings.table(),
    }


def _tables(profile: RankProfile) -> Document:
    steps = steps_document(profile)
    # If there are too many steps, keep every outlier and an even sample of the rest.
    stride = -(-len(steps) // _MAX_STEPS)
    steps = [step for row, step in enumerate(steps) if step["outlier"] or row % stride == 0]
    for difference in (difference for step in steps for difference in step.get("differences", ())):
        difference["name"] = short_name(difference["name"])
    return json_document(
        {
            "kernels": [
                asdict(k) | {"name": k.name[:600], "short": short_name(k.name)}
                for k in profile.kernels[:_MAX_TABLE_ROWS]
            ],
            "operators": [asdict(operator) for operator in profile.operators[:_MAX_TABLE_ROWS]],
            "steps": steps,
            "step_source": profile.steps.source,
            "heat": _heat(profile),
        }
    )


def _heat(profile: RankProfile) -> Document:
    """Return a heat map: the share of each time slice that the top kernels (or CPU operators) fill."""
    trace, window, events = profile.trace, profile.window, profile.activity.events
    if profile.activity.on_gpu:
        chosen, costs = trace.gpu.work <= Work.COMM, trace.gpu.duration
    else:
        # Leave out operators that mostly call other operators, which have rows of their own.
        costs = trace.host.self_time
        chosen = (trace.host_kind == Host.OPERATOR) & (costs >= trace.host.duration / 2)

    totals = np.bincount(events.name[chosen], costs[chosen])
    names = np.argsort(-totals)[: min(_HEAT_ROWS, np.count_nonzero(totals))]
    edges = np.linspace(window.start[0], window.end[0], _HEAT_COLUMNS + 1)
    width = max(edges[1] - edges[0], 1e-3)
    running = [events.cover(chosen & (events.name == index)) for index in names]
    return {
        "names": [short_name(trace.names[index]) for index in names],
        "time": listed(edges[:-1] + width / 2 - edges[0]),
        "filled": [listed(times.within(edges[:-1], edges[1:]) / width, 3) for times in running],
    }


def _stack(stack: Stack, strings: Strings) -> Document:
    return {
        "where": strings.number(user_line(stack)),
        "frames": [strings.number(brief(frame)) for frame in stack],
        "own": [row for row, frame in enumerate(stack) if is_user_code(frame)],
    }


def _pool(pool: Pool, budget: int, strings: Strings) -> Document:
    blocks = pool.blocks
    first, last = (float(pool.time[0]), float(pool.time[-1])) if len(pool.time) else (0.0, 0.0)
    # A margin on either side shows what was there before the first event and after the last.
    margin = max((last - first) / 100, 1.0)
    start, end = (times.clip(first - margin, last + margin) - first for times in (blocks.start, blocks.end))
    rows = np.flatnonzero(largest(blocks.size_bytes * (end - start), budget))
    holdings = pool.growth[:TOP]
    numbers = [pool.stacks.index(holding.stack) for holding in holdings]
    used = np.unique(np.append(blocks.stack[rows], numbers)).astype(np.int64)
    points = downsample(pool.allocated, _MAX_BLOCKS // 2)
    return {
        "label": f"{pool.label}, {pool.device}",
        "untimed": pool.untimed or not len(pool.time),
        "extent": [-margin, last - first + margin],
        "peak": pool.peak_bytes,
        # Memory that was allocated the whole time, in blocks that the recording did not see.
        "base": max(pool.allocated_bytes - int(blocks.size_bytes[np.isinf(blocks.end)].sum()), 0),
        "allocated_bytes": pool.allocated_bytes,
        "reserved_bytes": pool.reserved_bytes,
        "largest_free": pool.largest_inactive_block_bytes,
        "time": listed(pool.time[points] - first) or [0],
        "allocated": listed(pool.allocated[points]) or [pool.allocated_bytes],
        "reserved": None if pool.reserved is None else listed(pool.reserved[points]) or [pool.reserved_bytes],
        "start": listed(start[rows]),
        "end": listed(end[rows]),
        "older": listed(np.isinf(blocks.start[rows]).astype(int)),
        "stayed": listed(np.isinf(blocks.end[rows]).astype(int)),
        "size": listed(blocks.size_bytes[rows]),
        "stack": listed(np.searchsorted(used, blocks.stack[rows])),
        "stacks": [_stack(pool.stacks[number], strings) for number in used.tolist()],
        "growth": [
            {"bytes": holding.size_bytes, "count": holding.blocks, "stack": index}
            for holding, index in zip(holdings, np.searchsorted(used, numbers).tolist(), strict=True)
        ],
    }
