import pytest

from rankwatch.v1.anomaly_pb2 import Diagnosis, Silence
from rankwatch_cli.output.terminal import new_console, print_anomalies
from tests.sinks.results import AWKWARD_NAME, NOW_NS, anomaly


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_other_peoples_text_stays_text(terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("COLUMNS", "200")
    record = anomaly(job=AWKWARD_NAME, summary=AWKWARD_NAME, advice=[AWKWARD_NAME])
    record.diagnosis.CopyFrom(Diagnosis(state="done", summary=AWKWARD_NAME, advice=[AWKWARD_NAME]))
    record.silence.CopyFrom(Silence(author=AWKWARD_NAME, reason=AWKWARD_NAME))
    print_anomalies(new_console(), [record])
    output = capsys.readouterr().out
    assert output.count("c=d\\n[red]<i>\\x1b[2J") == 7
    assert "\x1b[2J" not in output


def test_a_resolved_anomaly_says_how_it_ended(capsys):
    record = anomaly(state="resolved", reason="job_ended", cause="python_gc", ranks=range(20))
    record.resolved_at.FromNanoseconds(NOW_NS + 75 * 10**9)
    print_anomalies(new_console(), [record])
    output = capsys.readouterr().out
    assert (
        "RESOLVED straggler (python_gc)  llama  ranks 0, 1, 2, 3, 4, 5, 6, 7 and 12 more  node n1" in output
    )
    assert "ended after 75 s (job ended)" in output
