"""`analyze` only draws an nvidia-smi log, so it takes logs that `replay` refuses."""

import pytest

from profile_analysis.readers.inputs import _read_file

HEADER = "timestamp, index, utilization.gpu [%], memory.used [MiB]"
FIRST, LAST = "2026/03/01 10:00:00.0, 0, 10 %, 1 MiB", "2026/03/01 10:02:00.0, 0, 30 %, 1 MiB"


def utilization(tmp_path, *lines):
    (tmp_path / "smi.csv").write_text("\n".join(lines) + "\n")
    warnings = []
    found = _read_file(tmp_path / "smi.csv", warnings, lambda _: None)
    return [
        [round(100 * value) for value in one.values] for one in found if "utilization" in one.name
    ], warnings


@pytest.mark.parametrize(
    ("row", "values"),
    [
        ("2026/03/01 10:01:00.0, 0, 20 %", [10, 20, 30]),
        ("2026/03/01 10:01:00.0,", [10, 30]),
        (", 0, 20 %, 1 MiB", [10, 30]),
        ("2026/03/01 10:01, 0, 20 %, 1 MiB", [10, 20, 30]),
        ("2026/03/01 10:01:00.0, 0, -20 %, 1 MiB", [10, -20, 30]),
        ("#2026/03/01 10:01:00.0, 0, 20 %, 1 MiB", [10, 30]),
    ],
)
def test_a_damaged_row_costs_at_most_itself(tmp_path, row, values):
    assert utilization(tmp_path, HEADER, FIRST, row, LAST)[0] == [values]


def test_gpus_that_cannot_be_told_apart_are_one_series_with_a_warning(tmp_path):
    rows = [
        f"2026/03/01 10:00:0{at}.00{gpu}, {gpu} %"
        for at, gpus in enumerate([3, 2, 3, 3])
        for gpu in range(gpus)
    ]
    [values], [warning] = utilization(tmp_path, "timestamp, utilization.gpu [%]", *rows)
    assert len(values) == 11 and "cannot be told apart" in warning


def read(tmp_path, text):
    (tmp_path / "smi.csv").write_text(text)
    warnings = []
    return _read_file(tmp_path / "smi.csv", warnings, lambda _: None), warnings


@pytest.mark.parametrize(
    ("time", "seconds", "zone_unknown"),
    [
        ("2026-03-01T10:01Z", 60, False),
        ("2026-03-01 11:01+01:00", 60, False),
        ("20260301T100001", 1, True),
        ("2026-03-01_10:00:01", 1, True),
    ],
)
def test_any_iso_time_is_read(tmp_path, time, seconds, zone_unknown):
    [one], _ = read(tmp_path, f"timestamp [s], power.draw\n{time}, 70\n")
    assert (one.time_ns.tolist(), one.zone_unknown) == ([(1_772_359_200 + seconds) * 10**9], zone_unknown)


@pytest.mark.parametrize(
    ("title", "value", "warns"),
    [
        ("power.draw [W]", 123.456, False),
        ("memory.used [MB]", 123.456e6, False),
        ("power.draw [?x]", 123.456, True),
    ],
)
def test_a_reading_has_a_decimal_point_and_the_unit_of_its_title(tmp_path, title, value, warns):
    [one], warnings = read(tmp_path, f"timestamp;{title}\n1772359200;123.456\n")
    assert (one.values.tolist(), bool(warnings)) == ([pytest.approx(value)], warns)


def test_an_index_is_only_a_name(tmp_path):
    rows = [f"1772359200, {index}, GPU-a, 70\n" for index in ("0", "[N/A]", "gpu0", "")]
    found, _ = read(tmp_path, "timestamp, index, uuid, power.draw\n" + "".join(rows))
    assert [one.label for one in found] == ["GPU 0", "GPU [N/A]", "GPU gpu0", "GPU GPU-a"]
