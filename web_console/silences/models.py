"""The request and response bodies for silences."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated, Self

from google.protobuf import json_format
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, StringConstraints, model_validator

from rankwatch._internal.model.batches import MAX_NAME_LENGTH
from rankwatch.anomalies import Kind
from rankwatch.errors import RankwatchError
from rankwatch.v1 import anomaly_pb2

# Anything that is wrong for longer belongs in the thresholds file, where changes are reviewed.
LONGEST = timedelta(days=90)

_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH)]


class SilenceState(StrEnum):
    ACTIVE = "active"
    EXPIRED = "expired"
    ENDED = "ended"

    @staticmethod
    def of(record: anomaly_pb2.Silence, now: datetime) -> "SilenceState":
        if record.HasField("ended_at"):
            return SilenceState.ENDED
        return SilenceState.ACTIVE if record.expires_at.ToDatetime(UTC) > now else SilenceState.EXPIRED


class NewSilence(BaseModel):
    """A new silence. It covers the anomalies that match every field that is given."""

    # A misspelt field would otherwise widen the silence.
    model_config = ConfigDict(extra="forbid")

    job: _Name | None = Field(None, description="A job's id, or its name with * and ? as wildcards.")
    node: _Name | None = Field(None, description="Every node of the anomaly must match it. Takes * and ?.")
    kind: Kind | None = None
    anomaly_id: _Name | None = None
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
    author: _Name | None = Field(None, description="For a shared token: it is recorded beside the caller.")
    duration_s: float | None = Field(None, gt=0, allow_inf_nan=False)
    expires_at: AwareDatetime | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not (self.job or self.node or self.kind or self.anomaly_id):
            raise ValueError("a silence needs a job, a node, a kind or an anomaly_id")
        if (self.duration_s is None) == (self.expires_at is None):
            raise ValueError("a silence needs either duration_s or expires_at")
        return self

    def expiry(self, now: datetime) -> datetime:
        """Return when it expires if it begins now."""
        seconds = (self.expires_at - now).total_seconds() if self.expires_at else self.duration_s or 0
        if seconds <= 0:
            raise RankwatchError(f"That expiry has passed: it is {now:%Y-%m-%d %H:%M:%S} UTC.")
        if seconds > LONGEST.total_seconds():
            raise RankwatchError(
                f"A silence lasts {LONGEST.days} days at most. To turn a kind of anomaly off for good, "
                "set its severity to `off` in the thresholds file."
            )
        return now + timedelta(seconds=seconds)


class Silence(BaseModel):
    """A silence. Fields that were not given are left out."""

    id: str
    state: SilenceState
    job: str | None = None
    node: str | None = None
    kind: str | None = None
    anomaly_id: str | None = None
    author: str
    reason: str
    created_at: datetime
    expires_at: datetime
    ended_at: datetime | None = None
    ended_by: str | None = None
    covers: list[str] | None = Field(None, description="When it is made: the open anomalies that it covers.")

    @classmethod
    def of(cls, record: anomaly_pb2.Silence, now: datetime) -> Self:
        fields = json_format.MessageToDict(
            record, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
        return cls(state=SilenceState.of(record, now), **fields)
