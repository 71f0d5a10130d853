import gzip
import random
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankwatch._internal.formats import tables
from rankwatch.errors import FormatError, RankwatchError
from tests.stream_processors.readers.files import (
    as_csv,
    assert_same,
    memory_rows,
    operations_rows,
    read_text,
)


def each_cell(rows, change):
    return [[change(cell) for cell in row] for row in rows]


def commas(rows):
    return each_cell(rows, lambda cell: cell.replace(".", ","))


def quoted(rows):
    return each_cell(rows, lambda cell: f'"{cell}"')


def thousands(rows):
    return each_cell(rows, lambda cell: re.sub(r"^\d+", lambda found: f"{int(found[0]):,}", cell))


def shuffled(rows):
    return rows[:1] + random.Random(1).sample(rows[1:], len(rows) - 1)


SAVED = {
    "semicolons and decimal commas": lambda rows: as_csv(commas(rows), ";"),
    "semicolons and points": lambda rows: as_csv(rows, ";"),
    "tabs": lambda rows: as_csv(rows, "\t"),
    "tabs and decimal commas": lambda rows: as_csv(commas(rows), "\t"),
    "spaces after commas": lambda rows: as_csv(rows, ", "),
    "BOM and CRLF": lambda rows: as_csv(rows, end="\r\n").encode("utf-8-sig"),
    "CR": lambda rows: as_csv(rows, end="\r"),
    "UTF-16": lambda rows: as_csv(rows, "\t", "\r\n").encode("utf-16"),
    "UTF-16 without BOM": lambda rows: as_csv(rows).encode("utf-16-be"),
    "Windows-1252": lambda rows: as_csv(rows).encode("cp1252"),
    "gzip": lambda rows: gzip.compress(as_csv(rows).encode()),
    "sep line": lambda rows: "sep=;\n" + as_csv(commas(rows), ";"),
    "title": lambda rows: 'Run 7, "final; by rank\n\n' + as_csv(rows),
    "header case": lambda rows: as_csv([[n.replace("_s", " (s)").upper() for n in rows[0]], *rows[1:]]),
    "column order": lambda rows: as_csv([row[::-1] for row in rows]),
    "index column": lambda rows: as_csv([[str(n or ""), *row] for n, row in enumerate(rows)]),
    "trailing separators": lambda rows: as_csv(rows, end=",,\n"),
    "blank rows": lambda rows: as_csv([*rows[:3], [], [""] * len(rows[0]), ["# paused"], *rows[3:], [" "]]),
    "repeated header": lambda rows: as_csv(rows[:4]) + "\ufeff" + as_csv(rows[:1] + rows[4:]),
    "unsorted": lambda rows: as_csv(shuffled(rows)),
    "quoted": lambda rows: as_csv(quoted(rows)),
    "quoted decimal commas": lambda rows: as_csv(quoted(commas(rows))),
    "thousands": lambda rows: as_csv(quoted(thousands(rows))),
    "German thousands": lambda rows: as_csv(thousands(rows), ";").translate(str.maketrans(".,", ",.")),
    "whole numbers as floats": lambda rows: as_csv(each_cell(rows, lambda c: c + ".0" * c.isdigit())),
    "NA": lambda rows: as_csv(each_cell(rows, lambda cell: cell or "NA")),
    "no final line break": lambda rows: as_csv(rows)[:-1],
}
both_tables = pytest.mark.parametrize(
    "rows", [operations_rows(), memory_rows()], ids=["operations", "memory"]
)


@both_tables
@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, rows, form):
    clean, _ = read_text(tmp_path, as_csv(rows))
    found, warnings = read_text(tmp_path, SAVED[form](rows))
    assert_same(found, clean)
    assert warnings == []


@both_tables
def test_repeated_rows_count_once(tmp_path, rows):
    assert_same(read_text(tmp_path, as_csv(rows + rows[3:9]))[0], read_text(tmp_path, as_csv(rows))[0])


@both_tables
def test_rows_span_chunks(tmp_path, rows, monkeypatch):
    clean, _ = read_text(tmp_path, as_csv(rows))
    monkeypatch.setattr(tables, "_CHUNK_ROWS", 4)
    assert_same(read_text(tmp_path, as_csv(rows))[0], clean)


