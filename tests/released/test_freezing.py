"""The script that stores a release's files follows today's private modules."""

import json
import lzma
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def topics_in(folder):
    messages = json.loads(lzma.decompress((folder / "topics/messages.json.xz").read_bytes()))
    return {each["topic"] for each in messages}


def test_todays_code_can_be_frozen_as_the_next_release(tmp_path):
    subprocess.run(
        [sys.executable, ROOT / "scripts/freeze_release.py", ROOT, tmp_path, "agent", "topics"], check=True
    )
    released = Path(__file__).with_name("v1")
    assert topics_in(tmp_path) >= topics_in(released)
    assert {path.name for path in tmp_path.glob("agent/*")} == {
        path.name for path in released.glob("agent/*")
    }
