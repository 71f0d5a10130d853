"""An agent reads all that a release's agent left in its data folder."""

import contextlib
import hashlib
import shutil
import socket

from edge_agent.captures.orders.continuous import StackStore
from edge_agent.kubernetes.settings import KubernetesSettings
from edge_agent.kubernetes.watch import PodWatch
from edge_agent.transport.spool import Spool
from rankwatch.v1.capture_pb2 import Window
from tests.released.stored import V1, read_json, unpack

START_NS = 1_767_225_600 * 10**9


def test_the_spool_gives_every_waiting_batch_in_order_and_takes_more(tmp_path):
    checksums, last_id = [], 0
    with contextlib.closing(Spool(unpack("agent", tmp_path), 1 << 20)) as spool:
        spool.append(b"new")
        while waiting := spool.next_after(last_id):
            last_id, data = waiting
            checksums.append(hashlib.sha256(data).hexdigest())
    assert checksums == [*read_json("agent/spool.json"), hashlib.sha256(b"new").hexdigest()]


def test_continuous_stacks_keep_their_process_and_their_seconds(tmp_path):
    window = Window(from_utc_ns=START_NS, to_utc_ns=START_NS + 20 * 10**9)
    stacks = StackStore(unpack("agent", tmp_path) / "stacks.sqlite", 3600)
    [rank] = stacks.ranks_in(window, window.to_utc_ns)
    status = stacks.write(rank.incarnation, window, tmp_path / "rank3")
    stacks.close(window.to_utc_ns)
    assert (rank.pid, rank.incarnation, rank.rank, rank.uid) == (4242, 2**63 + 7, 3, 1000)
    assert (rank.job.id, rank.job.name, rank.job.world_size) == ("j1", "team/llama", 8)
    assert (rank.labels, rank.job.labels) == ({"pod": "p"}, {"user": "ann"})
    assert (status.state, status.started_utc_ns, status.ended_utc_ns) == ("done", START_NS, window.to_utc_ns)
    # Hundredths of a second, over two slices.
    assert sorted((tmp_path / "rank3" / "cpu.txt").read_text().splitlines()) == [
        "main (train.py:10) 500",
        "main (train.py:9);load (data.py:4) 1500",
    ]


def test_pods_are_known_while_the_api_server_is_down(tmp_path):
    shutil.copy(V1 / "agent" / "pods.json", tmp_path)
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        settings = KubernetesSettings(*down.getsockname(), tmp_path, tmp_path / "pods.json")
        with contextlib.closing(PodWatch(settings, "node-a")) as watch:
            pods = watch.pods
    assert {uid: (pod.namespace, pod.name, pod.owner_kind, pod.owner) for uid, pod in pods.items()} == {
        "u1": ("team", "llama-0", "PyTorchJob", "llama"),
        "u2": ("team", "bare", "", ""),
    }
    asked, [mistake] = pods["u1"].profiling, pods["u1"].mistakes
    assert (asked.enabled, asked.mode, asked.types) == (True, "continuous", ("cpu", "memory"))
    assert "'disk'" in mistake
