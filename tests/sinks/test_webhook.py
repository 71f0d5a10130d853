import contextlib
import json
import logging
import ssl
import time

import httpx
import pytest
from prometheus_client import CollectorRegistry

from rankwatch._internal.security.secrets import Secret
from rankwatch.anomalies import Severity, to_dict
from rankwatch.errors import RankwatchError
from rankwatch.v1.anomaly_pb2 import Diagnosis, Silence
from sinks.delivery.retry import write_with_retry
from sinks.webhook.notifications import open_filter
from sinks.webhook.sink import WebhookSink, webhook_sink
from sinks.webhook.slack import slack_message
from tests.receiver import SECRET_PATH, Receiver
from tests.sinks.results import anomaly, job_summary

TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def revision(number, *changes, after_s=0, **fields):
    record = anomaly(number, changes=changes, **fields)
    record.updated_at.seconds += after_s
    return record


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
def secret(tmp_path, receiver):
    (tmp_path / "url").write_text(f"\ufeff{receiver.url}\r\n")
    return Secret("webhook-url", tmp_path / "url")


@pytest.fixture
def registry():
    return CollectorRegistry()


@pytest.fixture
def notifications(tmp_path):
    with open_filter(tmp_path, Severity.WARNING) as notifications:
        yield notifications


@pytest.fixture
async def sink(secret, notifications, registry):
    async with webhook_sink(secret, to_dict, notifications, TLS, registry) as sink:
        yield sink


def revisions(receiver):
    return [message["revision"] for message in receiver.messages]


def count(registry, outcome):
    return registry.get_sample_value("rankwatch_webhook_messages_total", {"outcome": outcome})


async def test_only_notable_changes_are_posted_and_only_once(sink, receiver):
    done = Diagnosis(state="done", attempt=1)
    story = [
        revision(1, "state"),
        revision(2, "diagnosis", diagnosis=Diagnosis(state="running", attempt=1)),
        revision(3, "diagnosis", diagnosis=done),
        revision(4, "diagnosis", diagnosis=Diagnosis(state="failed", attempt=2)),
        revision(5, "culprits", ranks=[1, 2], after_s=5),
        revision(6, ranks=[1, 2], after_s=65),
        revision(7, ranks=[1, 2], after_s=125),
        revision(8, "state", state="resolved", severity="info"),
    ]
    await sink.write([job_summary(), *story[:3], *story, story[0]])
    assert receiver.messages == [to_dict(story[number - 1]) for number in (1, 3, 6, 8)]
    path, headers = receiver.attempts[0]
    assert (path, headers["Idempotency-Key"]) == (SECRET_PATH, "a1-1")


async def test_after_a_restart_new_figures_of_an_old_incident_are_no_news(sink, receiver):
    await sink.write([revision(7), revision(8, "severity", severity="critical")])
    assert revisions(receiver) == [8]


async def test_mild_and_silenced_records_wait_until_they_are_neither(sink, receiver, registry):
    mild, silenced = revision(1, "state", severity="info"), revision(2, "severity", silence=Silence(id="s"))
    await sink.write([mild, silenced, silenced, revision(3, "silence")])
    assert (revisions(receiver), count(registry, "silenced")) == ([3], 1)


@pytest.mark.parametrize("unheard", [{"silence": Silence(id="s")}, {"severity": "info"}])
async def test_whoever_heard_of_an_opening_hears_of_its_end_also_after_a_restart(
    sink, secret, receiver, tmp_path, unheard
):
    await sink.write([revision(1, "state"), revision(1, "state", id="other", **unheard)])
    with open_filter(tmp_path, Severity.WARNING) as notifications:
        async with webhook_sink(secret, to_dict, notifications, TLS, CollectorRegistry()) as restarted:
            await restarted.write(
                [revision(2, "state", id=name, state="resolved", **unheard) for name in ("other", "a1")]
            )
    assert [(each["id"], each["state"]) for each in receiver.messages] == [("a1", "open"), ("a1", "resolved")]


async def test_a_silence_holds_back_all_but_that_end(sink, receiver):
    states = ("open", "resolved", "open", "resolved")
    muted = [revision(n, "state", state=each, silence=Silence(id="s")) for n, each in enumerate(states, 2)]
    await sink.write([revision(1, "state"), *muted])
    assert revisions(receiver) == [1, 3]


