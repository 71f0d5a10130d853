"""The chart on a real API server. Its own commands, secrets, rights, rules and boards then run a fleet."""

import contextlib
import json
import os
from types import SimpleNamespace

import pytest
import yaml

from edge_agent.kubernetes.annotations import ENABLED, MODE, TYPES, Profiling
from edge_agent.kubernetes.settings import KubernetesSettings
from edge_agent.kubernetes.watch import PodWatch
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch.v1.events_pb2 import COLLECTOR_STATE_FAILED, COLLECTOR_STATE_OK
from rankwatch_cli.options.security import ClientOptions
from rankwatch_cli.stack.downloads import MAVEN_CENTRAL
from rankwatch_cli.stack.servers import Stack
from tests.deploy import fleet
from tests.deploy.cluster import DEPLOY, Cluster, Line, with_bind_mount
from tests.deploy.monitoring import start_monitoring
from tests.deploy.queries import has_data, queries_of
from tests.deploy.release import NAMESPACE, NODE, Release
from tests.jobs import Job, wait_until
from tests.servers import prometheus_series

pytestmark = pytest.mark.live

CONSOLE_URL = "https://rankwatch.example"
NOBODY = 65534


@pytest.fixture(scope="module")
def parts():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("chart")


@pytest.fixture(scope="module")
def release(folder, parts):
    cluster = Cluster(folder / "cluster", parts)
    # A Kafka of its own: these services would take up the topics where other tests have left them.
    stack = Stack(folder)
    parts.callback(stack.down)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rankwatch_cli.stack.targets.DEFAULT_DATA_DIR", folder)
        stack.up(MAVEN_CENTRAL)
    cluster.await_ready()
    cluster.add_namespace(NAMESPACE)
    cluster.add_namespace("team-a", **{"pod-security.kubernetes.io/enforce": "baseline"})
    for kind in ("ServiceMonitor", "PrometheusRule"):
        cluster.add_operator_kind(kind)
    values = {f"{name}.enabled": "true" for name in ("serviceMonitor", "prometheusRule", "dashboards")}
    values |= {"kafka.servers": stack.addresses()["kafka"], "influx.url": stack.addresses()["influx"]}
    values |= {"publicUrl": CONSOLE_URL, "thresholds": "critical_cost_ratio = 0.2"}
    installed = Release(cluster, folder, values)
    installed.influx = values["influx.url"]
    return installed


@pytest.fixture(scope="module")
def running(release, folder, parts):
    """The three services under Prometheus, fed with a simulated fleet."""
    services = {name: parts.enter_context(release.run(name)) for name in ("console", "processor", "gateway")}
    monitoring = start_monitoring(release, folder / "monitoring", parts)
    for name, service in services.items():
        assert service.http.startswith("https://")
        [container] = release.pod(name)["containers"]
        with release.client(name) as kubelet:
            for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
                request = container[probe]["httpGet"]
                assert (request["scheme"], request["port"]) == ("HTTPS", "http")
                wait_until(lambda path=request["path"]: kubelet.get(path).is_success, f"{name}'s {probe}")
    (folder / "agent.token").write_text(release.secret("rankwatch-tokens", "agent"))
    credentials = ClientOptions(tls_ca=release.ca, token_file=folder / "agent.token").credentials()
    gateway = Endpoint(services["gateway"].grpc, credentials)
    parts.enter_context(fleet.feeding(gateway, parts.enter_context(release.client("gateway", "otlp"))))
    return SimpleNamespace(
        console=parts.enter_context(release.client("console", "admin")), **vars(monitoring)
    )


def watch_of(release, folder, node, port):
    credentials = release.cluster.write_credentials(folder, NAMESPACE, "rankwatch-agent")
    return contextlib.closing(
        PodWatch(KubernetesSettings("127.0.0.1", port, credentials, folder / "pods"), node)
    )


def test_a_planted_straggler_reaches_the_pager(running):
    wait_until(lambda: pages(running), "a page")
    [alert] = pages(running)[0]["alerts"]
    route = "/api/v1/anomalies?kind=straggler"
    [anomaly] = wait_until(lambda: running.console.get(route).json()["anomalies"], "the console to have it")
    assert alert["labels"] == {
        "alertname": "RankwatchCostlyStraggler",
        "severity": "critical",
        "kind": "straggler",
        "id": anomaly["id"],
        "namespace": "lab",
        "workload": fleet.JOB,
        "job_id": anomaly["job_id"],
    }
    assert alert["annotations"]["description"].startswith(f"Rank {fleet.SLOW_RANK} on {fleet.SLOW_NODE},")
    assert "% slower" in alert["annotations"]["summary"]
    assert (
        alert["annotations"]["console_url"] == anomaly["link"] == f"{CONSOLE_URL}/anomalies/{anomaly['id']}"
    )


