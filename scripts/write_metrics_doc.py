"""Write docs/reference/metrics.md from the catalogue: `python -m scripts.write_metrics_doc`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwatch._metrics import CATALOGUE, MEASUREMENTS
from sinks.sink import MAX_CULPRIT_SERIES, STALE_AFTER_S

PAGE = Path(__file__).parent.parent / "docs/reference/metrics.md"

_INTRODUCTION = f"""\
<!-- Generated from rankwatch/_metrics/ by `python -m scripts.write_metrics_doc`. -->
# Metrics

A *figure* is `own_time_s` or `wait_time_s` per step, or any `Measure` of
[measures.proto](../../proto/rankwatch/v1/measures.proto) in lower case without its prefix, such as
`gpu_memory_bytes`. A figure that could not be read is absent, never zero. An anomaly has series for its
first {MAX_CULPRIT_SERIES} culprits.

## Prometheus

Every service serves these at `/metrics`, beside the usual `process_*` metrics. A job's name is in
`workload`, since Prometheus takes `job` for itself. A job's series go when it ends, and figures go when
they are {STALE_AFTER_S:g} s old. Ranks and devices with figures here are
[capped](../concepts/guarantees.md#bounds); InfluxDB has them all.

```promql
rankwatch_anomaly_open{{kind="straggler"}}
rankwatch_job_state{{state=~"no_data|unmeasured|partial"}}
```
"""

_INFLUX = """\
## InfluxDB

The database is `rankwatch`, and is created at the first write. Points carry event time, so a result that
comes twice overwrites itself. In a tag, a line break is stored as `\\n` and a last backslash is lost.

```sql
SELECT rank, state, summary FROM rankwatch_anomaly WHERE kind = 'straggler'
SELECT mean(own_time_s) FROM rankwatch_rank WHERE time > now() - 5m GROUP BY job, rank
```
"""


def _code(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def render() -> str:
    """Return the page."""
    parts = [_INTRODUCTION]
    for section, metrics in CATALOGUE.items():
        rows = [(_code([each.name]), each.kind, _code(each.labels), each.meaning) for each in metrics]
        parts += [f"### {section}\n", _table(("Name", "Type", "Labels", "Meaning"), rows)]
    rows = [(_code([each.name]), _code(each.tags), each.fields, each.meaning) for each in MEASUREMENTS]
    return "\n".join([*parts, _INFLUX, _table(("Measurement", "Tags", "Fields", "One point for"), rows)])


if __name__ == "__main__":
    PAGE.write_text(render())
