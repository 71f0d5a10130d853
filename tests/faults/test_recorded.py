"""Every failure of the pipeline while recorded jobs play. The outcome must be that of an undisturbed run."""

import asyncio
import signal
import time
from typing import NamedTuple

import pytest

from rankwatch._internal.kafka import topics
from rankwatch._internal.kafka.brokers import Brokers
from stream_processors.simulator import Fault, Scenario
from tests.faults.cable import reserved_port
from tests.faults.fleet import Fleet, identity, series, total
from tests.faults.recording import Recording
from tests.jobs import wait_until
from tests.servers import Running, get, rankwatch
from tests.sinks.kafka import messages_of

pytestmark = pytest.mark.live


class Form(NamedTuple):
    """How large a run is."""

    ranks: int
    # Seconds of the recording for each failure, and how many of them play in a second.
    act_s: int
    speed: float
    # The least time for which InfluxDB, Kafka and an agent are away.
    outage_s: float


SHORT = Form(ranks=4, act_s=20, speed=10, outage_s=0)
FULL = Form(ranks=32, act_s=60, speed=4, outage_s=60)
FORMS = pytest.mark.parametrize(
    "form",
    [
        pytest.param(SHORT, id="short", marks=pytest.mark.timeout(600)),
        pytest.param(FULL, id="full", marks=[pytest.mark.long, pytest.mark.timeout(1800)]),
    ],
)


