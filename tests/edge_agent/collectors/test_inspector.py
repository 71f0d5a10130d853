"""This process stands in for the plugin: it keeps a log open, and writes records in its format."""

import json
import os
import time

import pytest

from edge_agent.collector import GroupProgress, JobIdentity, Membership, Rank, RankReading, Roots, Tick
from edge_agent.collectors.collectives.inspector import InspectorCollector
from edge_agent.collectors.collectives.inspector_log import (
    MAX_BYTES_PER_READ,
    MAX_LINE_BYTES,
    MAX_LINES_PER_READ,
)
from rankwatch.v1 import events_pb2 as events

COMMUNICATOR = "0x7f8c496ae9f661"


def line(sn, kind="AllReduce", version="v4.0", age_s=0, prefix="coll", **extra):
    perf = {
        "sn": sn,
        "msg_size_bytes": 4096,
        "exec_time_us": 250,
        "timing_source": "kernel_gpu",
        "busbw_gbs": 1.5,
    }
    trace = {"event_trace_ts": extra.pop("trace")} if "trace" in extra else {}
    record = {
        "header": {"id": COMMUNICATOR, "rank": 2, "n_ranks": 8, "nnodes": 1},
        "metadata": {
            "inspector_output_format_version": version,
            "dump_timestamp_us": time.time_ns() // 1000 - age_s * 10**6,
            "hostname": "gpu-02",
            "pid": 7,
        },
        f"{prefix}_perf": {prefix: kind, **{f"{prefix}_{k}": v for k, v in (perf | extra).items()}, **trace},
    }
    return json.dumps(record).encode() + b"\n"


class Tail:
    def __init__(self, uid=None):
        environment = {"NCCL_INSPECTOR_ENABLE": "1"}
        uid = os.geteuid() if uid is None else uid
        self.rank = Rank(os.getpid(), 1, 0, JobIdentity("j", "j", 8), uid, environment=environment)
        self.collector = InspectorCollector(Roots())
        self.now_ns = 0

    def numbers(self, **from_other_sources):
        self.now_ns += 10**10
        self.reading = RankReading(**from_other_sources)
        self.health = self.collector.collect(Tick(0, self.now_ns, {self.rank: self.reading}))
        return [int(seq) for columns in self.reading.operations.values() for seq in columns["seq"]]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "gpu-02-pid7.log"


@pytest.fixture
def log(path):
    with path.open("wb", buffering=0) as file:
        yield file


@pytest.fixture
def tail():
    tail = Tail()
    yield tail
    tail.collector.close()


def test_each_kind_of_record_gets_an_honest_timing(log, tail):
    stop_us = time.time_ns() // 1000 - 2 * 10**6
    channels = [
        {"channel_id": 0, "kernel_stop_ts": stop_us - 5},
        {"channel_id": 1, "kernel_stop_ts": stop_us},
    ]
    log.write(line(5) + line(6, "AllGather", trace={"kernel_events": channels}))
    log.write(line(9, "Send", prefix="p2p", peer=3) + line(7, timing_source="collective_cpu"))
    log.write(line(1, prefix="proxy") + line(4, age_s=3600))
    assert tail.numbers() == [5, 6, -1]
    assert tail.health.state == events.COLLECTOR_STATE_OK
    plain, verbose, sent = tail.reading.operations.values()
    assert list(tail.reading.operations) == [
        Membership("inspector", COMMUNICATOR, "AllReduce", 2, 8, events.TIMING_DEVICE_DURATION),
        Membership("inspector", COMMUNICATOR, "AllGather", 2, 8, events.TIMING_DEVICE),
        Membership("inspector", COMMUNICATOR, "", 2, 8, events.TIMING_DEVICE_DURATION),
    ]
    assert plain["end_ns"] - plain["start_ns"] == 250_000
    assert (plain["end_ns"] - verbose["end_ns"])[0] >= 2e9
    assert abs(time.monotonic_ns() - plain["end_ns"][0]) < 30e9
    assert (sent["op"][0], sent["peer"][0], sent["size_bytes"][0]) == (events.OP_SEND, 3, 4096)


