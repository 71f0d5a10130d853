"""Write docs/reference/metrics.md from the catalogue: `python -m scripts.write_metrics_doc`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwatch._internal.metrics import CATALOGUE, MEASUREMENTS
from sinks.base import MAX_CULPRIT_SERIES, STALE_AFTER_S

PAGE = Path(__file__).parent.parent / "docs/reference/metrics.md"

_INTRODUCTION = f"""\
<!-- Generated from rankwatch/_internal/metrics/ by `python -m scripts.write_metrics_doc`. -->
# Metrics

A *figure* is `own_time_s` or `wait_time_s` per step, or any `Measure` in
[measures.proto](../../proto/rankwatch/v1/measures.proto), in lower case and without its prefix, such as
`gpu_memory_bytes`. A figure that could not be read is absent, never zero. An anomaly has series for its
first {MAX_CULPRIT_SERIES} culprits.

## Prometheus

Services publish these at `/metrics`, with the usual `process_*` metrics. A job's name is in `workload`,
because Prometheus reserves `job`. A job's series are removed when it ends, and figures are removed after
{STALE_AFTER_S:g} s without an update. The number of ranks and devices is
[limited](limits.md#buffers-and-retention), but InfluxDB has them all.

```promql
rankwatch_anomaly_open{{kind="straggler"}}
rankwatch_job_state{{state=~"no_data|unmeasured|partial"}}
```
"""

_INFLUX = """\
## InfluxDB

Points use event time, so a repeated result overwrites itself. Fields are stored unchanged. In a tag, a line
break or tab becomes `\\n`, `\\r` or `\\t`. A lone backslash before a space, comma or equals sign is doubled,
and a space is added after a final backslash.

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
