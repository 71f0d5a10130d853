"""`/api/v1/`: jobs and anomalies from the history."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from google.protobuf.descriptor import FieldDescriptor
from pydantic import BaseModel, Field, WithJsonSchema

from rankwatch import anomalies
from rankwatch._internal.model.kinds import traits
from sinks.store.history import History, JobOrder
from web_console.api.fleet import fleet_router
from web_console.api.jobs import Job, JobState, describe_jobs, find_job
from web_console.api.ranks import ranks_router
from web_console.api.series import UnixTime
from web_console.http_base.errors import NotFoundError
from web_console.http_base.paging import Paging, Search

_JobFilter = Annotated[str | None, Query(description="A job's name or id.")]
_JSON_TYPES = {
    FieldDescriptor.TYPE_STRING: "string",
    FieldDescriptor.TYPE_BOOL: "boolean",
    FieldDescriptor.TYPE_DOUBLE: "number",
}


def _field_schema(field: Any) -> dict[str, Any]:
    if field.message_type is None:
        schema = {"type": _JSON_TYPES.get(field.type, "integer")}
    elif field.message_type.name == "Timestamp":
        schema = {"type": "string", "format": "date-time"}
    else:
        schema = {"type": "object"}
    is_map = field.message_type is not None and field.message_type.GetOptions().map_entry
    return {"type": "array", "items": schema} if field.is_repeated and not is_map else schema


# The record is defined in protobuf, so its schema is derived from there and not written a second time.
_ANOMALY_SCHEMA = {
    "title": "Anomaly",
    "type": "object",
    "properties": {field.name: _field_schema(field) for field in anomalies.Anomaly.DESCRIPTOR.fields},
}


_Record = Annotated[dict[str, Any], WithJsonSchema(_ANOMALY_SCHEMA)]


class Anomalies(BaseModel):
    """The latest record of each id."""

    anomalies: list[_Record]


class Revisions(BaseModel):
    """The first and the latest records of one anomaly, in order."""

    revisions: list[_Record]


class KindEntry(BaseModel):
    name: anomalies.Kind
    diagnosis_method: str | None = Field(description="compare_ranks, stack_dump, memory or network, if any.")


class KindList(BaseModel):
    kinds: list[KindEntry]


class Jobs(BaseModel):
    jobs: list[Job]


def api_router(history: History) -> APIRouter:
    router = APIRouter(prefix="/api/v1")
    # Add these before the route for one job, which would match their paths: a job's id may contain a slash.
    router.include_router(ranks_router(history))
    router.include_router(fleet_router(history))

    @router.get("/jobs")
    async def list_jobs(
        page: Paging,
        job: _JobFilter = None,
        state: JobState | None = None,
        running: Annotated[bool | None, Query(description="Neither ended nor lost.")] = None,
        q: Search = None,
        sort: JobOrder = "updated",
    ) -> Jobs:
        """Running and recent jobs. By default, the most recently updated come first."""
        filters = {"job": job, "state": state, "running": running, "text": q}
        page.count(history.count_jobs(**filters))
        summaries = history.jobs(page.limit, offset=page.offset, order=sort, **filters)
        return Jobs(jobs=describe_jobs(history, summaries))

    @router.get("/jobs/{job_id:path}")
    async def get_job(job_id: str) -> Job:
        """One job."""
        return describe_jobs(history, [find_job(history, job_id)])[0]

    @router.get("/anomalies")
    async def list_anomalies(
        page: Paging,
        state: anomalies.State | None = None,
        kind: anomalies.Kind | None = None,
        severity: anomalies.Severity | None = None,
        job: _JobFilter = None,
        node: Annotated[str | None, Query(description="A culprit's node.")] = None,
        since: Annotated[UnixTime | None, Query(description="Open, or changed since this time.")] = None,
        q: Search = None,
    ) -> Anomalies:
        """The latest record of each anomaly: open ones first, then the most recently changed."""
        filters: dict[str, Any] = {"state": state, "kind": kind, "severity": severity, "job": job}
        filters |= {"node": node, "since_s": since, "text": q}
        page.count(history.count_anomalies(**filters))
        records = history.anomalies(page.limit, offset=page.offset, **filters)
        return Anomalies(anomalies=[anomalies.to_dict(record) for record in records])

    @router.get("/anomalies/kinds")
    async def list_anomaly_kinds(page: Paging) -> KindList:
        """The kinds of anomaly, each with the method by which an automatic capture diagnoses it."""
        methods = {kind: traits(kind).diagnosis for kind in anomalies.Kind}
        entries = [
            KindEntry(name=k, diagnosis_method=m.name.lower() if m else None) for k, m in methods.items()
        ]
        return KindList(kinds=page.of(entries))

    def find_anomaly(anomaly_id: str) -> anomalies.Anomaly:
        if record := history.anomaly(anomaly_id):
            return record
        raise NotFoundError(f"No anomaly of the last 30 days has the id {anomaly_id[:200]!r}.")

    @router.get("/anomalies/{anomaly_id}")
    async def get_anomaly(anomaly_id: str) -> _Record:
        """The latest record of one anomaly."""
        return anomalies.to_dict(find_anomaly(anomaly_id))

    @router.get("/anomalies/{anomaly_id}/revisions")
    async def list_revisions(anomaly_id: str, page: Paging) -> Revisions:
        """How an anomaly has changed."""
        find_anomaly(anomaly_id)
        return Revisions(revisions=[anomalies.to_dict(r) for r in page.of(history.revisions(anomaly_id))])

    return router
