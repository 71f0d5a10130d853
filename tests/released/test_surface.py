"""Every released command, flag, topic, metric and public Python name is still there."""

import pytest

from tests.released import surface
from tests.released.stored import read


@pytest.fixture(scope="module")
def today():
    return set(surface.lines())


@pytest.mark.parametrize("area", ["command", "topic", "metric", "measurement", "python"])
def test_nothing_is_missing(today, area):
    released = [line for line in read("surface.txt").decode().splitlines() if line.split()[0] == area]
    assert released
    assert [line for line in released if line not in today] == []
