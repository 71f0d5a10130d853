"""An anomaly as a message for one of Slack's incoming webhooks."""

import html
import re
import urllib.parse
from typing import Any

from rankwatch.anomalies import Anomaly, Cause, DiagnosisState, State

# Slack refuses a whole message if a text is longer.
_HEADER_CHARACTERS = 150
_SECTION_CHARACTERS = 3000
_CUT_ENTITY = re.compile(r"&[a-z]*$")
_HEADINGS: dict[str, str] = {
    DiagnosisState.DONE: "Root cause",
    DiagnosisState.INCONCLUSIVE: "No root cause found",
    DiagnosisState.FAILED: "The diagnosis failed",
}


def slack_message(record: Anomaly) -> dict[str, Any]:
    """Return the message. All text that a job could have chosen is escaped, and sent as plain text."""
    is_open, diagnosis = record.state == State.OPEN, record.diagnosis
    status = record.severity.capitalize() if is_open else f"Resolved ({record.reason.replace('_', ' ')})"
    cause = "" if record.cause in ("", Cause.UNKNOWN) else f" ({record.cause})"
    place = f"in {record.job}" if record.job else f"on {', '.join(record.nodes)}"
    title = f"{status}: {record.kind}{cause} {place}"
    paragraphs = [record.summary]
    if diagnosis.state in _HEADINGS:
        paragraphs.append(f"{_HEADINGS[diagnosis.state]}: {diagnosis.summary}")
    if is_open:
        paragraphs.append("\n".join(f"• {advice}" for advice in (*diagnosis.advice, *record.advice)))
    links = {"Open in rankwatch": record.link, "Report": diagnosis.report_url}
    footer = [f"<{_url(url)}|{label}>" for label, url in links.items() if url]
    footer.append(_escaped(f"id {record.id}", _HEADER_CHARACTERS))
    footer_text = {"type": "mrkdwn", "text": " · ".join(footer), "verbatim": True}
    return {
        # For notifications, and for services that take Slack's format without its blocks.
        "text": _escaped("\n".join((title, *paragraphs[:2])), _SECTION_CHARACTERS),
        "mrkdwn": False,
        "blocks": [
            {"type": "header", "text": _plain(title, _HEADER_CHARACTERS)},
            *({"type": "section", "text": _plain(text, _SECTION_CHARACTERS)} for text in paragraphs if text),
            {"type": "context", "elements": [footer_text]},
        ],
    }


def _plain(text: str, limit: int) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text, limit), "emoji": False}


def _escaped(text: str, limit: int) -> str:
    # Slack knows these three entities and no others.
    escaped = html.escape(text, quote=False)
    return escaped if len(escaped) <= limit else _CUT_ENTITY.sub("", escaped[: limit - 1]) + "…"


def _url(url: str) -> str:
    return html.escape(urllib.parse.quote(url, safe=":/?&=#%[]@"), quote=False)
