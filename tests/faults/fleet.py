"""A Kafka, an InfluxDB, a gateway and processors of a test's own, so that it can kill them."""

import contextlib
import json
import os
import signal
import time
from unittest import mock

import psutil
from prometheus_client.parser import text_string_to_metric_families

from rankwatch._internal.kafka import topics
from rankwatch.v1.events_pb2 import Envelope
from rankwatch.v1.summary_pb2 import Summary
from rankwatch_cli.stack import downloads, servers
from tests.faults.cable import reserved_port
from tests.jobs import wait_until
from tests.servers import Running
from tests.sinks.kafka import messages_of


def series(service, name):
    """Return the samples of one of a service's metrics."""
    # Tests poll this, and a scrape takes the time of the service that they wait for.
    time.sleep(0.2)
    lines = [line for line in service.metrics().splitlines() if line.startswith(f"rankwatch_{name}")]
    return [
        sample for family in text_string_to_metric_families("\n".join(lines)) for sample in family.samples
    ]


def total(service, name):
    return sum(sample.value for sample in series(service, name))


class Fleet(contextlib.ExitStack):
    """For a `with` block."""

    def __init__(self, folder, names=("kafka", "influx")):
        super().__init__()
        self._names = names
        self._folder = folder
        self.port = self.enter_context(reserved_port())
        self.services = []

    def __enter__(self):
        self.start_servers()
        for name in self._names:
            self.callback(self.kill_server, name, reserve=False)
        return self

    def start_servers(self):
        """Start those that are not running."""
        stack = servers.Stack(self._folder)
        with mock.patch.object(servers, "_CONFIGS", {name: servers._CONFIGS[name] for name in self._names}):
            stack.up(downloads.MAVEN_CENTRAL)
        addresses = stack.addresses()
        self.kafka, self.influx = addresses["kafka"], addresses["influx"]

    def kill_server(self, name, *, reserve=True):
        state = json.loads((self._folder / "stack/servers.json").read_text())
        [(pid, port)] = [
            (server["pid"], server["port"]) for server in state["servers"] if server["name"] == name
        ]

        def is_running():
            with contextlib.suppress(psutil.Error):
                return any(str(self._folder) in word for word in psutil.Process(pid).cmdline())

        if is_running():
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not is_running(), f"{name} to end")
        # Its command line vanishes a moment before its sockets do.
        wait_until(lambda: not reserve or self._reserve(port), f"the port of {name}")

    def _reserve(self, port):
        with contextlib.suppress(OSError):
            return self.enter_context(reserved_port(port))

    def start(self, command, *arguments):
        self.services.append(Running(self._folder, command, "--kafka", self.kafka, *arguments))
        self.callback(self.services[-1].kill)
        return self.services[-1]

    def gateway(self):
        return self.start("gateway", "--grpc", f"127.0.0.1:{self.port}")

    def processor(self):
        return self.start("processor", "--influx", self.influx)

    def wait_for_shares(self, *processors):
        """Wait until these processors, and no others, judge all partitions."""

        def shared():
            held = [total(processor, "processor_partitions") for processor in processors]
            return all(held) and sum(held) == topics.DEFAULT_PARTITIONS

        wait_until(shared, f"{len(processors)} processors to share the partitions")

    def anomalies(self):
        """Return every record on the topic, each job's in order."""
        return [json.loads(message.value) for message in messages_of(self, topics.ANOMALIES)]

    def incidents(self):
        """Return the highest revision of each id."""
        records = sorted(self.anomalies(), key=lambda record: record["revision"])
        return list({record["id"]: record for record in records}.values())

    def job_summaries(self):
        """Return the last summary of each job."""
        summaries = [Summary.FromString(message.value) for message in messages_of(self, topics.SUMMARIES)]
        return {each.job.job.id: each.job for each in summaries if each.HasField("job")}

    def stored_batches(self):
        """Return the batches on the events topic by their identities."""
        found = {}
        for message in messages_of(self, topics.EVENTS):
            if message.value.startswith(b"\x08\x01"):
                found |= {identity(batch): batch for batch in Envelope.FromString(message.value).batches}
        return found


def identity(batch):
    return batch.job.id, batch.node, batch.stream_id, batch.sequence
