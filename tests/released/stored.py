"""Reads the fixtures, which `scripts/freeze_release.py` made with the code of a release."""

import json
import lzma
import re
from pathlib import Path

# Commit 2632462.
V1 = Path(__file__).parent / "v1"


def read(name):
    content = (V1 / name).read_bytes()
    return lzma.decompress(content) if name.endswith(".xz") else content


def read_json(name):
    return json.loads(read(name))


def without_additions(found, released):
    """Return `found` without the keys that `released` lacks, at any depth. A later release may add fields."""
    if isinstance(found, dict) and isinstance(released, dict):
        return {key: without_additions(found[key], released[key]) for key in released if key in found}
    if isinstance(found, list) and isinstance(released, list) and len(found) == len(released):
        return list(map(without_additions, found, released))
    return found


def assert_same(found, released):
    __tracebackhide__ = True
    assert without_additions(found, released) == released


def unpack(name, folder):
    """Copy a folder of fixtures, whose files are compressed, to where the code may change them."""
    for path in (V1 / name).rglob("*.xz"):
        copy = folder / path.relative_to(V1 / name).with_suffix("")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(lzma.decompress(path.read_bytes()))
    return folder


def missing_points(released, found):
    """Return the fields of the released InfluxDB lines that are not among those found, with equal values."""
    return sorted(set(_fields(released)) - set(_fields(found)))


def _fields(lines):
    for line in filter(None, lines):
        series, fields, time_ns = re.fullmatch(r"(.*?[^\\]) (.*) (\d+)", line).groups()
        yield from (
            (series, field, time_ns) for field in re.findall(r'\w+=(?:"(?:\\.|[^"])*"|[^,]+)', fields)
        )
