"""The input of a diagnosis, and helpers that build its result."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from profile_analysis.analysis import Analysis, analyze
from profile_analysis.model.frames import Stack, is_user_code
from rankwatch._internal.captures.model import RankCapture
from rankwatch.anomalies import Anomaly, DiagnosisState
from rankwatch.errors import RankwatchError
from rankwatch.v1 import anomaly_pb2
from rankwatch.v1.anomaly_pb2 import Diagnosis

# These keep a record within some tens of kilobytes. The report has the rest.
_MAX_FRAMES = 16
_MAX_NAME_LENGTH = 300
BASELINE_ADVICE = "Compare this capture with a baseline from when the job ran well."


@dataclass(frozen=True)
class Case:
    """An anomaly, and the finished capture that was made for it."""

    record: Anomaly
    folder: Path
    # By rank, including the ranks whose recording failed.
    captured: dict[int, RankCapture]

    @property
    def culprits(self) -> list[int]:
        """The captured ranks that are blamed."""
        return sorted(self.captured.keys() & set(self.record.ranks))

    @property
    def peers(self) -> list[int]:
        """The other ranks that were recorded."""
        blamed = set(self.record.ranks)
        return sorted(rank for rank, each in self.captured.items() if each.files and rank not in blamed)

    def figure(self, name: str) -> float:
        """Return a number of the evidence, or 0."""
        fields = self.record.evidence.fields
        return fields[name].number_value if name in fields else 0.0

    def read(self, rank: int) -> Analysis:
        """Analyse one rank's files. If it has none, raise `RankwatchError` with the reason."""
        captured = self.captured[rank]
        if not captured.files:
            raise RankwatchError(f"Rank {rank} could not be captured: {self.failure_reason(rank)}")
        return analyze([self.folder / captured.folder])

    def failure_reason(self, rank: int) -> str:
        captured = self.captured[rank]
        return captured.message or " ".join(captured.notes) or "it gave no files."


def found(summary: str, advice: Iterable[str], stack: Stack = ()) -> Diagnosis:
    """Return a diagnosis that names the root cause."""
    diagnosis = Diagnosis(state=DiagnosisState.DONE, summary=summary, advice=advice)
    locate(diagnosis, stack)
    return diagnosis


def inconclusive(summary: str, advice: Iterable[str] = ()) -> Diagnosis:
    """Return a diagnosis that explains why no root cause was found."""
    return Diagnosis(state=DiagnosisState.INCONCLUSIVE, summary=summary, advice=advice)


def locate(message: Diagnosis | anomaly_pb2.StackGroup, stack: Stack) -> None:
    """Set a message's stack, and set its location to the innermost frame in the user's own code."""
    frames = [
        anomaly_pb2.Frame(file=file[-_MAX_NAME_LENGTH:], line=line, function=function[:_MAX_NAME_LENGTH])
        for file, line, function in stack
    ]
    if frames:
        own = next((index for index, frame in enumerate(stack) if is_user_code(frame)), 0)
        message.location.CopyFrom(frames[own])
        message.stack.extend(frames[:_MAX_FRAMES])
