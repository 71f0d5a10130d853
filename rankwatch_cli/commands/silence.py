"""Hold back the alerts, webhooks and automatic captures of some anomalies."""

import re
import urllib.parse
from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from rankwatch.anomalies import Kind
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.api import ApiOptions, connect
from rankwatch_cli.options.groups import flattened, option
from rankwatch_cli.options.shared import Json
from rankwatch_cli.output.terminal import new_console, plain, print_json, print_table

command = typer.Typer(help=__doc__, add_completion=False)

_MATCHERS = {"job": "job", "node": "node", "kind": "kind", "anomaly_id": "id"}
_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_PART = r"(\d{1,9}(?:\.\d{1,9})?) ?([smhdw]) ?"
_DEFAULT_DURATION = "2h"


@command.command()
@flattened
def add(
    *,
    job: Annotated[str | None, option("A job's id, or its name with * and ?.", "NAME")] = None,
    node: Annotated[
        str | None,
        # RANKWATCH_NODE names the machine for its agent, and must not narrow a silence.
        option("A node's name, with * and ?.", "NAME", envvar="RANKWATCH_SILENCE_NODE"),
    ] = None,
    kind: Annotated[Kind | None, option("A kind of anomaly.", case_sensitive=False)] = None,
    anomaly_id: Annotated[str | None, option("One anomaly.", "ID", name="--id")] = None,
    reason: Annotated[str, option("Why, for whoever finds it.", "TEXT")],
    duration: Annotated[
        str | None, option(f"Such as 90m or 1d12h; {_DEFAULT_DURATION} if not given.", "TIME", name="--for")
    ] = None,
    until: Annotated[
        str | None, option("Such as 2026-03-02T09:00; local time unless it has a zone.", "TIME")
    ] = None,
    author: Annotated[str | None, option("Your name, where the token is shared.", "NAME")] = None,
    as_json: Json = False,
    options: ApiOptions,
) -> None:
    """Silence the anomalies that match all of --job, --node, --kind and --id that are given."""
    named = {"job": job, "node": node, "kind": kind, "anomaly_id": anomaly_id}
    if not any(named.values()):
        raise RankwatchError("Say what to silence, with --job, --node, --kind or --id.")
    body = {**named, "reason": reason, "author": author, **_expiry(duration, until)}
    with connect(options) as api:
        silence = api.request("POST", "silences", json=body)
    if as_json:
        print_json(silence)
        return
    count = len(silence["covers"])
    print(plain(f"Silence {silence['id']} holds until {_time(silence['expires_at'])} for {_scope(silence)}."))
    print(f"It covers {count or 'no'} open {'anomaly' if count == 1 else 'anomalies'} now.")


@command.command("list")
@flattened
def list_(
    *,
    past: Annotated[bool, option("Also those that are over.", name="--all")] = False,
    as_json: Json = False,
    options: ApiOptions,
) -> None:
    """List the silences that are in force."""
    with connect(options) as api:
        silences = list(api.pages("silences", **({} if past else {"state": "active"})))
    if as_json:
        print_json({"silences": silences})
    elif not silences:
        print("No silences.")
    else:
        rows = [(s["id"], s["state"], _scope(s), _until(s), s["author"], s["reason"]) for s in silences]
        print_table(new_console(), "Silences", ("id", "state", "covers", "until", "author", "reason"), rows)


@command.command()
@flattened
def end(
    silence_id: Annotated[str, typer.Argument(metavar="ID", help="The silence's id.")],
    *,
    as_json: Json = False,
    options: ApiOptions,
) -> None:
    """End a silence now. Anomalies that are still open then reach the webhook."""
    with connect(options) as api:
        silence = api.request("DELETE", f"silences/{urllib.parse.quote(silence_id, '', errors='replace')}")
    if as_json:
        print_json(silence)
    else:
        print(plain(f"Silence {silence['id']} {silence['state']} at {_until(silence)}."))


def _expiry(duration: str | None, until: str | None) -> dict[str, Any]:
    if until is None:
        text = (_DEFAULT_DURATION if duration is None else duration).strip().lower()
        if not re.fullmatch(f"({_PART})+", text):
            raise RankwatchError(f"--for takes a time such as 30m, 2h or 1d12h, and is {text[:50]!r}.")
        return {"duration_s": sum(float(count) * _UNIT_S[unit] for count, unit in re.findall(_PART, text))}
    if duration is not None:
        raise RankwatchError("Give --for or --until, not both.")
    try:
        return {"expires_at": datetime.fromisoformat(until.strip()).astimezone(UTC).isoformat()}
    except (ValueError, OverflowError) as error:
        raise RankwatchError(f"--until takes a time such as 2026-03-02T09:00, not {until[:50]!r}.") from error


def _scope(silence: dict[str, Any]) -> str:
    return ", ".join(f"{word} {silence[key]}" for key, word in _MATCHERS.items() if key in silence)


def _until(silence: dict[str, Any]) -> str:
    return _time(silence.get("ended_at", silence["expires_at"]))


def _time(text: str) -> str:
    return f"{datetime.fromisoformat(text).astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
