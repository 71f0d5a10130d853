"""Writes Prometheus's text format. `prometheus_client` would take seconds for a large fleet."""

import functools
import re
from collections.abc import Mapping

from prometheus_client.utils import floatToGoString

from rankwatch._internal.metrics import Metric
from rankwatch.v1.summary_pb2 import Figures
from sinks.base import decimals

_NAME = re.compile(r"[a-z][a-z0-9_]*")


class Exposition:
    """Takes series in any order, and groups them by metric, as the format requires."""

    def __init__(self) -> None:
        self._families: dict[str, list[str]] = {}

    def add(self, metric: Metric, labels: str, value: float) -> None:
        """Add a series, whose labels come from `labels_of`."""
        text = str(value) if isinstance(value, int) else floatToGoString(value)  # type: ignore[no-untyped-call]
        self._family(metric.name, metric).append(f"{metric.name}{labels}{text}\n")

    def add_figures(
        self, metric: Metric, labels: Mapping[int, str], figures: Mapping[str, Figures], count: int
    ) -> None:
        """Add a series for each figure and each row in `labels`. A figure must have `count` rows."""
        for figure, column in figures.items():
            if len(column.values) == count and (name := _name(metric.name, figure)):
                texts = decimals(column)
                lines = [f"{name}{each}{text}\n" for row, each in labels.items() if (text := texts[row])]
                if lines:
                    self._family(name, metric).append("".join(lines))

    def _family(self, name: str, metric: Metric) -> list[str]:
        if name not in self._families:
            self._families[name] = [f"# HELP {name} {metric.meaning}\n# TYPE {name} {metric.kind}\n"]
        return self._families[name]

    def encode(self) -> bytes:
        return b"".join("".join(family).encode() for family in self._families.values())


def labels_of(metric: Metric, *values: object) -> str:
    """Return the text between a series' name and its value. It fits any metric with the same labels."""
    return f"{{{','.join([_label(*pair) for pair in zip(metric.labels, values, strict=True)])}}} "


@functools.lru_cache(maxsize=1 << 16)
def _label(name: str, value: object) -> str:
    text = str(value).replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{name}="{text}"'


@functools.lru_cache(maxsize=1024)
def _name(pattern: str, figure: str) -> str:
    return pattern.replace("<figure>", figure) if _NAME.fullmatch(figure) else ""
