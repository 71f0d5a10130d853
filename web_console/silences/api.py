"""`/api/v1/silences`."""

from http import HTTPStatus
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from rankwatch._internal.model.silences import covers
from rankwatch.anomalies import Kind, State
from rankwatch.errors import RankwatchError
from rankwatch.v1 import anomaly_pb2
from sinks.store.history import History
from web_console.captures.bodies import read_body
from web_console.http_base.access import caller_name
from web_console.http_base.errors import NotFoundError
from web_console.http_base.paging import Paging
from web_console.silences.models import NewSilence, Silence, SilenceState
from web_console.silences.store import Silences

# Enough for the longest fields, even if every character is escaped.
_MAX_BODY_BYTES = 32_768
_MAX_OPEN = 10_000


class SilenceList(BaseModel):
    """The newest first."""

    silences: list[Silence]


async def _read(request: Request) -> NewSilence:
    body = await read_body(request, _MAX_BODY_BYTES)
    try:
        return NewSilence.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        problems = [{**problem, "loc": ("body", *problem["loc"])} for problem in error.errors()]
        raise RequestValidationError(problems) from error


def silences_router(silences: Silences, history: History) -> APIRouter:
    router = APIRouter(prefix="/api/v1/silences")
    schema = NewSilence.model_json_schema()
    schema["properties"]["kind"] = schema.pop("$defs")["Kind"]
    body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

    def described(record: anomaly_pb2.Silence | None) -> Silence:
        if record is None:
            raise NotFoundError("No silence has that id.")
        return Silence.of(record, silences.now())

    @router.get("", response_model_exclude_none=True)
    async def list_silences(
        page: Paging,
        state: SilenceState | None = None,
        job: Annotated[str | None, Query(description="As the silence spells it.")] = None,
        node: str | None = None,
        kind: Kind | None = None,
        anomaly_id: str | None = None,
    ) -> SilenceList:
        """Silences in force, and those of the last 30 days."""
        wanted = {"job": job, "node": node, "kind": kind, "anomaly_id": anomaly_id}
        now = silences.now()
        found = [
            record
            for record in silences.all()
            if all(value in (None, getattr(record, name)) for name, value in wanted.items())
            and state in (None, SilenceState.of(record, now))
        ]
        return SilenceList(silences=[Silence.of(record, now) for record in page.of(found)])

    @router.post("", status_code=HTTPStatus.CREATED, response_model_exclude_none=True, openapi_extra=body)
    async def add_silence(request: Request) -> Silence:
        """Hold back the alerts, webhooks and automatic captures of some anomalies."""
        new = await _read(request)
        if new.anomaly_id and not history.anomaly(new.anomaly_id):
            raise RankwatchError(f"No anomaly has the id {new.anomaly_id!r}.")
        record = silences.add(new, caller_name(request))
        silence = described(record)
        open_anomalies = history.anomalies(_MAX_OPEN, state=State.OPEN)
        silence.covers = [each.id for each in open_anomalies if covers(record, each)]
        return silence

    @router.get("/{silence_id}", response_model_exclude_none=True)
    async def get_silence(silence_id: str) -> Silence:
        """One silence."""
        return described(silences.get(silence_id))

    @router.delete("/{silence_id}", response_model_exclude_none=True)
    async def end_silence(silence_id: str, request: Request) -> Silence:
        """End a silence now. It stays in the list."""
        return described(silences.end(silence_id, caller_name(request)))

    return router
