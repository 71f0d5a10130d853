import os
import threading
from contextlib import closing

from edge_agent import observer
from edge_agent.collector import Health, Roots
from edge_agent.discovery.process_state import is_stopped
from edge_agent.settings import AgentSettings
from edge_agent.support.isolation import DeadlineThread, state_word
from rankwatch._internal.net.grpc_channel import Endpoint


class Scripted:
    def __init__(self, action):
        self.collect = action
        self.closed = False

    def close(self):
        self.closed = True


def test_a_collector_that_raises_stops_no_other(tmp_path, monkeypatch):
    def broken(tick):
        raise KeyError("gone")

    good = Scripted(lambda tick: Health(detail="file \udcff"))
    monkeypatch.setattr(observer, "COLLECTORS", {"bad": lambda _: Scripted(broken), "good": lambda _: good})
    with closing(observer.Observer(AgentSettings(Endpoint(""), tmp_path, only_tree=os.getpid()))) as watching:
        first, second = watching.observe(), watching.observe()
    assert [(each.name, state_word(each), each.detail) for each in second.health] == [
        ("discovery", "ok", ""),
        ("bad", "failed", "KeyError: 'gone'"),
        ("good", "ok", "file \\udcff"),
    ]
    assert first.tick.end_ns == second.tick.start_ns
    assert good.closed


def test_a_call_that_hangs_is_given_up_on_and_none_piles_up_behind_it():
    thread, release, later = DeadlineThread("stuck"), threading.Event(), []
    assert "not returned" in thread.call(release.wait, deadline_s=0.05).detail
    assert "not returned" in thread.call(lambda: later.append("skipped")).detail
    release.set()
    thread.close(lambda: later.append("closed")).result(60)
    assert later == ["closed"]


def test_a_late_result_is_kept_for_a_later_poll():
    thread, release = DeadlineThread("slow"), threading.Event()
    assert thread.poll(lambda now_ns: release.wait() and now_ns, 10**9, 0.01) is None
    assert thread.busy and thread.waited_s(3 * 10**9) == 2
    release.set()
    thread.close().result(60)
    assert thread.poll(lambda _: "not started", 4 * 10**9, 0) == 10**9
    assert not thread.busy


def test_a_frozen_cgroup_counts_as_stopped(tmp_path):
    roots = Roots(tmp_path / "proc", tmp_path / "sys")
    files = {
        "proc/5/stat": "5 (a) T (b) S 1",
        "proc/5/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/cgroup.events": "populated 1\nfrozen 1\n",
        "proc/6/stat": "6 (a) D 1",
        "proc/6/cgroup": "3:cpu:/job\n2:freezer:/job\n",
        "sys/fs/cgroup/freezer/job/freezer.state": "FROZEN\n",
        "proc/7/stat": "7 (a) T (b) S 1",
        "proc/7/cgroup": "0::/an\fother\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert [is_stopped(roots, pid) for pid in (5, 6, 7, 8)] == [True, True, False, False]
