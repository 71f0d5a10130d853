"""Stack dumps of hangs that have no culprit, and of ranks in different collectives."""

import pytest

from tests.web_console.diagnosis.test_examine import dumped, examined, in_collective


def explained(folder, stacks, evidence=(), **fields):
    return examined(folder, dict(enumerate(stacks)), evidence, kind="hang", **fields)


@pytest.mark.parametrize(
    ("stacks", "cause", "evidence"),
    [
        ([dumped("fetch")] * 3, "unknown", {"idle_ranks": 3}),
        ([dumped("fetch")] * 3, "storage", {}),
        ([in_collective("reduce"), in_collective("reduce"), dumped("fetch")], "data_loading", {}),
    ],
)
def test_ranks_that_all_lack_data_get_the_line_and_no_blame(tmp_path, stacks, cause, evidence):
    diagnosis = explained(tmp_path, stacks, evidence, cause=cause, ranks=[])
    assert (diagnosis.state, diagnosis.ranks, diagnosis.location.function) == ("done", [], "fetch")
    assert "network" not in diagnosis.advice[0]


@pytest.mark.parametrize("blamed", [[2], []])
def test_different_calls_get_both_lines_and_the_same_culprits(tmp_path, blamed):
    stacks = [dumped("reduce"), dumped("reduce"), in_collective("save")]
    diagnosis = explained(tmp_path, stacks, cause="collective_mismatch", ranks=blamed)
    assert (diagnosis.state, diagnosis.ranks) == ("done", blamed)
    assert all(f"{function} (train.py" in diagnosis.advice[0] for function in ("reduce", "save"))


@pytest.mark.parametrize("blamed", [[1], []])
def test_different_sizes_from_one_line_are_explained(tmp_path, blamed):
    diagnosis = explained(tmp_path, [in_collective("reduce")] * 2, cause="collective_mismatch", ranks=blamed)
    assert (diagnosis.state, diagnosis.location.function) == ("done", "reduce")
    assert "different tensors" in diagnosis.advice[0]
