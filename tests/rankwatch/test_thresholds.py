from dataclasses import fields
from pathlib import Path

import pytest

from rankwatch._internal.model.thresholds import Thresholds, load_policy
from rankwatch.errors import RankwatchError

EXAMPLE = """
slowdown_ratio = 0.3
severity.imbalance = "off"

[[job]]
match = "team-a/*"
hang_busy_after_s = 900
severity.straggler = "critical"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_job_gets_its_overrides_on_top_of_the_defaults(tmp_path, encoding):
    path = tmp_path / "thresholds.toml"
    path.write_text(EXAMPLE, encoding, newline="\r\n")
    policy = load_policy(path)
    mine, other = policy.for_job("team-a/llama"), policy.for_job("team-b/llama")
    assert (mine.slowdown_ratio, mine.hang_busy_after_s) == (0.3, 900)
    assert mine.severity == {"imbalance": "off", "straggler": "critical"}
    assert (other.hang_busy_after_s, other.severity) == (Thresholds().hang_busy_after_s, {"imbalance": "off"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("slowdown_ration = 1", "Did you mean slowdown_ratio"),
        ('slowdown_ratio = "15%"', "must be a number"),
        ("slowdown_ratio = nan", "must be a number"),
        ("interval_s = 0", "at least 0.01"),
        ('severity.stragler = "off"', "no kind 'stragler'"),
        ('severity.hang = "page"', "must be one of"),
        ("[job]\nmatch = 'a'", "double brackets"),
        ("[[job]]\nhang_after_s = 1", "needs a pattern"),
        ("a = ", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    path = tmp_path / "thresholds.toml"
    path.write_text(text)
    with pytest.raises(RankwatchError, match=message):
        load_policy(path)


def test_the_manual_lists_every_setting_as_the_code_has_it():
    page = (Path(__file__).parents[2] / "docs/reference/thresholds.md").read_text()
    rows = [
        f"| `{f.name}` | {f.default:,.10g} | {f.metadata['why']} |" for f in fields(Thresholds) if f.metadata
    ]
    assert [line for line in page.splitlines() if line.startswith("| `")] == rows
