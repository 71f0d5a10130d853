"""Made-up requests as OTLP, and the way from there to a service's figures without any server."""

import hashlib
import itertools
import json
import random

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from rankwatch._internal.spans.spans import span_groups, traces_document
from rankwatch._internal.spans.trees import nodes_of

S = 10**9
MS = 10**6
EPOCH_NS = 1_780_000_200 * S
SERVER = 2


def set_attributes(attributes, values):
    for key, value in values.items():
        kind = {str: "string", int: "int", float: "double", bool: "bool"}[type(value)]
        attributes.add(key=key, value={f"{kind}_value": value})


class Export:
    """Times are milliseconds after `epoch_ns`."""

    _ids = itertools.count(1)

    def __init__(self, epoch_ns=EPOCH_NS):
        self.message = ExportTraceServiceRequest()
        self.epoch_ns = epoch_ns
        self._scopes = {}

    def span(self, name, start, length, parent=None, service="api", process=None, kind=0, **attributes):
        resource = {"service.name": service, **(process or {})}
        if (key := tuple(resource.items())) not in self._scopes:
            added = self.message.resource_spans.add()
            set_attributes(added.resource.attributes, resource)
            self._scopes[key] = added.scope_spans.add()
        number = next(self._ids)
        span = self._scopes[key].spans.add(
            trace_id=parent.trace_id if parent else hashlib.md5(number.to_bytes(8)).digest(),
            span_id=number.to_bytes(8),
            parent_span_id=parent.span_id if parent else b"",
            name=name,
            kind=kind,
            start_time_unix_nano=self.epoch_ns + round(start * MS),
            end_time_unix_nano=self.epoch_ns + round((start + length) * MS),
        )
        set_attributes(span.attributes, attributes)
        return span

    def request(self, start, stages, service="api", process=None, **model):
        """A request whose stages follow one another. `worker/forward` runs in the service `worker`."""
        root = self.span("POST /generate", start, sum(stages.values()), None, service, process, SERVER)
        for path, length in stages.items():
            owner, _, name = path.rpartition("/")
            attributes = model if name == "forward" else {}
            if name:
                self.span(name, start, length, root, owner or service, process, **attributes)
            start += length
        return root

    def groups(self, received_ns=None):
        """Each is received a second after its last span has ended, unless a time is given."""
        groups, rejections = span_groups(self.message, received_ns or 0)
        assert not rejections
        for group in groups:
            group.received_utc_ns = received_ns or max(span.end_utc_ns for span in group.spans) + S
        return sorted(groups, key=lambda group: group.received_utc_ns)

    def save(self, path):
        path.write_text(json.dumps(traces_document((g.trace_id, nodes_of(g)) for g in self.groups())))
        return path


def served(stages, count=300, every_ms=200, epoch_ns=EPOCH_NS, seed=0, **more):
    """Steady requests. `stages` maps names to milliseconds, or is a function of the request's number."""
    export, chance = Export(epoch_ns), random.Random(seed)
    for number in range(count):
        lengths = stages(number) if callable(stages) else stages
        export.request(
            number * every_ms, {k: v * chance.uniform(0.9, 1.1) for k, v in lengths.items()}, **more
        )
    return export
