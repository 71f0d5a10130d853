"""Results as the messages of their topics: anomalies in JSON, summaries in protobuf."""

import json
from typing import NamedTuple

from rankwatch import anomalies
from rankwatch._internal.kafka import topics
from rankwatch._internal.model.batches import job_key, node_key
from rankwatch._internal.versions import check_version, parse_message
from rankwatch.errors import FormatError
from rankwatch.v1.anomaly_pb2 import Anomaly
from rankwatch.v1.summary_pb2 import Summary
from sinks.base import Result

_SUMMARY_VERSION = 1


class Message(NamedTuple):
    """A Kafka message. Its key keeps each job's results in order."""

    topic: str
    value: bytes
    key: bytes


def key_of_anomaly(anomaly: Anomaly) -> str:
    """Return the key of the anomaly's job, or of its node when it has no job."""
    return job_key(anomaly.job_id) if anomaly.job_id else node_key("".join(anomaly.nodes[:1]))


def encode(result: Result) -> Message:
    if isinstance(result, Anomaly):
        document = json.dumps(anomalies.to_dict(result))
        return Message(topics.ANOMALIES, document.encode(), key_of_anomaly(result).encode())
    job_id = result.job.job.id or result.ranks.job_id
    key = job_key(job_id) if job_id else node_key(result.node.node)
    return Message(topics.SUMMARIES, result.SerializeToString(), key.encode())


def decode(topic: str, data: bytes) -> Result:
    """Read a message of a result topic, or raise `FormatError`."""
    if topic != topics.ANOMALIES:
        return parse_message(data, Summary, _SUMMARY_VERSION)
    try:
        if not isinstance(document := json.loads(data), dict):
            raise FormatError("it is not an anomaly record")
        anomaly = anomalies.from_dict(document)
    except (ValueError, RecursionError) as error:
        raise FormatError("it is not a result of rankwatch") from error
    check_version("anomaly", anomaly.format_version, anomalies.FORMAT_VERSION)
    return anomaly
