"""Reads the fixtures, which `scripts/freeze_release.py` made with the code of a release."""

import json
import lzma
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