def record(form, prefix, acts):
    """Return jobs with faults that last throughout or for one act. An undisturbed run finds just those."""
    length_s = (acts + 1) * form.act_s + 20

    def slow(act):
        # In steps, which are shorter than seconds. The fourth must still be open when its act is over.
        until = (act + 1 + (act == 4)) * form.act_s
        return Fault("slow_gpu", (act % form.ranks,), 0.4, act * form.act_s, until)

    plans = {
        "leak": (Fault("leak", (1,), 2e8), slow(acts)),
        "throughout": (Fault("slow_gpu", (3,), 0.4, 12),),
    }
    if form is FULL:
        plans |= {"healthy": (), "hang": (Fault("hang", (2,), onset=60),)}
    plans |= {f"act-{act}": (slow(act),) for act in range(1, acts) if form is FULL or act == 4}
    scenarios = [
        Scenario(
            seed=seed,
            layout="pipeline" if name in ("act-3", "act-5") else "ddp",
            name=f"{prefix}-{name}",
            ranks=form.ranks,
            ranks_per_node=min(form.ranks // 2, 8),
            steps=length_s * 5 // 4,
            step_s=0.8,
            faults=faults,
            memory_every_s=1,
            start_utc_s=int(time.time()) - length_s - 30,
        )
        for seed, (name, faults) in enumerate(plans.items())
    ]
    recording = Recording(scenarios, length_s)
    assert_planted(recording, recording.incidents())
    return recording


def by_job(batch):
    """Two agents, each with all the nodes of its jobs, so that no node is ever later than its peers."""
    return int(batch.job.id.endswith(("leak", "hang", "2", "4", "6")))


def assert_planted(recording, records):
    """Each planted fault is one incident with its culprit, and there is no other."""
    kinds = {"slow_gpu": "straggler", "leak": "memory_growth", "hang": "hang"}
    planted = [(job.name, kinds[f.kind], list(f.ranks)) for job in recording.scenarios for f in job.faults]
    planted.append(("", "gpu_fault", []))
    assert sorted((record["job"], record["kind"], record["ranks"]) for record in records) == sorted(planted)


class Play:
    """Lets the recording go on by an act, and gives the moment for a failure when that is under way."""

    def __init__(self, recording, form):
        self._recording = recording
        self._form = form
        self._second = 0
        self.act()
        self.settle()

    def act(self):
        self._second += self._form.act_s
        self._recording.allow(self._second)
        self._recording.wait_for(self._second - self._form.act_s * 3 // 4, acknowledged=False)

    def settle(self):
        self._recording.wait_for(self._second)

    def outage(self):
        # On a busy machine the act may have been over before the failure.
        self._recording.allow(self._second + 2)
        time.sleep(self._form.outage_s)
        self._recording.wait_for(self._second + 2, acknowledged=False)

    def finish(self):
        self._second += 3600
        self._recording.allow(self._second)
        self.settle()


async def send_junk(kafka):
    async with topics.connected(topics.new_producer(Brokers.parse(kafka))) as producer:
        for number in range(topics.DEFAULT_PARTITIONS):
            await producer.send_and_wait(topics.EVENTS, b"\xff junk", partition=number)


@FORMS
def test_a_fleet_loses_nothing_and_repeats_no_incident(form, tmp_path):
    recording = record(form, "fleet", acts=7)
    jobs = [scenario.name for scenario in recording.scenarios]
    with Fleet(tmp_path) as fleet, recording.played(tmp_path, fleet.port, form.speed, by_job) as agents:
        gateway, first = fleet.gateway(), fleet.processor()
        fleet.wait_for_shares(first)
        play = Play(recording, form)

        play.act()
        agents[0].kill()
        agents[0].start()
        gateway.kill()
        gateway = fleet.gateway()
        asyncio.run(send_junk(fleet.kafka))
        play.settle()

        play.act()
        agents[1].cable.cut()
        play.outage()
        assert agents[1].progress()[0] > 0
        agents[1].cable.mend()
        play.settle()

        fleet.kill_server("influx")
        play.act()
        second, third = fleet.processor(), fleet.processor()
        fleet.wait_for_shares(first, second, third)
        play.outage()
        play.act()
        # This fault began after InfluxDB went down.
        wait_until(
            lambda: "fleet-act-4" in jobs_with_series([first, second, third], "anomaly_open"), "its series"
        )
        assert "fleet-act-4" in {record["job"] for record in fleet.anomalies()}
        assert sum(total(each, "processor_anomaly_delay_s_count") for each in (first, second, third)) > 0
        wait_until(
            lambda: sum(total(each, "follower_lag") for each in (first, second, third)), "InfluxDB's lag"
        )
        wait_until(
            lambda: sorted(jobs_with_series([first, second, third], "job_state")) == sorted(jobs),
            "each job's series on just one processor",
        )
        if form is FULL:
            fleet.start_servers()

        play.act()
        first.kill()
        # Frozen for longer than its session, it wakes with partitions that are no longer its own.
        second.process.send_signal(signal.SIGSTOP)
        fleet.wait_for_shares(third)
        play.settle()
        # Until it has caught up it may repeat what the killed one had published.
        third.ready()
        wait_until(lambda: not total(third, "processor_lag_messages"), "the heir to catch up")
        published = fleet.anomalies()
        second.process.send_signal(signal.SIGCONT)

        play.act()
        wait_until(lambda: total(third, "processor_partitions") < topics.DEFAULT_PARTITIONS, "a rebalance")
        fleet.wait_for_shares(second, third)
        if form is FULL:
            # Neither waking up nor an orderly handover repeats a revision.
            assert repeats(fleet.anomalies()) == repeats(published)
        assert third.stop() == 0
        fleet.wait_for_shares(second)

        play.act()
        fleet.kill_server("kafka")
        play.outage()
        assert all(agent.progress()[0] > 0 for agent in agents)
        if form is FULL:
            latecomer = fleet.start("gateway", "--grpc", "127.0.0.1:0")
            latecomer.said(r"(Cannot reach Kafka .*waiting)")
            assert [health(each) for each in (gateway, second)] == [(200, 503)] * 2
        fleet.start_servers()
        play.finish()
        if form is FULL:
            latecomer.ready()

        recording.assert_same_points(fleet.influx)
        assert fleet.stored_batches().keys() == set(map(identity, recording.batches))
        summaries = fleet.job_summaries()
        assert {
            job: (each.missing_batches, each.late_batches) for job, each in summaries.items()
        } == dict.fromkeys(jobs, (0, 0))
        recording.assert_same_verdicts(fleet.incidents)
        rejected = {
            (each.value, dict(each.headers)["source"]) for each in messages_of(fleet, topics.REJECTED)
        }
        assert rejected == {(b"\xff junk", b"processor")}
        assert total(second, "processor_dropped_total") == total(second, "follower_dropped_total") == 0
        assert [service.stop() for service in (gateway, second)] == [0, 0]
        assert not [service.log() for service in fleet.services if "Traceback" in service.log()]


def health(service):
    return tuple(get(f"{service.http}/{check}").status_code for check in ("healthz", "readyz"))


def repeats(records):
    return len(records) - len({(record["id"], record["revision"]) for record in records})


def jobs_with_series(processors, name):
    return [sample.labels["workload"] for processor in processors for sample in series(processor, name)]


@FORMS
def test_up_loses_nothing_and_repeats_no_incident(form, tmp_path):
    recording = record(form, "up", acts=3)

    def start(influx, **environment):
        flags = [
            "--data-dir",
            tmp_path / "data",
            "--grpc",
            f"127.0.0.1:{fleet.port}",
            "--http",
            "127.0.0.1:0",
        ]
        return Running(tmp_path, "up", "--no-agent", *flags, "--influx", influx, **environment)

    with (
        Fleet(tmp_path, ["influx"]) as fleet,
        reserved_port() as dead,
        recording.played(tmp_path, fleet.port, form.speed, by_job if form is FULL else lambda _: 0),
    ):
        # Until it is killed InfluxDB and the webhook are down, so the first points exist only in its folder.
        with start(f"http://127.0.0.1:{dead}", RANKWATCH_WEBHOOK_URL=f"http://127.0.0.1:{dead}") as up:
            play = Play(recording, form)
            play.act()
            wait_until(lambda: series(up, "anomaly_open") and up.api("anomalies"), "an anomaly")
            assert {each.labels["follower"] for each in series(up, "follower_lag") if each.value} == {
                "influx",
                "webhook",
            }
            wait_until(lambda: total(up, "processor_checkpoints_total"), "a checkpoint")
            play.act()
            up.kill()
        with start(fleet.influx) as up:
            up.ready()
            if form is FULL:
                refused = rankwatch("up", "--no-agent", "--http=127.0.0.1:0", "--data-dir", tmp_path / "data")
                assert (refused.returncode, "Another rankwatch" in refused.stderr) == (2, True)
            play.finish()
            recording.assert_same_points(fleet.influx)
            recording.assert_same_verdicts(lambda: up.api("anomalies"))
            irregular = series(up, "job_irregular_batches_total")
            assert {each.value for each in irregular if each.labels["reason"] != "repeated"} == {0}
            assert up.stop() == 0