@both_tables
def test_a_last_line_cut_anywhere_is_left_out_with_a_warning(tmp_path, rows):
    before, _ = read_text(tmp_path, as_csv(rows[:-1]))
    last = ",".join(rows[-1])
    for kept in range(1, len(last)):
        found, (warning,) = read_text(tmp_path, as_csv(rows[:-1]) + last[:kept])
        assert_same(found, before)
        assert f"line {len(rows)}, looks cut off" in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\ntime_s,used_bytes\n1,5\n\nsoon,5\n", "line 6: `time_s` 'soon' is not a number"),
        ("time_s,used_bytes\n1,5\n#NUM!,5\n", "line 3: `time_s` '#NUM!' is not a number"),
        ("time_s,used_bytes\n1,5\n,5\n", "line 3: `time_s` is empty"),
        ("time_s,used_bytes\n1,-5\n", "line 2: `used_bytes` '-5' is negative"),
        ("time_s,used_bytes\n1,5,100\n", "line 2: the row has 3 cells .* decimal commas"),
        ("time_s,used_bytes\n1\n2,5\n", "line 2: the row has 1 cells and the header has 2"),
        ("time_s;used_bytes\n1.250;5\n", "line 2: .* could have decimals or thousands"),
        ("time_s;used_bytes\n1,5;5\n2.5;5\n", "line 3: .* does not fit the decimal comma"),
        ("time_s,used_bytes\n1.76419E+09,5\n", "line 2: .* was rounded"),
        ("time_s,used_bytes\n1764189075000,5\n", "line 2: .* must be in seconds"),
        ("time_s,used_bytes\n01/02/2026 10:00,5\n", "line 2: .* year first"),
        ("time_s,used_bytes\n2026-02-30 10:00:00,5\n", "line 2: .* not a real time"),
        ("time_s,used_bytes,rank\n1,5,0.5\n", "line 2: `rank` '0.5' is not a whole number"),
        ("time_s,used_bytes,rank\n1,5,9999999\n", "line 2: `rank` .* from 0 to 262,143"),
        ('time_s,used_bytes,note\n1,5,"open\n2,5,x\n3,5,y\n', "line 2: a quote is left open"),
        ('time_s,used_bytes,note\n1,5,"open\n2,5,x\n', "line 2: a quote is left open"),
        ("time_s,used_bytes,Time_S\n1,5,1\n", "line 1: .* `time_s` twice"),
        ("time_s,used\n1,5\n", "line 1: as a memory table it lacks the column `used_bytes`"),
        pytest.param("time_s,used_bytes\n" + "," * 200_000, "line 2: the line is longer", id="long"),
    ],
)
def test_what_cannot_be_read_is_named_by_file_line_and_cause(tmp_path, content, message):
    with pytest.raises(FormatError, match=f"table.csv, {message}"):
        read_text(tmp_path, content)


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_CHUNK_ROWS", 4)
    monkeypatch.setattr(tables, "MAX_ROWS", 8)
    with pytest.raises(FormatError, match=r"line 10: .* limit of 8 rows"):
        read_text(tmp_path, as_csv(memory_rows()))


@pytest.mark.parametrize(
    ("cell", "time_ns"),
    [
        ("1764189075.123456789", 1764189075_123456789),
        ("1.764189075123456789e9", 1764189075_123456789),
        ("1e+05", 10**14),
        ("-0.5", -500_000_000),
        ("2025-11-26T21:31:15.000000001+01:00", 1764189075_000000001),
    ],
)
def test_times_keep_every_nanosecond(tmp_path, cell, time_ns):
    recording, _ = read_text(tmp_path, f"time_s,used_bytes\n0.25,5\n{cell},5\n")
    assert sorted(recording.memory.time_ns) == sorted([250_000_000, time_ns])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)
@given(st.integers(0, 400), st.integers(0, 20), st.text('",;.\n\r\0-e9 #:\ufeff', max_size=4))
def test_a_damaged_table_never_gives_a_traceback(tmp_path, at, lost, put):
    text = as_csv(operations_rows())
    try:
        recording, _ = read_text(tmp_path, text[:at] + put + text[at + lost :])
    except RankwatchError as error:
        assert "table.csv" in str(error)
    else:
        assert len(recording.operations.rank) >= len(operations_rows()) - 3
