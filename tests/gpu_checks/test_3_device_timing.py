"""Timing collectives on the GPU: it shows who waits, and never waits itself."""

import statistics

from rankwatch.v1 import events_pb2 as pb
from rankwatch.v1 import measures_pb2 as measures
from tests.gpu_checks.events import in_common
from tests.gpu_checks.rig import note
from tests.jobs import wait_until

# Many time slices of a shared GPU.
DELAY_S = 0.5
# The job forbids waits from step 13, and a queue of 16 steps that nobody empties would be full by now.
STEPS = 25


def timed(ranks):
    return in_common(*(each.operations(timing=pb.TIMING_DEVICE_DURATION) for each in ranks))


def wait_for_the_wait(ranks):
    """Wait until rank 0 has been seen to wait for rank 1 inside some collectives."""

    def waits_s():
        gaps = [(one.end_ns - one.start_ns - two.end_ns + two.start_ns) / 1e9 for one, two in timed(ranks)]
        long_gaps = [gap for gap in gaps if gap > DELAY_S / 2]
        return len(long_gaps) >= 3 and long_gaps

    wait_s = statistics.median(wait_until(waits_s, "rank 0 to be seen waiting"))
    note(f"rank 0 waits {wait_s:.3f} s for a GPU that sleeps about {DELAY_S} s")


def test_from_the_start_it_forces_no_sync_and_changes_no_loss(rig):
    with rig.job("guarded", "--steps", STEPS) as twin, rig.job("guarded", run=["--device-timing"]) as job:
        watched, ranks = rig.watch(job)
        assert twin.wait(0) == 0, twin.log(0)
        job.wait_for_steps(max(1, STEPS - len(job.steps(0))))
        losses, twin_losses = ([step.loss for step in each.steps(0)[:STEPS]] for each in (job, twin))
        # A timed GPU computes no loss.
        assert losses == twin_losses or not rig.real
        for each in ranks:
            each.forget()
        job.plant(1, gpu_delay_s=DELAY_S, graphs=2)
        wait_for_the_wait(ranks)
        assert ranks[0].samples(measures.MEASURE_LOSS)
        allocated = ranks[0].samples(measures.MEASURE_GPU_ALLOCATED_BYTES)[-1]
        assert 0 < allocated <= ranks[0].samples(measures.MEASURE_GPU_RESERVED_BYTES)[-1]
        assert "graph=2" in job.log(1)

        job.plant(1, gpu_delay_s=3600)
        hang = watched.wait_for("hang")
        note(hang["summary"])
        assert hang["ranks"] == [1]


def test_it_is_switched_on_in_a_running_job(rig):
    with rig.job("guarded") as job:
        watched, ranks = rig.watch(job)
        job.wait_for_steps(max(1, 13 - len(job.steps(0))))
        job.plant(1, gpu_delay_s=DELAY_S)
        outcome = rig.rankwatch("device-timing", watched.job_id, "--seconds", 6, "--http", rig.service.http)
        assert outcome["ranks_timed"] == 2
        wait_for_the_wait(ranks)
        job.wait_for_steps(2)
