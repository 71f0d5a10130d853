"""Stack dumps of several ranks, grouped."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs import Job, wait_until
from tests.profile_analysis.made import COLLATING, COMPUTING, GATHERING, LOADING, TRAIN, stacks_json

BARRIER = f"{TRAIN};barrier (/v/site-packages/torch/distributed/distributed_c10d.py:5000)"


def dumps(folder, *ranks):
    for rank, stacks in enumerate(ranks):
        (folder / f"rank{rank}.json").write_text(stacks_json(*stacks))
    return folder


def test_the_terminal_the_json_and_the_report_say_who_waits_where_and_who_stands_apart(
    tmp_path, analyze, cli
):
    elsewhere = GATHERING.replace("/v/", "/opt/venv/")
    folder = dumps(tmp_path, [GATHERING], [elsewhere], [LOADING, COLLATING], [GATHERING])
    groups = analyze(folder)["stack_groups"]
    assert [(each["ranks"], each["stands_apart"], each["waits_for"]) for each in groups] == [
        ([2], True, "data_loader"),
        ([0, 1, 3], False, "collective"),
    ]
    page = tmp_path.parent / f"{tmp_path.name}.html"
    for shown in (cli("analyze", folder, "--html", page)[1], page.read_text()):
        assert "Rank 2 waits for its data loader, whose worker is in collate (/job/data.py:12)." in shown
        assert "Ranks 0, 1 and 3 wait in all_gather" in shown and "rank 2 stands apart" in shown
        assert "No findings" not in shown


@pytest.mark.parametrize(
    ("stacks", "words"),
    [
        ([GATHERING] * 3, "All 3 are in the same place"),
        ([GATHERING, GATHERING, BARRIER], "2 different places"),
        ([GATHERING, COMPUTING], "rank 1 stands apart"),
        ([COMPUTING], "dump every rank"),
    ],
)
def test_every_dump_gets_a_conclusion(tmp_path, analyze, stacks, words):
    assert words in analyze(dumps(tmp_path, *([stack] for stack in stacks)))["stack_conclusion"]


@pytest.mark.live
def test_py_spys_own_dumps_of_a_hung_job_in_each_form(tmp_path, analyze):
    def dump(name, pid, *flags):
        command = [Path(sys.executable).with_name("py-spy"), "dump", "--pid", str(pid), *flags]
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(subprocess.check_output(command))
        return (tmp_path / name).read_text()

    with Job(tmp_path / "job", "--hang-rank", 1, "--workers", 1) as job:
        wait_until(lambda: job.steps(0), "the first step")
        wait_until(lambda: "_pre_forward" in dump("first", job.pid(0)), "rank 0 to wait")
        wait_until(lambda: "wait_for_shard" in dump("first", job.pid(1)), "rank 1 to hang")
        for rank in (0, 1):
            dump(f"named/rank{rank}.txt", job.pid(rank))
            dump(f"json/{job.pid(rank)}.json", job.pid(rank), "--json", "--subprocesses")
        joined = "".join(dump("one", job.pid(rank), "--subprocesses") for rank in (0, 1))
        pid = job.pid(1)
    (tmp_path / "joined.txt").write_text(joined)
    for name, who in (("named", "Rank 1"), ("json", f"{pid}.json"), ("joined.txt", f"process {pid}")):
        apart, waiting = analyze(tmp_path / name)["stack_groups"]
        assert apart["stands_apart"] and apart["summary"].startswith(f"{who} is in")
        assert "wait_for_shard" in apart["summary"]
        assert (waiting["stands_apart"], waiting["waits_for"]) == (False, "collective")
