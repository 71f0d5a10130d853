"""A trace's metadata: the rank, the devices, and scalars that the job recorded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from profile_analysis.model.series import MetricSeries, scalar_name
from profile_analysis.readers.series_files import series_from_document
from profile_analysis.readers.source import Unsigned
from profile_analysis.support.rank_from_path import rank_in_name
from rankwatch.errors import FormatError

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**24)]


class _Group(msgspec.Struct):
    pg_name: str
    ranks: list[_Count] = []


class _Device(msgspec.Struct):
    id: int = 0
    name: str = ""


@dataclass(frozen=True)
class Metadata:
    base_time_ns: int
    rank: int | None
    world_size: int | None
    node: str | None
    batch_size: int | None
    groups: dict[str, tuple[int, ...]]
    gpu_names: dict[int, str]


def _optional(value: object, kind: Any) -> Any:
    """Convert the value, or return None if it has another shape. Many versions and users write metadata."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return None


def read_metadata(keys: dict[str, Any], path: Path) -> Metadata:
    distributed = _optional(keys.get("distributedInfo"), dict) or {}
    rank = _optional(distributed.get("rank"), _Count)
    groups = _optional(distributed.get("pg_config"), list[_Group]) or []
    devices = _optional(keys.get("deviceProperties"), list[_Device]) or []
    return Metadata(
        base_time_ns=_optional(keys.get("baseTimeNanoseconds"), Unsigned) or 0,
        rank=rank_in_name(path) if rank is None else rank,
        world_size=_optional(distributed.get("world_size"), _Count),
        node=_optional(keys.get("host_name"), str) or None,
        batch_size=_optional(keys.get("batch_size"), _Count) or None,
        groups={group.pg_name: tuple(group.ranks) for group in groups if group.ranks},
        gpu_names={device.id: device.name for device in devices},
    )


def recorded_series(
    keys: dict[str, Any],
    counters: dict[str, list[tuple[float, Any]]],
    base_time_ns: int,
    path: Path,
    warnings: list[str],
) -> list[MetricSeries]:
    """Return the series in counter events, and in keys added with `add_metadata_json`."""
    series = []
    for name, points in counters.items():
        if pairs := _optional(points, list[tuple[Annotated[float, msgspec.Meta(ge=0, lt=4e15)], float]]):
            times, values = np.array(sorted(pairs)).T
            time_ns = np.rint(times).astype(np.int64) * 1000 + base_time_ns
            series.append(MetricSeries(scalar_name(name) or name, values, time_ns=time_ns))
    for key, value in keys.items():
        if (scalar := scalar_name(key)) and (by_step := _optional(value, dict[_Count, float])):
            series.append(
                MetricSeries(scalar, np.array(list(by_step.values())), step=np.array(list(by_step)))
            )
    if "rankwatch" in keys:
        try:
            series += series_from_document(keys["rankwatch"], path)
        except FormatError as error:
            warnings.append(str(error))
    return series