def test_a_line_counts_once_it_is_whole(log, tail):
    second = line(2)
    log.write(line(1) + second[:50])
    assert tail.numbers() == [1]
    log.write(second[50:])
    assert (tail.numbers(), tail.numbers(), tail.reading.dropped_events) == ([2], [], 0)


def test_rotation_loses_and_repeats_nothing(path, log, tail):
    log.write(line(1) + line(2))
    assert tail.numbers() == [1, 2]
    os.truncate(path, 0)
    assert tail.numbers() == []
    log.write(line(3))
    assert tail.numbers() == [3]
    path.rename(path.with_suffix(".log.1"))
    log.write(line(4))
    with path.open("wb", buffering=0) as new:
        new.write(line(5))
        assert (tail.numbers(), tail.numbers()) == ([4, 5], [])


def test_a_backlog_and_an_endless_line_are_skipped(log, tail):
    log.write(line(1) * (2 * MAX_BYTES_PER_READ // len(line(1))) + line(2))
    assert tail.numbers()[-1] == 2
    assert (tail.reading.partial, tail.reading.dropped_events) == (True, 0)
    log.write(b"x" * (MAX_LINE_BYTES + 1))
    assert tail.numbers() == []
    log.write(b"x\n" + line(3))
    assert tail.numbers() == [3]


def test_an_overrun_or_a_bad_line_makes_no_gap_in_the_other_sources(log, tail):
    uprobes = {Membership("nccl", "0", "", 2, 8, events.TIMING_ENQUEUE): GroupProgress(entered=9)}
    log.write(b"".join(map(line, range(MAX_LINES_PER_READ + 100))) + b"no record\n")
    assert tail.numbers(progress=uprobes) == list(range(101, MAX_LINES_PER_READ + 100))
    assert (tail.reading.partial, tail.reading.dropped_events) == (False, 0)
    assert "grows too fast" in tail.health.detail
    log.write(line(2000))
    assert (tail.numbers(progress=uprobes), tail.health.state) == ([2000], events.COLLECTOR_STATE_OK)


def test_500_verbose_records_of_32_channels_in_a_second_are_read_whole(log, tail):
    stop_us = time.time_ns() // 1000
    stamps = ("kernel_start_ts", "kernel_stop_ts", "kernel_record_ts")
    numbers = ("kernel_start_sn", "kernel_stop_sn", "kernel_record_sn")
    channel = {"channel_id": 0} | dict.fromkeys(stamps, stop_us) | dict.fromkeys(numbers, 10**6)
    records = [line(sn, trace={"kernel_events": [channel] * 32}) for sn in range(500)]
    assert len(records[0]) > 7000
    log.write(b"".join(records))
    assert (tail.numbers(), tail.reading.partial) == (list(range(500)), False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"secret\n", "not its records"),
        (b'{"secret": ' + b"[" * 100_000 + b"\n", "not its records"),
        (b'{"header": {"id": "secret\xff"}}\n', "not its records"),
        (line(2**70), "not its records"),
        (line(1, version="v5.0"), "upgrade rankwatch"),
        (line(1, "Send", prefix="p2p", peer=8), "outside its communicator"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_counted_and_never_quoted(log, tail, text, cause):
    log.write(line(1) + text)
    assert (tail.numbers(), tail.reading.dropped_events) == ([1], 1)
    assert cause in tail.health.detail
    assert "secret" not in tail.health.detail


def test_a_pipe_is_never_opened(path, tail):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDWR), "wb", buffering=0) as pipe:  # noqa: PTH123
        pipe.write(line(1))
        assert tail.numbers() == []
    assert "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS" in tail.health.detail


def test_another_users_file_is_never_read(log):
    log.write(line(1))
    assert Tail(uid=os.geteuid() + 1).numbers() == []
