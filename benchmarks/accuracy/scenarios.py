"""Draws scenarios at random. A seed decides everything about one."""

from dataclasses import replace
from random import Random

from stream_processors.simulator import Fault, Scenario
from stream_processors.simulator.scenario import FaultKind, HostSync, Layout, Times

# The noise, and the least slowdown that must be found under it.
LEVELS = ((0.02, 0.10), (0.08, 0.25))


def job(seed: int, sizes: tuple[int, ...] = (2, 4, 8, 16, 32, 64, 128, 256, 512)) -> tuple[Scenario, Random]:
    """Draw a healthy job, and return the generator for whatever is to be added."""
    random = Random(seed)
    ranks = random.choice(sizes)
    layout = random.choice(list(Layout) if ranks >= 4 else [Layout.DATA, Layout.DDP, Layout.FSDP])
    stages = random.choice([stages for stages in (2, 4, 8) if stages <= ranks])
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
        noise=random.choice(LEVELS)[0],
        spread=random.uniform(0, 0.008),
        last_stage=random.uniform(0, 0.1),
        checkpoint_every=random.choice([0, 0, 25]),
        clock_drift_ppm=100,
    )
    return scenario, random


def straggler(seed: int, size: float | None = None, noise: float | None = None) -> Scenario:
    """One slow rank, two, or a whole node; mostly from mid-run, sometimes from the start."""
    scenario, random = job(seed)
    scenario = replace(scenario, noise=noise or scenario.noise)
    least = dict(LEVELS)[scenario.noise]
    # Half of the slowdowns have exactly the smallest size that must be found.
    size = size or least * random.choice([1, random.uniform(1, 4)])
    stages, replicas, _ = scenario.grid()
    in_a_role = scenario.ranks // stages
    first = random.randrange(scenario.ranks)
    shape = random.random()
    if shape < 0.15 and in_a_role >= 16:
        ranks = tuple(range(first // 8 * 8, first // 8 * 8 + 8))
    elif shape < 0.3 and in_a_role >= 4:
        ranks = tuple(sorted(random.sample(range(scenario.ranks), 2)))
    else:
        ranks = (first,)
    # In a pipeline with no replica, a stage that was always slow may simply have more work.
    onset = 0 if random.random() < 0.15 and replicas > 1 else random.randrange(30, 50)
    kind = random.choice([FaultKind.SLOW_GPU, FaultKind.SLOW_GPU, FaultKind.SLOW_HOST])
    return replace(scenario, faults=(Fault(kind, ranks, size, onset),))


def quiet(seed: int, habit: str, sizes: tuple[int, ...], hours: float) -> Scenario:
    """A job with no slow rank, which runs for about this long."""
    scenario, random = job(seed, sizes)
    step_s = random.choice([2.0, 4.0, 8.0, 16.0]) * (4 if scenario.layout == Layout.PIPELINE else 1)
    scenario = replace(
        scenario,
        step_s=step_s,
        steps=max(100, round(hours * 3600 / step_s)),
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
    fault = Fault(
        random.choice([FaultKind.SLOW_GPU, FaultKind.SLOW_HOST]), (node * 8 + random.randrange(8),), 0.5, 35
    )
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
