"""Routes each batch to the evaluator of its job or node."""

from collections.abc import Callable, Iterator

import msgspec

from rankwatch._internal.model.batches import MAX_TIME_NS, is_job_key, key_of
from rankwatch._internal.model.limits import MAX_JOBS_PER_PARTITION, MAX_NODES_PER_PARTITION, check_limit
from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch.anomalies import Reason
from rankwatch.errors import FormatError
from rankwatch.v1.events_pb2 import Batch, Job, Note
from stream_processors.engine.evaluators.base import Evaluator, Result
from stream_processors.engine.evaluators.checkpoints import Checkpoint, JobCheckpoint
from stream_processors.engine.evaluators.job import JobEvaluator
from stream_processors.engine.evaluators.node import NodeEvaluator
from stream_processors.engine.ingest.coalescing import OVERLOAD_JOBS
from stream_processors.engine.ingest.reorder_buffer import SECOND_NS
from stream_processors.engine.results import console_state
from stream_processors.engine.support import state_codec


class Engine:
    """The same batches give the same anomalies in any order, if they arrive within the allowed lateness.

    It is not thread-safe, and no method waits for anything.
    """

    def __init__(
        self, policy: ThresholdPolicy | None = None, on_error: Callable[[str, Exception], None] | None = None
    ) -> None:
        """With `on_error`, an exception in a key's evaluation goes there, and the key starts afresh."""
        self._on_error = on_error
        self._policy = policy or ThresholdPolicy()
        self._evaluators: dict[str, Evaluator] = {}
        self._jobs: set[str] = set()
        self._console = console_state.ConsoleState()

    def ingest(self, batch: Batch, received_utc_ns: int) -> list[Result]:
        """Take in a batch that has passed validation, with the time at which a gateway received it."""
        key = key_of(batch)
        evaluator = self._evaluators.get(key)
        if evaluator is None:
            self._check_room(key)
            epoch_ns = min(batch.end_ns + batch.clock.utc_offset_ns, received_utc_ns) // SECOND_NS * SECOND_NS
            evaluator = self._build(batch.job if batch.HasField("job") else None, epoch_ns)
            self._keep(key, evaluator)
        evaluator.admit(batch)
        evaluator.overloaded = len(self._jobs) > OVERLOAD_JOBS
        evaluator.buffer.add(batch, received_utc_ns)
        # After `admit`, so that a refused batch cannot lose these revisions.
        results = self._update_silences() if self._console.expire(received_utc_ns) else []
        return results + self._collect(key, evaluator.run())

    def apply_control_event(self, note: Note, received_utc_ns: int) -> list[Result]:
        """Apply a control event from the console. Do not replay one that a checkpoint covers."""
        match note.WhichOneof("kind"):
            case "diagnosis" if evaluator := self._evaluators.get(note.diagnosis.key):
                event = note.diagnosis
                return list(
                    evaluator.incidents.diagnose(event.anomaly_id, event.diagnosis, evaluator.evaluated_ns)
                )
            case "silence" if self._console.take(note.silence, received_utc_ns):
                return self._update_silences()
            case "link_prefix":
                self._console.link_prefix = note.link_prefix
        return []

    def _update_silences(self) -> list[Result]:
        return [
            record
            for evaluator in self._evaluators.values()
            for record in evaluator.incidents.update_silences(evaluator.evaluated_ns)
        ]

    def advance(self, now_utc_ns: int, *, awaited_before_ns: int = 0) -> list[Result]:
        """Report that time has passed on the gateways' clock. Call it only while caught up with the input.

        A key whose last batch came before `awaited_before_ns` is not silent: its agents are reconnecting.
        """
        results = self._update_silences() if self._console.expire(now_utc_ns) else []
        for key, evaluator in list(self._evaluators.items()):
            if evaluator.buffer.last_arrival_ns < awaited_before_ns:
                continue
            results += self._collect(key, evaluator.on_no_data(now_utc_ns - evaluator.buffer.last_arrival_ns))
            if evaluator.expired:
                self.drop(key)
        return results

    def finish(self) -> list[Result]:
        """Evaluate all buffered batches, at the end of a recording. Open incidents stay open."""
        return [
            result
            for evaluator in self._evaluators.values()
            for result in evaluator.finish(recording_ended=False)
        ]

    def keys(self) -> list[str]:
        """Return the keys to checkpoint: the jobs, the nodes, and the console's state if there is any."""
        return [*self._evaluators, console_state.KEY] if self._console else list(self._evaluators)

    def checkpoint(self, key: str) -> bytes:
        """Return the state of a key that a replay from `replay_from_ns` cannot rebuild."""
        return state_codec.encode(
            (self._console if key == console_state.KEY else self._evaluators[key]).save()
        )

    def replay_from_ns(self, key: str) -> int:
        """Return the time of arrival from which a key's batches must be fed again after `restore`."""
        if key == console_state.KEY:
            return MAX_TIME_NS
        evaluator = self._evaluators[key]
        return evaluator.buffer.arrived_since(evaluator.replay_span_ns())

    def restore(self, key: str, data: bytes) -> None:
        """Continue from a checkpoint. Batches that it covers rebuild the state and give no results."""
        document = state_codec.decode(data)
        try:
            if key == console_state.KEY:
                self._console.load(state_codec.convert(document, console_state.ConsoleCheckpoint))
                return
            saved = state_codec.convert(document, JobCheckpoint if is_job_key(key) else Checkpoint)
            evaluator = self._build(saved.job if isinstance(saved, JobCheckpoint) else None, saved.epoch_ns)
            evaluator.load(saved)
        except msgspec.ValidationError as error:
            raise FormatError(f"the checkpoint of {key} does not fit its schema: {error}") from error
        self._keep(key, evaluator)

    def drop(self, key: str) -> None:
        """Forget a key that another engine takes over."""
        self._evaluators.pop(key, None)
        self._jobs.discard(key)

    def _keep(self, key: str, evaluator: Evaluator) -> None:
        self._evaluators[key] = evaluator
        if is_job_key(key):
            self._jobs.add(key)

    def _check_room(self, key: str) -> None:
        if is_job_key(key):
            check_limit("jobs", "its partition", len(self._jobs) + 1, MAX_JOBS_PER_PARTITION)
        else:
            nodes = len(self._evaluators) - len(self._jobs)
            check_limit("nodes", "its partition", nodes + 1, MAX_NODES_PER_PARTITION)

    def _collect(self, key: str, evaluation: Iterator[Result]) -> list[Result]:
        results: list[Result] = []
        try:
            results.extend(evaluation)
        except Exception as error:
            if self._on_error is None:
                raise
            self._on_error(key, error)
            evaluator = self._evaluators[key]
            self.drop(key)
            results.extend(
                evaluator.incidents.close(Reason.DATA_LOST, evaluator.context(evaluator.evaluated_ns))
            )
        return results

    def _build(self, job: Job | None, epoch_ns: int) -> Evaluator:
        evaluator = (
            NodeEvaluator(self._policy.defaults, epoch_ns)
            if job is None
            else JobEvaluator(job, self._policy.for_job(job.name), epoch_ns)
        )
        evaluator.incidents.console = self._console
        return evaluator
