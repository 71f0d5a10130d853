"""The example model server, with the stock OpenTelemetry SDK, under a real `rankwatch up`."""

import contextlib
import gzip
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rankwatch.client import CaptureRequest, Client
from tests.jobs import DEADLINE_S, EXAMPLES, wait_until
from tests.servers import RANKWATCH, get, rankwatch, start_up

# A server that is starved of CPU falls behind its load, and has the findings to show for it.
pytestmark = [pytest.mark.live, pytest.mark.quiet]

# Another user may not be able to read the interpreter, so root gives up its capabilities instead.
UNPRIVILEGED = ("setpriv", "--bounding-set=-all", "--inh-caps=-all") * (os.geteuid() == 0)
LEAK_LINE = next(
    number
    for number, line in enumerate((EXAMPLES / "serve_worker.py").read_text().splitlines(), 1)
    if "never evicted" in line
)


@contextlib.contextmanager
def serving(folder, *arguments, up_flags=(), history_s=2):
    """Both run without privileges. The server runs under `rankwatch run --memory-history`."""
    history, log = folder / "history", folder / "server.log"
    run = [*RANKWATCH, "run", "--data-dir", folder / "data", "--memory-history"]
    run += ["--memory-history-dir", history, "--memory-history-every", history_s]
    # With whole stacks the front end, which is all Python, serves few requests on a busy machine.
    run += ["--memory-history-frames", 1, "--"]
    command = [*UNPRIVILEGED, *run, sys.executable, EXAMPLES / "serve_model.py", "--port", 0, *arguments]
    with log.open("w") as output:
        # The shell gives `up` a tree to watch, and waits to be told where `up` listens.
        tree = subprocess.Popen(
            ["sh", "-c", 'read url && "$@" --otlp "$url"', "sh", *map(str, command)],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OTEL_BSP_SCHEDULE_DELAY": "1000"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
            process_group=0,
        )
    try:
        with start_up(folder, "--only-tree", tree.pid, *up_flags, prefix=UNPRIVILEGED) as up:
            print(up.http if "http" in arguments else f"http://{up.grpc}", file=tree.stdin, flush=True)

            def address():
                assert tree.poll() is None, log.read_text()
                return re.search(r"serving (\S+)\n", log.read_text())

            yield SimpleNamespace(up=up, url=wait_until(address, "the server")[1], history=history)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tree.pid, signal.SIGKILL)
        tree.communicate()


@contextlib.contextmanager
def loading(server, rate, seconds):
    arguments = server.url, f"--rate={rate}", f"--seconds={seconds}", "--json"
    with subprocess.Popen(
        [sys.executable, EXAMPLES / "serve_load.py", *arguments], stdout=subprocess.PIPE
    ) as run:
        try:
            yield run
        finally:
            run.kill()


def load(server, rate, seconds):
    with loading(server, rate, seconds) as run:
        figures = json.loads(run.communicate(timeout=seconds + DEADLINE_S)[0])
    assert figures["errors"] == 0
    return figures


def front_end(server, count=1):
    def counted():
        answer = get(f"{server.up.http}/api/v1/services/demo-frontend").json()
        return answer.get("count", 0) >= count and answer

    return wait_until(counted, f"{count} requests to be counted")


def history_findings(server):
    done = rankwatch("analyze", "--json", server.history)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["findings"]


def leak_in_history(server):
    [leak] = [finding for finding in history_findings(server) if finding["kind"] == "leak"]
    return leak


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # So slow that the turns of a busy machine's scheduler are small beside it.
    faults = "--slow-preprocess-ms", 1500, "--leak-kib", 256
    with serving(tmp_path_factory.mktemp("serving"), "--workers", 1, "--pool-mib", 32, *faults) as server:
        [job] = wait_until(lambda: server.up.api("jobs"), "the worker to be found")
        with loading(server, 8, DEADLINE_S) as run, Client(server.up.http.removeprefix("http://")) as api:
            wait_until(lambda: server.up.api("services", q="worker"), "the first spans")
            # Twice the requests that a finding needs.
            order = CaptureRequest(target=f"job={job['id']}", types=["gpu_kernel"], seconds=5)
            capture_id = api.order_capture(order).id
            wait_until(lambda: any(r.finished for r in api.capture(capture_id).ranks), "the recording")
            run.send_signal(signal.SIGINT)
            server.sent = json.loads(run.communicate(timeout=DEADLINE_S)[0])
            server.capture = api.wait_for_capture(capture_id)
        server.seen = front_end(server, server.sent["count"])
        yield server


def test_the_slow_stage_is_named(server):
    service = server.seen
    assert service["bottleneck"]["name"] == service["stages"][0]["name"] == "preprocess"
    [finding] = service["findings"]
    assert (finding["kind"], finding["evidence"]["stage"]) == ("slow_stage", "preprocess")
    assert [stage["name"] for stage in service["downstream"]] == ["forward"]
    assert {each["name"] for each in server.up.api("services")} == {"demo-frontend", "demo-worker"}


