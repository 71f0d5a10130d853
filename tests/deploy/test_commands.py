"""The commands and variables of the chart, Compose, the units and the images, against the real CLI."""

import configparser
import json
import os
import re
import shlex
import shutil
import subprocess
import tomllib

import pytest
import yaml

from rankwatch._internal.security.rights import Tokens
from rankwatch._internal.security.secrets import Secret, variable_of
from scripts.fetch_test_programs import find
from scripts.write_config_doc import commands
from tests.deploy.cluster import CHART, DEPLOY, helm

pytestmark = pytest.mark.live

PROJECT = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]
EVERYTHING = {
    "cluster": "east: 1",
    "thresholds": "[jobs.'lab/*']\nslowdown_ratio = 0.3\n",
    "images": {"pullSecrets": ["pull"]},
    "kafka": {"tls": True, "caSecret": "a", "certificateSecret": "b", "user": "u", "passwordSecret": "c"},
    "influx": {"url": "https://influx:8086", "caSecret": "d", "user": "u", "passwordSecret": "e"},
    "tls": {"existingSecret": "f"},
    "tokens": {"existingSecret": "g"},
    "agent": {"annotatedOnly": True, "includeNamespaces": ["team-*"], "excludeNamespaces": ["*-ci"]},
    "console": {"diagnose": True, "webhook": {"urlSecret": "h", "format": "slack"}},
    **{name: {"enabled": True} for name in ("serviceMonitor", "prometheusRule", "dashboards")},
}
PLAIN = {
    "tls": {"enabled": False},
    "influx": {"url": "http://influx:8086", "org": "lab", "tokenSecret": "t"},
    "agent": {"privileged": True, "runtimeClassName": "nvidia"},
    "console": {"storage": {"existingClaim": "kept"}},
}
FIRST_ROLLOUT = yaml.safe_load((DEPLOY / "helm/examples/first-rollout.yaml").read_text())


@pytest.fixture(scope="module")
def cli():
    return commands()


def parse(cli, words, environment=None):
    """Return the flags as the command would get them, without running it."""
    command = cli[words[0]]
    flags = [flag.lstrip("-") for option in command.params for flag in option.opts]
    # A secret's variable is named after the flag of its file.
    known = {variable_of(name) for flag in flags for name in (flag, flag.removesuffix("-file"))}
    assert {name for name in environment or {} if name.startswith("RANKWATCH_")} <= known
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (environment or {}).items():
            patch.setenv(name, value)
        return command.make_context(words[0], list(words[1:])).params


def rendered(tmp_path, values):
    (tmp_path / "values.json").write_text(json.dumps(values))
    text = helm(
        "template", "rankwatch", CHART, "-f", tmp_path / "values.json", "--set=kafka.servers=k:9092"
    ).stdout
    return list(filter(None, yaml.load_all(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))))


def pods(objects):
    return [
        each["spec"]["template"]["spec"] for each in objects if each["kind"] in ("Deployment", "DaemonSet")
    ]


def test_the_chart_lints_and_has_the_projects_version(tmp_path):
    (tmp_path / "values.json").write_text(json.dumps(EVERYTHING))
    helm("lint", "--strict", CHART, "-f", tmp_path / "values.json", "--set=kafka.servers=k:9092")
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == PROJECT["version"]


@pytest.mark.parametrize("values", [EVERYTHING, PLAIN, FIRST_ROLLOUT], ids=["everything", "plain", "first"])
def test_the_charts_flags_are_real_and_name_exactly_the_files_that_are_mounted(cli, tmp_path, values):
    found = pods(rendered(tmp_path, values))
    assert len(found) == 4
    for pod in found:
        [container] = pod["containers"]
        parse(cli, container["args"])
        files = set()
        for source in pod["volumes"][0]["projected"]["sources"]:
            items = source["secret"]["items"] if "secret" in source else [{"path": "thresholds.toml"}]
            files |= {item["path"] for item in items}
        assert set(re.findall(r"=/etc/rankwatch/(\S+)", " ".join(container["args"]))) == files


def test_the_first_rollout_can_neither_page_nor_enter_a_job(cli, tmp_path):
    values = FIRST_ROLLOUT | {"prometheusRule": FIRST_ROLLOUT["prometheusRule"] | {"enabled": True}}
    objects = rendered(tmp_path, values)
    [groups] = [each["spec"]["groups"] for each in objects if each["kind"] == "PrometheusRule"]
    assert all(group["rules"] and all("record" in rule for rule in group["rules"]) for group in groups)
    [agent] = [pod for pod in pods(objects) if pod.get("hostPID")]
    assert parse(cli, agent["containers"][0]["args"])["profiling_mode"] == "off"
    assert agent["nodeSelector"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("kafka.servers=", "Set kafka.servers"),
        ("kafka.user=ann", "needs kafka.passwordSecret"),
        ("agent.profilingMod=off", "profilingMod"),
        ("influx.url=influx:8086", "/influx/url"),
    ],
)
def test_a_mistake_in_the_values_is_refused(setting, message):
    done = helm("template", CHART, "--set=kafka.servers=k:9092", f"--set={setting}", check=False)
    assert done.returncode
    assert message in done.stderr