def pages(running):
    paged = [message for message in running.messages if message["receiver"] == "page"]
    return [message for message in paged if message["commonLabels"].get("workload") == fleet.JOB]


def job_in_a_pod(folder, uid, **claims):
    """Start a real job as another user, in namespaces of its own, where it sees nothing of the agent."""
    # The agent knows a pod by the mounts that the kubelet gives it, as well as by its cgroup.
    logs = folder / f"pods/{uid}/containers/main/0"
    for path in (logs, folder / "agent"):
        path.mkdir(parents=True)
    prefix = [
        *("unshare", "--pid", "--fork", "--mount-proc", "--net"),
        *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
        *with_bind_mount(logs, folder / "agent"),
        *with_bind_mount(logs, DEPLOY.parent / "edge_agent"),
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
        # That user must be able to read this Python and this checkout.
        *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
    ]
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "HOME": "/tmp", "TORCHINDUCTOR_CACHE_DIR": "/tmp"}
    return Job(folder / "job", ranks=1, prefixes={0: prefix}, environment=environment | claims)


@pytest.mark.skipif(os.geteuid() != 0, reason="the agent's privileges need root")
def test_the_agent_acts_on_annotations_with_the_charts_rights(release, running, folder):
    cluster, console = release.cluster, running.console
    owner = {
        "apiVersion": "kubeflow.org/v1",
        "kind": "PyTorchJob",
        "name": "llama",
        "uid": "1",
        "controller": True,
    }
    uid = cluster.add_pod("team-a", "llama-master-0", NODE, ownerReferences=[owner])
    cluster.annotate("team-a", "llama-master-0", {ENABLED: "false"})
    api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(cluster.port)}
    credentials = cluster.write_credentials(
        folder / "account", NAMESPACE, release.pod("agent")["serviceAccountName"]
    )

    def captures(**filters):
        return console.get("/api/v1/captures", params=filters).raise_for_status().json()["captures"]

    def is_refused():
        # On a busy machine an order can lapse before the agent has answered.
        if not captures(state="locating"):
            console.post("/api/v1/captures", json={"target": "pod=llama-master-0"}).raise_for_status()
        return "Profiling is off" in json.dumps(captures(state="failed"))

    with (
        job_in_a_pod(folder, uid, POD_NAME="other-worker-0", POD_NAMESPACE="team-b") as job,
        release.run(
            "agent",
            f"--only-tree={job.tree(0)}",
            f"--kubernetes-credentials={credentials}",
            "--profiling-interval-minutes=0.1",
            **api,
        ) as agent,
    ):
        assert agent.said(r"watching job (\S+)\n") == "team-a/llama"
        wait_until(lambda: console.get("/api/v1/jobs?job=team-a/llama").json()["jobs"], "the job")
        wait_until(is_refused, "an order to be refused")

        job.wait_for_steps()
        cluster.annotate(
            "team-a", "llama-master-0", {ENABLED: "true", MODE: "periodic", TYPES: "cpu,gpu_kernel,memry"}
        )
        capture = wait_until(lambda: captures(origin="periodic", state="done"), "a periodic capture")[0]
        assert capture["job"] == "team-a/llama"
        assert capture["request"]["types"] == ["cpu", "gpu_kernel"]
        assert {"cpu.txt", "trace.json.gz"} <= {file["name"] for file in capture["ranks"][0]["files"]}

        [event] = wait_until(
            lambda: cluster.call("GET", "/api/v1/namespaces/team-a/events")["items"], "an event"
        )
        assert (event["involvedObject"]["uid"], event["type"]) == (uid, "Warning")
        assert "did you mean memory?" in event["message"]
        assert "did you mean memory?" in agent.said(r"kubernetes is degraded: (.*)\n")
        healthy = (
            f'rankwatch_collector_state{{node="{NODE}", state="ok", collector=~"uprobes|cgroup|tcp|memory"}}'
        )
        wait_until(lambda: len(prometheus_series(running.prometheus, healthy)) == 4, "healthy collectors")


