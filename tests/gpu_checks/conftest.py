import pytest

from tests.gpu_checks.rig import Rig


@pytest.fixture(
    scope="module",
    params=[pytest.param("timed", marks=pytest.mark.live), pytest.param("real", marks=pytest.mark.gpu)],
)
def rig(request, tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig"), real=request.param == "real") as running:
        yield running