def test_the_sidecar(cli):
    pod = yaml.safe_load((DEPLOY / "helm/examples/sidecar.yaml").read_text())["spec"]["template"]["spec"]
    agent, job = (parse(cli, pod[kind][0]["args"]) for kind in ("initContainers", "containers"))
    assert agent["data_dir"] == job["data_dir"]


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    """The services as Compose itself resolves them. That needs no engine."""
    folder = tmp_path_factory.mktemp("compose")
    subprocess.run([shutil.copy(DEPLOY / "compose/make-env.sh", folder)], check=True)
    files = [f"--file={DEPLOY}/compose/{name}.yaml" for name in ("compose", "compose.gpu")]
    command = [find("docker-compose"), f"--env-file={folder}/.env", *files, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env={"HOME": str(folder)}))["services"]


def test_compose(cli, compose, monkeypatch):
    ours = {name: service for name, service in compose.items() if "build" in service}
    flags = {name: parse(cli, service["command"], service["environment"]) for name, service in ours.items()}
    assert flags.keys() == {"agent", "gateway", "processor", "console"}
    assert all(each["insecure"] for each in flags.values())
    monkeypatch.setenv("RANKWATCH_TOKENS", compose["gateway"]["environment"]["RANKWATCH_TOKENS"])
    assert Tokens(Secret("tokens")).find(compose["agent"]["environment"]["RANKWATCH_TOKEN"]).rights == {
        "agent"
    }
    stages = re.findall(r"^FROM \S+ AS (\S+)$", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    assert {service["build"]["target"] for service in ours.values()} <= set(stages)
    for name, service in compose.items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        binds = [volume["source"] for volume in service.get("volumes", ()) if volume["type"] == "bind"]
        assert name == "agent" or all(map(os.path.exists, binds))


def test_composes_prometheus_scrapes_each_service(compose, tmp_path):
    text = (DEPLOY / "compose/prometheus.yml").read_text()
    [scrape] = yaml.safe_load(text)["scrape_configs"]
    for entry in scrape["static_configs"]:
        name = entry["labels"]["component"]
        assert entry["targets"] == [compose[name]["environment"]["RANKWATCH_HTTP"].replace("0.0.0.0", name)]
    text = text.replace("/run/secrets/read_token", "/dev/null").replace("/etc/prometheus", f"{CHART}/files")
    (tmp_path / "prometheus.yml").write_text(text)
    subprocess.run([find("promtool"), "check", "config", tmp_path / "prometheus.yml"], check=True)


def unit(name):
    parser = configparser.ConfigParser(interpolation=None)
    parser.read(DEPLOY / "systemd" / name)
    return parser["Service"]


@pytest.mark.parametrize("name", ["agent", "gateway", "processor", "console"])
def test_the_units_and_their_settings(cli, name):
    line = unit("rankwatch-agent.service" if name == "agent" else "rankwatch@.service")["ExecStart"]
    line = line.replace("%i", name).replace("/etc/rankwatch", str(DEPLOY / "systemd"))
    flags = parse(cli, shlex.split(line)[1:])
    assert flags["token_file" if name == "agent" else "tokens_file"]


def test_systemd_accepts_the_units(tmp_path):
    if not (shutil.which("systemd-analyze") or os.environ.get("CI")):
        pytest.skip("systemd is not installed")
    for path in (DEPLOY / "systemd").glob("*.service"):
        (tmp_path / path.name).write_text(
            path.read_text().replace("/opt/rankwatch/bin/rankwatch", "/bin/true")
        )
    units = [tmp_path / "rankwatch-agent.service", tmp_path / "rankwatch@console.service"]
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True, check=False)
    assert done.returncode == 0
    assert "rankwatch" not in done.stdout + done.stderr


def test_the_agent_has_the_same_explained_capabilities_everywhere(compose, tmp_path):
    [agent] = [pod for pod in pods(rendered(tmp_path, {})) if pod.get("hostPID")]
    added = agent["containers"][0]["securityContext"]["capabilities"]["add"]
    assert compose["agent"]["cap_add"] == added
    assert unit("rankwatch-agent.service")["CapabilityBoundingSet"].split() == [
        f"CAP_{name}" for name in added
    ]
    page = (DEPLOY.parent / "docs/how-to/deploy-a-fleet.md").read_text()
    assert all(f"`{name}`" in page for name in added)


def test_the_images_install_real_extras_and_start_real_commands(cli):
    text = (DEPLOY / "Dockerfile").read_text()
    extras = ",".join(re.findall(r'"\.\[(.*)\]"', text)).split(",")
    assert set(extras) <= PROJECT["optional-dependencies"].keys()
    assert all(word in cli or word == "--help" for word in re.findall(r'^CMD \["(.*)"\]', text, re.MULTILINE))
