"""How much each rank's work varies from step to step, in a job with no fault."""

import numpy as np
from numpy.random import Generator

from rankwatch._internal.model.columns import Array
from stream_processors.simulator.scenario import Scenario

# Of Student's t distribution. With three, one step in a thousand is ten standard deviations too long.
_DEGREES_OF_FREEDOM = 3


def work_factors(scenario: Scenario, node: Array, random: Generator) -> Array:
    """Return factors near 1, by step, stage, replica and place. `node` is by the last three."""
    shape = (scenario.steps, *scenario.grid())
    noise = random.normal(0, scenario.noise, shape)
    if scenario.heavy_tails:
        # A step can be much longer than usual, but never much shorter.
        stretch = np.sqrt(_DEGREES_OF_FREEDOM / random.chisquare(_DEGREES_OF_FREEDOM, shape))
        noise = np.where(noise > 0, np.log1p(np.abs(noise) * stretch), noise)
    noise += random.normal(0, scenario.spread, shape[1:])
    if scenario.wander:
        noise += scenario.wander * _autoregressive(shape, scenario.wander_coefficient, random)
    if scenario.node_wander:
        by_node = _autoregressive((scenario.steps, int(node.max()) + 1), scenario.wander_coefficient, random)
        noise += scenario.node_wander * by_node[:, node]
    uneven = random.normal(0, scenario.uneven, (shape[0], 1, shape[2], 1))
    return np.asarray(np.exp(noise) * np.exp(uneven))


def _autoregressive(shape: tuple[int, ...], coefficient: float, random: Generator) -> Array:
    """Return AR(1) series along the first axis, with a standard deviation of 1."""
    values = random.normal(0, 1, shape)
    values[1:] *= np.sqrt(1 - coefficient**2)
    for step in range(1, len(values)):
        values[step] += coefficient * values[step - 1]
    return values
