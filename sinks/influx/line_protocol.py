"""Results as InfluxDB points. Each carries event time, so a repeated result overwrites itself."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rankwatch._internal.metrics import Measurement
from rankwatch._internal.metrics import pipeline as metrics
from rankwatch.v1.anomaly_pb2 import Anomaly
from rankwatch.v1.summary_pb2 import Figures, JobSummary, NodeSummary, RankSummaries
from sinks.base import Result, culprit_labels, decimals, optional

# A job has one clock for each node, so a large job writes its clocks only once in this period.
_CLOCK_PERIOD_NS = 10_000_000_000
# A larger job has a summary every 2 s. A smaller job's may be rarer, so its clocks are written every time.
_FEW_CLOCKS = 64
_JOB_PERIOD_NS = 2_000_000_000

# A name cannot hold a line break or end in a backslash, so those become \n and a backslash with a space.
_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r", "\t": r"\t"})
_SEPARATOR = re.compile(r"(\\*)([ ,=])")


def lines_of(result: Result) -> Iterable[str]:
    """Return the points of a result. Some may be empty."""
    if isinstance(result, Anomaly):
        return _anomaly_lines(result)
    if result.HasField("job"):
        return _job_lines(result.job, result.time_utc_ns)
    if result.HasField("ranks"):
        return _rank_lines(result.ranks, result.time_utc_ns)
    return _device_lines(result.node, result.time_utc_ns)


def line(kind: Measurement, tags: Sequence[object], fields: Mapping[str, object], time_ns: int) -> str:
    """Return a point, or nothing if it has no field. Empty tags and fields with no value are left out."""
    cells = [f"{_escaped(name)}={text}" for name, value in fields.items() if (text := _field(value))]
    series = "".join(_tag(name, value) for name, value in zip(kind.tags, tags, strict=True))
    return f"{kind.name}{series} {','.join(cells)} {time_ns}" if cells else ""


@functools.lru_cache(maxsize=1 << 16)
def _escaped(name: str) -> str:
    name = name.translate(_BREAKS) + (" " if name.endswith("\\") else "")
    # InfluxDB versions differ on whether a backslash escapes a backslash. An odd number works in all.
    return _SEPARATOR.sub(lambda found: found[1] + "\\" * (len(found[1]) % 2 + 1) + found[2], name)


def _tag(name: str, value: object) -> str:
    return "" if value in (None, "") else f",{name}={_escaped(str(value))}"


def _field(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int():
            return f"{value:d}i"
        case float():
            return repr(float(value)) if math.isfinite(value) else ""
        case str():
            return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return ""


def _anomaly_lines(anomaly: Anomaly) -> Iterator[str]:
    fields = {name: getattr(anomaly, name) for name in ("revision", "state", "cause", "severity", "summary")}
    fields |= {"nodes": ",".join(anomaly.nodes), "reason": optional(anomaly, "reason")}
    fields["silenced"] = anomaly.HasField("silence")
    for name, value in anomaly.evidence.fields.items():
        fields[f"evidence_{name}"] = optional(value, "number_value")
    for rank in culprit_labels(anomaly):
        tags = anomaly.job, anomaly.job_id, anomaly.id, anomaly.kind, rank
        yield line(metrics.ANOMALY_POINT, tags, fields, anomaly.updated_at.ToNanoseconds())


def _job_lines(job: JobSummary, time_ns: int) -> Iterator[str]:
    name, job_id = job.job.name, job.job.id
    names = ("state", "steps", "ranks_reporting", "restarts", "open_anomalies")
    fields = {each: getattr(job, each) for each in names}
    fields |= {"step_time_s": optional(job, "step_time_s"), "ranks": job.job.world_size or None}
    yield line(metrics.JOB_POINT, (name, job_id), fields, time_ns)
    is_due = time_ns % _CLOCK_PERIOD_NS < _JOB_PERIOD_NS or len(job.clocks) <= _FEW_CLOCKS
    if is_due and job.ranks_reporting and len(job.clocks) > 1:
        for clock in job.clocks:
            fit = {each: optional(clock, each) for each in ("offset_s", "drift_ppm", "error_s")}
            yield line(metrics.CLOCK_POINT, (name, job_id, clock.node), fit, time_ns)


def _rank_lines(ranks: RankSummaries, time_ns: int) -> list[str]:
    job = metrics.RANK_POINT.name + _tag("job", ranks.job_name) + _tag("job_id", ranks.job_id)
    placed = zip(ranks.ranks, ranks.nodes, strict=False)
    series = [f"{job}{_tag('node', node)},rank={rank}" for rank, node in placed]
    return _figure_lines(series, ranks.figures, time_ns)


def _device_lines(node: NodeSummary, time_ns: int) -> list[str]:
    point, place = metrics.DEVICE_POINT.name, _tag("node", node.node)
    series = [point + _tag("device", d.id) + _tag("device_kind", d.kind) + place for d in node.devices]
    return _figure_lines(series, node.figures, time_ns)


def _figure_lines(series: Sequence[str], figures: Mapping[str, Figures], time_ns: int) -> list[str]:
    columns = []
    for name, column in figures.items():
        if name and len(column.values) == len(series):
            prefix = f",{_escaped(name)}="
            columns.append([text and prefix + text for text in decimals(column)])
    rows = map("".join, zip(*columns, strict=True))
    return [f"{each} {cells[1:]} {time_ns}" for each, cells in zip(series, rows, strict=False) if cells]