async def test_an_outage_is_ridden_out_in_order_and_as_slowly_as_asked(sink, receiver, registry):
    receiver.answers = [(200, {}), (429, {"Retry-After": "1"}), (503, {"Retry-After": "soon"})]
    started = time.monotonic()
    await write_with_retry(sink, [revision(number, "state") for number in (1, 2, 3)])
    assert time.monotonic() - started >= 1
    assert revisions(receiver) == [1, 2, 3]
    assert registry.get_sample_value("rankwatch_webhook_retries_total") == 2
    assert registry.get_sample_value("rankwatch_webhook_failing") == 0


async def test_a_refusal_or_a_redirect_holds_up_no_other_message(sink, receiver, registry):
    receiver.answers = [(400, {}), (307, {"Location": f"{receiver.url}/moved"})]
    await sink.write([revision(number, "state") for number in (1, 2, 3)])
    assert (revisions(receiver), count(registry, "refused"), len(receiver.attempts)) == ([3], 2, 3)


async def test_a_message_that_only_ever_gets_500_is_given_up(secret, notifications, receiver, registry):
    now, story = [0.0], [revision(1, "state"), revision(2, "state")]
    receiver.answers = [(500, {})] * 2
    async with httpx.AsyncClient(verify=TLS, trust_env=False) as client:
        sink = WebhookSink(client, secret, to_dict, notifications, registry, lambda: now[0])
        with pytest.raises(ConnectionError, match="500"):
            await sink.write(story)
        now[0] += 1000
        await sink.write(story)
    assert revisions(receiver) == [2]


async def test_the_url_is_never_shown_and_can_be_replaced(sink, secret, receiver, caplog):
    caplog.set_level(logging.INFO)
    secret.file.write_text(receiver.url.replace("http:", "https:"))
    with pytest.raises(ConnectionError, match="Cannot reach the webhook") as raised:
        await sink.write([revision(1, "state")])
    secret.file.write_text(receiver.url)
    receiver.answers = [(404, {})]
    await sink.write([revision(1, "state"), revision(2, "state")])
    assert revisions(receiver) == [2]
    assert "status 404" in caplog.text
    assert "s3cr3t" not in f"{caplog.text}{raised.value}{raised.value.__cause__}"


@pytest.mark.parametrize(
    "url", ["s3cr3t", "ftp://127.0.0.1/s3cr3t", "http://127.0.0.1:s3cr3t/", "http:///s3cr3t"]
)
async def test_what_is_no_url_is_refused_without_being_shown(secret, notifications, registry, url):
    secret.file.write_text(url)
    async with contextlib.AsyncExitStack() as stack:
        with pytest.raises(RankwatchError, match="must hold one URL") as raised:
            await stack.enter_async_context(webhook_sink(secret, to_dict, notifications, TLS, registry))
    assert "s3cr3t" not in str(raised.value)


def test_slack_gets_the_root_cause_and_links_with_users_text_as_text():
    diagnosis = Diagnosis(state="done", summary="In <module> (__init__.py:3).", report_url="http://c/r?a&b|c")
    record = anomaly(job="<!channel>" + "&" * 200, diagnosis=diagnosis, link="http://c/anomalies/a1")
    record.advice.append("<http://127.0.0.1|click> " * 500)
    message = slack_message(record)
    header, *sections, footer = message["blocks"]
    assert header["text"]["text"].startswith("Warning: straggler in &lt;!channel&gt;&amp;")
    assert header["text"]["text"].endswith("&amp;…")
    assert len(header["text"]["text"]) <= 150
    assert all(
        each["text"]["type"] == "plain_text" and len(each["text"]["text"]) <= 3000 for each in sections
    )
    assert sections[1]["text"]["text"] == "Root cause: In &lt;module&gt; (__init__.py:3)."
    assert "<" not in json.dumps([message["text"], header, sections])
    assert footer["elements"][0]["text"] == (
        "<http://c/anomalies/a1|Open in rankwatch> · <http://c/r?a&amp;b%7Cc|Report> · id a1"
    )


def test_slack_is_told_why_an_incident_of_a_node_ended():
    message = slack_message(anomaly(job="", state="resolved", reason="data_lost", advice=["Drain it."]))
    assert message["text"] == "Resolved (data lost): straggler on n1\nRank 1 is slow."
    assert "Drain" not in json.dumps(message)