def test_the_watch_outlasts_an_outage_and_a_restart_during_it(release, tmp_path):
    cluster = release.cluster
    first = cluster.add_pod("team-a", "first", "gpu-02", annotations={ENABLED: "true"})
    cluster.add_pod("team-a", "elsewhere", "gpu-03")
    with contextlib.closing(Line(cluster.port)) as line:
        with watch_of(release, tmp_path, "gpu-02", line.port) as watch:
            before = wait_until(lambda: watch.pods, "the pods")
            assert {uid: pod.profiling for uid, pod in before.items()} == {first: Profiling(True)}
            line.cut()
            wait_until(lambda: watch.health().state == COLLECTOR_STATE_FAILED, "the outage to show")
            assert watch.pods == before
        second = cluster.add_pod("team-a", "second", "gpu-02")
        with watch_of(release, tmp_path, "gpu-02", line.port) as watch:
            assert watch.pods == before
            line.is_cut = False
            wait_until(
                lambda: second in watch.pods and watch.health().state == COLLECTOR_STATE_OK, "recovery"
            )
            cluster.call("DELETE", "/api/v1/namespaces/team-a/pods/first", gracePeriodSeconds=0)
            wait_until(lambda: list(watch.pods) == [second], "the deleted pod to go")


def test_the_watch_says_what_is_wrong(release, tmp_path):
    with watch_of(release, tmp_path, "mistyped", release.cluster.port) as watch:
        assert "--node must be" in wait_until(lambda: watch.health().detail, "the problem")
    release.cluster.call("POST", "/api/v1/namespaces/team-a/serviceaccounts", {"metadata": {"name": "plain"}})
    credentials = release.cluster.write_credentials(tmp_path, "team-a", "plain")
    settings = KubernetesSettings("127.0.0.1", release.cluster.port, credentials, tmp_path / "pods")
    with contextlib.closing(PodWatch(settings, NODE)) as watch:
        assert "needs `list` and `watch` on pods" in wait_until(lambda: watch.health().detail, "the problem")


def test_every_query_of_every_board_returns_data(release, running):
    maps = release.cluster.call("GET", "/api/v1/configmaps", labelSelector="grafana_dashboard=1")["items"]
    boards = [json.loads(text) for each in maps for text in each["data"].values()]
    assert len(boards) == 5
    variables = {"workload": fleet.JOB, "rank": "3", "node": fleet.SLOW_NODE, "service": fleet.SERVICE}
    empty = [found for board in boards for found in queries_of(board)]

    def all_have_data():
        empty[:] = [
            each for each in empty if not has_data(*each[1:], variables, running.prometheus, release.influx)
        ]
        return not empty

    with contextlib.suppress(TimeoutError):
        wait_until(all_have_data, "data")
    assert [(where, query) for where, query, _ in empty] == []


def test_the_incident_has_paged_once_and_a_silence_ends_the_alert(running):
    wait_until(lambda: pages(running), "a page")
    silence = {"anomaly_id": pages(running)[0]["commonLabels"]["id"], "reason": "known", "duration_s": 600}
    running.console.post("/api/v1/silences", json=silence).raise_for_status()
    wait_until(lambda: pages(running)[-1]["status"] == "resolved", "the alert to end")
    assert [message["status"] for message in pages(running)] == ["firing", "resolved"]


def test_services_and_the_sidecar_meet_the_restricted_standard(release):
    release.cluster.add_namespace("strict", **{"pod-security.kubernetes.io/enforce": "restricted"})
    job = yaml.safe_load((DEPLOY / "helm/examples/sidecar.yaml").read_text())
    strictly = {"dryRun": "All", "fieldValidation": "Strict"}
    release.cluster.call("POST", "/apis/batch/v1/namespaces/strict/jobs", job, **strictly)
    for spec in (job["spec"]["template"]["spec"], *map(release.pod, ("gateway", "processor", "console"))):
        pod = {"metadata": {"name": "trial"}, "spec": spec}
        release.cluster.call("POST", "/api/v1/namespaces/strict/pods", pod, **strictly)


def test_an_upgrade_keeps_the_tokens_and_the_certificate(release):
    def secrets():
        return [release.get("secrets", f"rankwatch-{name}")["data"] for name in ("tokens", "tls")]

    before = secrets()
    release.install()
    assert secrets() == before
