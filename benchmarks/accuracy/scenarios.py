"""Draws scenarios at random. A seed decides everything about one."""

from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

from stream_processors.simulator import Fault, Scenario
from stream_processors.simulator.scenario import FaultKind, HostSync, Layout, Schedule, Times

INDEPENDENT, LOUD = "2% independent", "8% independent"
NOISES: dict[str, dict[str, Any]] = {
    INDEPENDENT: {"noise": 0.02},
    "2% with heavy tails": {"noise": 0.02, "heavy_tails": True},
    "3% wandering": {"noise": 0.005, "wander": 0.03},
    "mixed": {"noise": 0.02, "heavy_tails": True, "wander": 0.02, "node_wander": 0.015},
    LOUD: {"noise": 0.08},
}
# A large job is cut short at this many events, which the simulator can hold.
_MAX_EVENTS = 12_000_000
HABITS = ("healthy", "checkpointing", "GC pauses", "uneven")


def job(seed: int, sizes: tuple[int, ...] = (2, 4, 8, 16, 32, 64, 128, 256, 512)) -> tuple[Scenario, Random]:
    """Draw a healthy job, and return the generator for whatever is to be added."""
    random = Random(seed)
    ranks = random.choice(sizes)
    layout = random.choice(list(Layout) if ranks >= 4 else [Layout.DATA, Layout.DDP, Layout.FSDP])
    stages = random.choice(
        [stages for stages in (2, 4, 8) if stages <= min(ranks, 1024 // ranks) or stages == 2]
    )
    most = ranks // (2 * stages) if layout == Layout.PIPELINE else ranks // 2
    widths = [width for width in (2, 4, 8) if width <= most]
    step_s = random.choice([0.5, 1.0, 2.0, 4.0])
    scenario = Scenario(
        seed=seed,
        layout=layout,
        ranks=ranks,
        stages=stages,
        group_size=random.choice([1, *widths] if layout == Layout.PIPELINE else widths or [1]),
        step_s=step_s,
        steps=100,
        timing=random.choice([Times.BLOCKING, Times.DEVICE]),
        marks=random.random() < 0.75,
        noise=random.choice([0.02, 0.08]),
        spread=random.uniform(0, 0.008),
        last_stage=random.uniform(0, 0.1),
        checkpoint_every=random.choice([0, 0, 25]),
        clock_drift_ppm=100,
        schedule=random.choice(list(Schedule)),
        shuffled=random.random() < 0.5,
    )
    return scenario, random


def rough(scenario: Scenario, random: Random, noise: str) -> Scenario:
    """Give a job one type of noise, and maybe evaluation phases and a restart."""
    return replace(
        scenario,
        **NOISES[noise],
        wander_coefficient=Random(scenario.seed).uniform(0.7, 0.97) if noise == "mixed" else 0.9,
        phases=random.choice([None, None, (random.randrange(50, 200), random.randrange(10, 50))]),
        restarts=(random.randrange(10, 90),) if random.random() < 0.2 else (),
    )


def healthy(seed: int) -> Scenario:
    scenario, random = job(seed)
    return rough(scenario, random, random.choice(list(NOISES)))


def straggler(seed: int, size: float | None = None, noise: str | None = None, share: float = 1) -> Scenario:
    """One slow rank, two, or a whole node; mostly from mid-run, sometimes from the start."""
    scenario, random = job(seed)
    drawn = random.choice(list(NOISES))
    scenario = rough(scenario, random, noise or drawn)
    least = 0.25 if (noise or drawn) == LOUD else 0.1
    # Half of the slowdowns have exactly the smallest size that must be found.
    drawn_size = least * random.choice([1, random.uniform(1, 4)])
    size = size or drawn_size
    stages, replicas, _ = scenario.grid()
    in_a_role = scenario.ranks // stages
    first = random.randrange(scenario.ranks)
    shape = random.random()
    if shape < 0.15 and in_a_role >= 16:
        ranks = _ranks_of_node(scenario, scenario.nodes()[first])
    elif shape < 0.3 and in_a_role >= 4:
        ranks = tuple(sorted(random.sample(range(scenario.ranks), 2)))
    else:
        ranks = (first,)
    # In a pipeline with no replica, a stage that was always slow may simply have more work.
    onset = 0 if random.random() < 0.15 and replicas > 1 else random.randrange(30, 50)
    if replicas == 1:
        # So may one that is slow from a restart on, before it has been named.
        scenario = replace(scenario, restarts=())
    kind = random.choice([FaultKind.SLOW_GPU, FaultKind.SLOW_GPU, FaultKind.SLOW_HOST])
    # Evidence takes longer to gather with few peers, with noise that wanders, and for a small fault.
    steps = 100 * (4 if in_a_role < 8 else 2 if in_a_role < 32 else 1)
    steps *= 3 if scenario.wander else 2 if size * share < least else 1
    return replace(scenario, steps=steps, faults=(Fault(kind, ranks, size, onset, share=share),))


def _ranks_of_node(scenario: Scenario, node: int) -> tuple[int, ...]:
    return tuple(np.flatnonzero(scenario.nodes() == node).tolist())


def quiet(seed: int, habit: str, sizes: tuple[int, ...], hours: float) -> Scenario:
    """A job with no slow rank, which runs for about this long."""
    scenario, random = job(seed, sizes)
    scenario = rough(scenario, random, random.choice(list(NOISES)))
    step_s = random.choice([2.0, 4.0, 8.0, 16.0]) * (4 if scenario.layout == Layout.PIPELINE else 1)
    # The most calls that a rank makes in a step.
    calls = 100 if scenario.layout == Layout.PIPELINE else 13
    scenario = replace(
        scenario,
        step_s=step_s,
        steps=max(100, min(round(hours * 3600 / step_s), _MAX_EVENTS // (scenario.ranks * calls))),
        checkpoint_every=0,
        batch_s=10.0,
        stages=min(scenario.stages, 4),
    )
    return {
        "healthy": scenario,
        "checkpointing": replace(scenario, checkpoint_every=random.choice([5, 10, 50])),
        "GC pauses": replace(scenario, gc_chance=random.choice([0.005, 0.02, 0.1])),
        "uneven": replace(scenario, uneven=random.uniform(0.1, 0.4), last_stage=random.uniform(0, 0.6)),
    }[habit]


def host_only(seed: int, kind: FaultKind) -> Scenario:
    """Enqueue times only, with each habit of waiting for the GPU."""
    scenario, random = job(seed, (4, 8, 16, 32, 64, 128))
    fault = Fault(
        kind, (random.randrange(scenario.ranks),), random.uniform(0.2, 0.6), random.randrange(30, 50)
    )
    return replace(
        scenario, timing=Times.ENQUEUE, noise=0.02, host_sync=random.choice(list(HostSync)), faults=(fault,)
    )


def partly_covered(seed: int) -> Scenario:
    """A slow rank, on a node with or without an agent, where up to half of the nodes have none."""
    scenario, random = job(seed, (16, 32, 64, 128))
    nodes = scenario.ranks // 8
    uncovered = tuple(random.sample(range(nodes), random.randint(1, nodes // 2)))
    node = random.choice([uncovered[0], random.randrange(nodes)])
    rank = random.choice(_ranks_of_node(scenario, node))
    fault = Fault(random.choice([FaultKind.SLOW_GPU, FaultKind.SLOW_HOST]), (rank,), 0.5, 35)
    return replace(scenario, timing=random.choice(list(Times)), uncovered_nodes=uncovered, faults=(fault,))


def other_fault(seed: int, kind: FaultKind) -> Scenario:
    """A fault of another kind than a straggler."""
    scenario, random = job(seed, (32, 64, 128))
    if kind == FaultKind.SLOW_LINK:
        # Each stage must span nodes, or no large transfer crosses a link.
        scenario = replace(scenario, stages=2)
    size = random.uniform(3, 6) if kind == FaultKind.SLOW_LINK else random.uniform(0.25, 0.6)
    ranks = () if kind == FaultKind.SLOWDOWN else (random.randrange(scenario.ranks),)
    return replace(scenario, steps=120, faults=(Fault(kind, ranks, size, random.randrange(30, 50)),))
