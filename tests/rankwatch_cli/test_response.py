"""The flags of silences, diagnosis and the webhook."""

import pytest

from rankwatch.errors import RankwatchError
from rankwatch_cli.commands.silence import _expiry
from rankwatch_cli.main import run
from rankwatch_cli.wiring.anomaly_response import ResponseOptions
from tests.sinks.results import anomaly


@pytest.mark.parametrize(
    ("duration", "until", "expected"),
    [
        (None, None, {"duration_s": 7200}),
        (" 1D 1.5h30s", None, {"duration_s": 91_830}),
        (None, "2026-03-02 09:00+02:00", {"expires_at": "2026-03-02T07:00:00+00:00"}),
    ],
)
def test_when_a_silence_ends(duration, until, expected):
    assert _expiry(duration, until) == expected


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Say what to silence"),
        (["--job=j", "--for=90"], "--for takes"),
        (["--job=j", "--for=2months"], "--for takes"),
        (["--job=j", "--until=tomorrow"], "--until takes"),
        (["--job=j", "--for=1h", "--until=2999-01-01"], "not both"),
    ],
)
def test_a_bad_silence_is_refused_before_anything_is_sent(arguments, words, capsys, monkeypatch):
    monkeypatch.setenv("RANKWATCH_NODE", "the-agents-name")
    assert run(["silence", "add", "--reason=r", "--http=127.0.0.1:0", *arguments]) == 2
    assert words in capsys.readouterr().err


def test_rules_come_after_the_switch_and_nothing_is_diagnosed_by_default():
    policies = ResponseOptions().policy(), ResponseOptions(diagnose=True, diagnose_rule=["p/*=off"]).policy()
    allowed = [[policy.allows(anomaly(job=job)) for job in ("a", "p/a")] for policy in policies]
    assert allowed == [[False, False], [True, False]]


@pytest.mark.parametrize(
    "url", ["console:7418", "https://ann:pw@console", "https://a b", "http://[", "http://c?x"]
)
def test_a_link_must_be_one_that_can_be_shared(url):
    with pytest.raises(RankwatchError, match="--public-url"):
        ResponseOptions(public_url=url)
