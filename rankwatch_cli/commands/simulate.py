"""Make synthetic jobs with planted faults, for a gateway or a file."""

import asyncio
import heapq
import math
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from rankwatch._internal.formatting import counted, duration
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.security import ClientOptions
from rankwatch_cli.output.terminal import new_console, plain
from stream_processors.readers.writing import write_memory, write_operations
from stream_processors.simulator import Fault, Scenario, SimulatedJob, run
from stream_processors.simulator.scenario import MAX_RANKS, DeviceTimes, FaultKind, Layout, Schedule, Times

_FAULT_FORM = "KIND[:rank=R[-R],size=S,from=STEP,until=STEP,share=P]"
_GROWTH = (FaultKind.LEAK, FaultKind.FRAGMENTATION)
_DEFAULT_SIZES: dict[str, float] = {FaultKind.SLOW_LINK: 4.0, **dict.fromkeys(_GROWTH, 50e6)}


def command(
    *,
    out: Annotated[
        Path | None, option("Write an operations table (.csv or .csv.gz), or a folder of tables.", "PATH")
    ] = None,
    gateway: Annotated[str | None, option("Send to this gateway, in real time.", "H:P")] = None,
    fast: Annotated[bool, option("Date the jobs back, and send them all at once.", name="--fast")] = False,
    fault: Annotated[
        list[str] | None,
        option(
            f"Plant a fault in the first job, as in slow_gpu:rank=3,size=0.25,from=40,until=80. Kinds: "
            f"{', '.join(FaultKind)}. The size is the share of time added, or bytes a second. "
            "With share=0.3, it is present in 30% of the steps.",
            "FAULT",
        ),
    ] = None,
    layout: Annotated[Layout, option("How the work is spread.")] = Layout.DDP,
    ranks: Annotated[int, option("Ranks in a job, 8 to a node.", min=2, max=MAX_RANKS)] = 8,
    stages: Annotated[int, option("Stages of a pipeline.", min=2, max=64)] = 4,
    schedule: Annotated[Schedule, option("The order of a pipeline's microbatches.")] = Schedule.ONE_F_ONE_B,
    shuffle: Annotated[bool, option("Number the ranks at random.", name="--shuffle")] = False,
    group_size: Annotated[int, option("Ranks in a tensor or expert group.", min=1)] = 2,
    steps: Annotated[int, option("Steps to run.", min=1)] = 120,
    step_s: Annotated[float, option("Seconds of work in a step.", min=0.001, max=600)] = 1.0,
    timing: Annotated[Times, option("Which times the agents see.")] = Times.BLOCKING,
    device_timing: Annotated[bool, option("Also send device times.", name="--device-timing")] = False,
    noise: Annotated[float, option("How much a rank's work varies by step.", min=0, max=1)] = 0.02,
    wander: Annotated[float, option("Add noise that lasts for about ten steps.", min=0, max=1)] = 0.0,
    heavy_tails: Annotated[bool, option("Give the noise rare, large spikes.", name="--heavy-tails")] = False,
    clock_offset_s: Annotated[float, option("The most that a clock is off.", min=0, max=1e6)] = 5.0,
    clock_drift_ppm: Annotated[float, option("The most that one drifts.", min=0, max=1000)] = 50.0,
    jobs: Annotated[int, option("Jobs to send to the gateway.", min=1, max=1000)] = 1,
    seed: Annotated[int, option("The same seed gives the same events.", min=0)] = 0,
    connection: ClientOptions,
) -> None:
    """Make synthetic jobs with planted faults, for a gateway or a file."""
    if (out is None) == (gateway is None):
        raise RankwatchError("Say where the events go: either --out PATH or --gateway H:P.")
    if device_timing and (timing != Times.ENQUEUE or out is not None):
        raise RankwatchError("--device-timing needs --timing enqueue and --gateway.")
    if not math.isfinite(step_s + noise + wander + clock_offset_s + clock_drift_ppm):
        raise RankwatchError(
            "--step-s, --noise, --wander, --clock-offset-s and --clock-drift-ppm must be numbers."
        )
    faults = tuple(_parse_fault(text, steps) for text in fault or ())
    scenario = Scenario(
        seed=seed,
        name=f"simulated-{seed}",
        layout=layout,
        ranks=ranks,
        stages=stages,
        group_size=group_size,
        steps=steps,
        step_s=step_s,
        timing=timing,
        device_times=DeviceTimes.ALWAYS if device_timing else DeviceTimes.OFF,
        schedule=schedule,
        shuffled=shuffle,
        noise=noise,
        wander=wander,
        heavy_tails=heavy_tails,
        clock_offset_s=clock_offset_s,
        clock_drift_ppm=clock_drift_ppm,
        faults=faults,
        memory_every_s=1.0 if any(planted.kind in _GROWTH for planted in faults) else 0.0,
    )
    if out is not None:
        if jobs > 1:
            raise RankwatchError("A table holds one job: use --jobs with --gateway, or one --seed per file.")
        done = _write(run(scenario), out)
    else:
        done = _send(scenario, jobs, Endpoint.parse(gateway or "", connection.credentials()), fast=fast)
    new_console().print(plain(done))


