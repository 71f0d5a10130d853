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
