"""Recorded jobs with planted faults, the agents that play them, and what an undisturbed run makes of them."""

import asyncio
import contextlib
import pickle
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from prometheus_client import CollectorRegistry, Counter

from rankwatch.anomalies import to_dict
from sinks.influx.server import InfluxServer
from sinks.influx.sink import influx_sink
from stream_processors.simulator import runs, simulate
from tests.faults import recorded_agent
from tests.faults.cable import Cable
from tests.jobs import wait_until
from tests.servers import get
from tests.stream_processors.engine.feeding import feed, incidents, utc_ns
from tests.stream_processors.engine.idle_node import idle_node

SECOND_NS = 10**9
# Verdicts need the batches that follow them, and what the last ones leave open depends on the wall clock.
TAIL_S = 10


class Agent:
    """A process that plays some of the batches through a cable."""

    def __init__(self, folder, batches, port, speed):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True)
        self._speed = speed
        self.cable = Cable(port)
        rows = sorted(
            ((utc_ns(batch), batch.SerializeToString()) for batch in batches), key=lambda row: row[0]
        )
        (self._folder / "batches").write_bytes(pickle.dumps(rows))
        (self._folder / "made").write_text("0 0 0")
        self.allow(rows[0][0])
        self.start()

    def start(self):
        arguments = [recorded_agent.__name__, self._folder, self.cable.address, self._speed]
        self._process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)], cwd=Path(__file__).parents[2]
        )

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        self.cable.close()

    def allow(self, until_ns):
        recorded_agent.write(self._folder / "until", until_ns)

    def progress(self):
        """Return how many batches wait in its spool, and the event time that it has reached."""
        assert self._process.poll() is None
        _, waiting, reached_ns = map(int, (self._folder / "made").read_text().split())
        return waiting, reached_ns


class Recording:
    """Scenarios that share a start, cut to one length."""

    def __init__(self, scenarios, length_s):
        self.scenarios = scenarios
        self.start_ns = scenarios[0].start_utc_s * SECOND_NS
        self.end_ns = self.start_ns + length_s * SECOND_NS
        with mock.patch.object(runs, "_HUNG_S", length_s):
            everything = [batch for scenario in scenarios for batch in simulate(scenario)]
        # Its fault comes in the middle, so that failures lie on both sides.
        everything += idle_node(scenarios[0].start_utc_s, length_s, xid_at_s=length_s // 2)
        self.batches = sorted((batch for batch in everything if utc_ns(batch) <= self.end_ns), key=utc_ns)
        # A job that fell silent sooner would be lost, or not, by how long the run takes.
        lasting = {batch.job.id for batch in self.batches if utc_ns(batch) > self.end_ns - 2 * SECOND_NS}
        assert lasting - {""} == {scenario.name for scenario in scenarios}
        self.compared_ns = self.end_ns - TAIL_S * SECOND_NS
        self._results = feed(self.batches, finish=False)
        self.agents = []

    @contextlib.contextmanager
    def played(self, folder, port, speed, agent_of):
        """Run agents, with `agent_of(batch)` the number of the one that has a batch."""
        with contextlib.ExitStack() as running:
            for number in sorted({agent_of(batch) for batch in self.batches}):
                own = [batch for batch in self.batches if agent_of(batch) == number]
                self.agents.append(Agent(folder / f"agent-{number}", own, port, speed))
                running.callback(self.agents[-1].close)
            yield self.agents

    def allow(self, seconds):
        """Let the agents go on up to that second of the recording."""
        for agent in self.agents:
            agent.allow(min(self.start_ns + seconds * SECOND_NS, self.end_ns))

    def wait_for(self, seconds, *, acknowledged=True):
        """Wait until the agents have made their batches up to that second, and have no others waiting."""
        wanted_ns = min(self.start_ns + seconds * SECOND_NS, self.end_ns)

        def reached(agent):
            waiting, reached_ns = agent.progress()
            return reached_ns >= wanted_ns and not (acknowledged and waiting)

        wait_until(lambda: all(map(reached, self.agents)), f"the agents to reach second {seconds}", 300)

    def incidents(self):
        """Return the last record of each id in an undisturbed run."""
        return [to_dict(record) for record in incidents(self._results)]

    def assert_same_verdicts(self, read_incidents):
        """Wait until the incidents are those of an undisturbed run."""
        expected = _verdicts(self.incidents())
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: _verdicts(read_incidents()) == expected, "the verdicts", 60)
        found = _verdicts(read_incidents())
        assert found == expected, f"{found}, not {expected}"

    def assert_same_points(self, influx):
        """Wait until InfluxDB has the points of an undisturbed run and no others."""

        async def store():
            refused = Counter("refused", "", registry=CollectorRegistry())
            async with influx_sink(InfluxServer(influx, "undisturbed"), refused) as sink:
                await sink.write(self._results)

        asyncio.run(store())
        expected = self._points(influx, "undisturbed")
        assert {name for name, *_ in expected} == {
            f"rankwatch_{kind}" for kind in ("anomaly", "clock", "device", "job", "rank")
        }
        found = {}

        def has_all(since_ns):
            time.sleep(0.5)
            found.clear()
            found.update(self._points(influx, "rankwatch", since_ns))
            return all(key in found for key in expected if key[1] >= since_ns)

        # Reading them all is slow, so the last ones are awaited first.
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: has_all(self.compared_ns - 4 * SECOND_NS), "the last points")
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: has_all(0), "the points", 60)
        wanted = {
            key: {name: _close_to(name, value) for name, value in fields.items()}
            for key, fields in expected.items()
        }
        wrong = [
            f"second {(key[1] - self.start_ns) / 1e9:g}, {key}: {found.get(key)}, not {expected.get(key)}"
            for key in sorted(found.keys() | wanted.keys())
            if found.get(key) != wanted.get(key)
        ]
        assert not wrong, "\n".join([f"{len(wrong)} of {len(wanted)} points differ", *wrong[:10]])

    def _points(self, influx, database, since_ns=0):
        query = (
            f"SELECT * FROM /^rankwatch_(anomaly|clock|device|job|rank)$/ "
            f"WHERE time >= {since_ns} AND time <= {self.compared_ns} GROUP BY *"
        )
        [result] = get(f"{influx}/query", db=database, q=query, epoch="ns").json()["results"]
        points = {}
        for series in result.get("series", []):
            tags = sorted(pair for pair in series["tags"].items() if pair[1])
            for time_ns, *values in series["values"]:
                fields = {
                    name: v for name, v in zip(series["columns"][1:], values, strict=True) if v is not None
                }
                # That a job was not heard for a while is true, and only of the disturbed run.
                if fields.get("state") != "no_data":
                    points[series["name"], time_ns, *tags] = fields
        return points


def _close_to(name, value):
    """A processor that takes over fits the clocks again, which moves times by microseconds."""
    if not isinstance(value, float) and name != "drift_ppm":
        return value
    if name == "drift_ppm":
        return pytest.approx(value, abs=1)
    return (
        pytest.approx(value, abs=50e-6)
        if name.endswith(("offset_s", "error_s"))
        else pytest.approx(value, rel=1e-3)
    )


def _verdicts(records):
    """What must not depend on failures: each incident, with its id, its culprits and how it stands."""
    names = ("job", "id", "kind", "cause", "ranks", "nodes", "state", "reason", "detected_at")
    return sorted([record.get(name) for name in names] for record in records)