def _parse_fault(text: str, steps: int) -> Fault:
    kind, _, settings = text.partition(":")
    fault = Fault(kind, size=_DEFAULT_SIZES.get(kind, 0.25), onset=steps // 3)
    for setting in filter(None, settings.split(",")):
        try:
            match setting.split("="):
                case ["rank", value] if found := re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", value):
                    ranks = range(int(found[1]), int(found[2] or found[1]) + 1)
                    fault = replace(fault, ranks=(*fault.ranks, *ranks))
                case ["size", value]:
                    fault = replace(fault, size=float(value))
                case ["share", value]:
                    fault = replace(fault, share=float(value))
                case ["from", value]:
                    fault = replace(fault, onset=int(value))
                case ["until", value]:
                    fault = replace(fault, until=int(value))
                case _:
                    raise ValueError
        except ValueError:
            raise RankwatchError(f"Cannot read {setting!r} in --fault {text}. Write {_FAULT_FORM}.") from None
    return fault


def _write(job: SimulatedJob, out: Path) -> str:
    recording, one_file = job.recording, out.name.lower().endswith((".csv", ".csv.gz"))
    if one_file and recording.memory:
        raise RankwatchError("A memory fault needs a second table: name a folder with --out.")
    try:
        (out.parent if one_file else out).mkdir(parents=True, exist_ok=True)
        write_operations(out if one_file else out / "operations.csv.gz", recording)
        if recording.memory:
            write_memory(out / "memory.csv.gz", recording)
    except OSError as error:
        raise RankwatchError(f"Cannot write {out}: {error.strerror}.") from error
    return f"Wrote {duration(job.seconds)} of a simulated job to {out}. Read it with `rankwatch replay`."


def _send(scenario: Scenario, jobs: int, gateway: Endpoint, *, fast: bool) -> str:
    from stream_processors.simulator.sending import send  # gRPC is an extra, and files need none.

    healthy = (
        replace(scenario, seed=seed, name=f"simulated-{seed}", faults=())
        for seed in range(scenario.seed + 1, scenario.seed + jobs)
    )
    runs = [run(one) for one in (scenario, *healthy)]
    seconds = max(job.seconds for job in runs)
    start = int(time.time()) - (math.ceil(seconds) + 1 if fast else 0)
    batches = heapq.merge(
        *(job.batches(start_utc_s=start, ended=True) for job in runs),
        key=lambda batch: batch.end_ns + batch.clock.utc_offset_ns,
    )
    stored = asyncio.run(send(batches, gateway))
    return f"Sent {duration(seconds)} of {counted(jobs, 'simulated job')} in {stored:,} batches."
