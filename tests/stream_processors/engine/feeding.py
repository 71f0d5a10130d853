"""Runs batches through the engine, as if each arrived the moment that it ended."""

from rankwatch._internal.model.thresholds import ThresholdPolicy
from rankwatch.anomalies import Anomaly
from stream_processors.engine import Engine
from stream_processors.simulator import Scenario, simulate


def utc_ns(batch):
    return batch.end_ns + batch.clock.utc_offset_ns


def feed(batches, engine=None, *, finish=True):
    engine = engine or Engine()
    results = [result for batch in batches for result in engine.ingest(batch, utc_ns(batch))]
    return results + (engine.finish() if finish else [])


def records(results):
    return [result for result in results if isinstance(result, Anomaly)]


def incidents(results):
    """The last record of each id."""
    return list({record.id: record for record in records(results)}.values())


def job_summaries(results):
    return [result.job for result in results if not isinstance(result, Anomaly) and result.HasField("job")]


def judged(policy: ThresholdPolicy | None = None, **scenario):
    return incidents(feed(simulate(Scenario(**scenario)), Engine(policy)))


def verdicts(found):
    return [(record.kind, list(record.ranks)) for record in found]
