"""Batches that an agent sent about Megatron-Core, DeepSpeed and torch's pipelining on the timed GPU.

Each has a healthy spell, and then a fault, mostly on rank 2. Megatron has two stages of two tensor ranks.
They are cut from the `envelopes.sqlite` that `benchmarks.bench_gpu --keep` leaves.
"""

import lzma
from pathlib import Path

import pytest
from google.protobuf import proto

from rankwatch.v1.events_pb2 import Envelope
from tests.stream_processors.engine.feeding import feed, records


def batches(name):
    with lzma.open(Path(__file__).parent / f"recordings/{name}.pb.xz") as file:
        while envelope := proto.parse_length_prefixed(Envelope, file):
            yield from envelope.batches


@pytest.mark.parametrize("name", ["megatron_slow_host", "zero3_slow_host"])
def test_a_host_that_is_late_for_a_few_calls_of_each_step_is_named(name):
    found = records(feed(batches(name)))
    assert {(record.kind, *record.ranks) for record in found} == {("straggler", 2)}
    assert found[0].evidence["excess_s"] == pytest.approx(0.1, rel=0.15)


def test_a_slow_gpu_is_named_and_not_the_rank_before_it_in_the_pipeline():
    found = records(feed(batches("megatron_slow_gpu")))
    assert {(record.kind, record.cause, *record.ranks) for record in found} == {("straggler", "gpu_slow", 2)}


def test_a_first_stage_is_named_though_its_peer_waits_only_in_sends_and_receives():
    """In torch's own pipeline, with rank 1's GPU 15% slow. That costs the job under 5%."""
    found = records(feed(batches("pipeline_slow_first_stage")))
    assert {(record.kind, record.cause, *record.ranks) for record in found} == {("straggler", "gpu_slow", 1)}