def test_percentiles_agree_with_the_load_generators(server):
    assert server.seen["count"] == server.sent["count"]
    for key in ("p50_s", "p90_s", "p99_s"):
        assert server.seen[key] == pytest.approx(server.sent[key], rel=0.05)


def test_the_slowest_request_is_a_waterfall_across_both_services(server):
    slowest = server.seen["slow_requests"][0]
    assert slowest["slowest_stage"] == "preprocess" and slowest["duration_s"] >= 0.99 * server.seen["p99_s"]
    spans = get(f"{server.up.http}/api/v1/requests/{slowest['trace_id']}").json()["spans"]
    assert [(span["depth"], span["service"].removeprefix("demo-"), span["name"]) for span in spans] == [
        (0, "frontend", "POST /generate"),
        *((1, "frontend", name) for name in ("parse request", "preprocess", "queue")),
        (1, "worker", "forward"),
        (1, "frontend", "serialize"),
    ]


def test_its_own_metrics_arrive(server):
    def counted():
        return [m for m in front_end(server)["metrics"] if m["count"] >= server.sent["count"]]

    [tokens] = wait_until(counted, "the histogram")
    assert tokens["name"] == "prompt.tokens" and 4 <= tokens["p50"] <= tokens["p99"] <= 40


def test_a_capture_has_the_requests_over_the_operators_that_served_them(server, tmp_path):
    capture = server.capture
    assert capture.state == "done", capture
    with Client(server.up.http.removeprefix("http://")) as api:
        api.download_capture(capture.id, tmp_path / "capture")
    report = get(f"{server.up.http}/api/v1/captures/{capture.id}/report").text
    assert '"label":"Requests"' in report and 'data-kind="slow_stage"' in report
    merged = tmp_path / "merged.json.gz"
    assert rankwatch("analyze", tmp_path / "capture", "--perfetto", merged).returncode == 0
    events = json.loads(gzip.decompress(merged.read_bytes()))["traceEvents"]
    forwards = [
        (e["ts"], e["ts"] + e["dur"]) for e in events if (e["name"], e.get("cat")) == ("forward", "request")
    ]
    layers = [event["ts"] for event in events if event["name"] == "aten::linear"]
    covered = [any(start <= time <= end for start, end in forwards) for time in layers]
    assert layers and sum(covered) >= 0.8 * len(layers)


def test_a_capture_takes_no_idle_worker_for_a_busy_one(server):
    analysis = get(f"{server.up.http}/api/v1/captures/{server.capture.id}/analysis").json()
    assert [finding["kind"] for finding in analysis["findings"]] == ["slow_stage"]
    assert not re.search(r"threading\.py|selectors\.py", analysis["cpu"][0]["top_functions"][0]["name"])


def test_the_memory_history_names_the_leaking_line(server):
    assert f"serve_worker.py:{LEAK_LINE}" in leak_in_history(server)["summary"]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_pool_an_idle_spell_and_a_burst_raise_nothing(tmp_path):
    rate = 8
    with serving(tmp_path, "--otlp-protocol", "http", "--model-ms", 60, history_s=10) as server:
        count = load(server, rate, 10)["count"]
        assert front_end(server, count)["findings"] == []
        wait_until(lambda: front_end(server)["state"] == "idle", "a minute without requests")
        count += load(server, 8 * rate, 10)["count"]
        assert front_end(server, count)["findings"] == []
        # The burst is among the six buckets that memory is judged by for this long.
        count += load(server, rate, 50)["count"]
        service = front_end(server, count)
        assert (service["count"], service["findings"], service["warnings"]) == (count, [], [])
        [job] = server.up.api("jobs")
        assert service["metrics"] and job["coverage"]["ranks_reporting"] == 2
        assert server.up.api("anomalies") == history_findings(server) == []


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_leak_raises_memory_growth_for_its_worker_and_line(tmp_path):
    switch, leak_kib, rate = tmp_path / "faults-on", 640, 8
    faults = "--leak-kib", leak_kib, "--leak-worker", 1, "--faults-while", switch
    with serving(tmp_path, *faults, up_flags=["--diagnose"], history_s=10) as server:
        # A minute of growth is a warm-up, unless memory has been steady before.
        load(server, rate, 25)
        switch.touch()

        def diagnosed():
            found = server.up.api("anomalies")
            return found and found[0].get("diagnosis", {}).get("state", "running") != "running" and found

        with loading(server, rate, 400):
            [anomaly] = wait_until(diagnosed, "the leak to be diagnosed", 360)
            assert f"serve_worker.py:{LEAK_LINE}" in leak_in_history(server)["summary"]
        assert (anomaly["kind"], anomaly["ranks"], anomaly["pool"]) == ("memory_growth", [1], "host")
        evidence, location = anomaly["evidence"], anomaly["diagnosis"]["location"]
        assert evidence["bytes_per_s"] == pytest.approx(leak_kib * 1024 * rate / 2, rel=0.25)
        assert 0 < evidence["seconds_to_oom"] * evidence["bytes_per_s"] < evidence["limit_bytes"]
        assert (Path(location["file"]).name, location["line"]) == ("serve_worker.py", LEAK_LINE)
