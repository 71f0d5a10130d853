"""Starts, finds and stops the servers. They outlive the command that starts them."""

import base64
import contextlib
import fcntl
import functools
import json
import os
import socket
import string
import subprocess
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from http import HTTPStatus
from importlib import resources
from pathlib import Path

import psutil

from rankwatch._internal.io.atomic_write import atomic_write
from rankwatch._internal.net import http_client
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError, RankwatchError
from rankwatch_cli.stack.downloads import Programs, fetch, find_java, say
from rankwatch_cli.stack.targets import targets_folder

_FORMAT_VERSION = 1
_CONFIGS = {"kafka": "kafka.properties", "influx": "influx.conf", "prometheus": "prometheus.yml"}
_READY_PATHS = {"influx": "/ping", "prometheus": "/-/ready"}
# Kafka takes about 5 s on an idle machine, and far longer to recover a large log on a busy one.
_START_TIMEOUT_S = 180
_STOP_TIMEOUT_S = 30
# A quick start and a small footprint matter more here than peak throughput.
_JAVA_OPTIONS = ("-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")


@dataclass
class Server:
    """One server, as the state file records it."""

    name: str
    port: int
    # Kafka's controller, or InfluxDB's backup service.
    inner_port: int
    pid: int = 0

    @property
    def address(self) -> str:
        return f"{'' if self.name == 'kafka' else 'http://'}127.0.0.1:{self.port}"


class Stack:
    """The servers under one data folder."""

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir.resolve() / "stack"
        self._state = self._folder / "servers.json"

    def addresses(self) -> dict[str, str | None]:
        """Return the address of each server, or None for one that is not running."""
        running = {server.name: server.address for server in self._read().values() if self._process(server)}
        return {name: running.get(name) for name in _CONFIGS}

    def up(self, maven_url: str) -> None:
        """Start the servers that are not running, on their former ports where those are still free."""
        with self._locked():
            servers = self._read()
            stopped = [name for name in _CONFIGS if name not in servers or not self._process(servers[name])]
            if not stopped:
                return
            java = find_java()
            programs = fetch(maven_url)
            with contextlib.ExitStack() as held:
                for name in stopped:
                    former = servers.get(name, Server(name, 0, 0))
                    servers[name] = Server(
                        name, _reserve_port(former.port, held), _reserve_port(former.inner_port, held)
                    )
            say(f"Starting {', '.join(stopped)} in {self._folder}")
            try:
                for name in stopped:
                    self._start(servers[name], java, programs)
                    self._write(servers)
                for name in stopped:
                    self._await_ready(servers[name])
            except BaseException:
                self._stop([servers[name] for name in stopped])
                raise

    def down(self) -> None:
        """Stop the servers. Their data stays."""
        if self._state.exists():
            with self._locked():
                self._stop(list(self._read().values()))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            lock = (self._folder / "lock").open("w")
        except OSError as error:
            raise RankwatchError(f"Cannot write to {self._folder}: {error.strerror}.") from error
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _read(self) -> dict[str, Server]:
        try:
            state = json.loads(self._state.read_text())
            check_version(f"file {self._state}", state["format_version"], _FORMAT_VERSION)
            return {server["name"]: Server(**server) for server in state["servers"]}
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise FormatError(f"Cannot read {self._state}: {error}.") from error

    def _write(self, servers: dict[str, Server]) -> None:
        state = {"format_version": _FORMAT_VERSION, "servers": [asdict(each) for each in servers.values()]}
        with atomic_write(self._folder, "", self._state.name) as file:
            file.write(json.dumps(state, indent=2).encode())

    def _process(self, server: Server) -> psutil.Process | None:
        """Return the server's process. The PID may have been reused, so the command line must match."""
        with contextlib.suppress(psutil.Error):
            if server.pid and str(self._config(server)) in (process := psutil.Process(server.pid)).cmdline():
                return process
        return None

    def _config(self, server: Server) -> Path:
        return self._folder / server.name / _CONFIGS[server.name]

    def _log(self, server: Server) -> Path:
        return self._folder / f"{server.name}.log"

    def _start(self, server: Server, java: str, programs: Programs) -> None:
        config = self._config(server)
        config.parent.mkdir(exist_ok=True)
        template = string.Template(resources.files(__package__).joinpath(config.name).read_text())
        targets_folder().mkdir(parents=True, exist_ok=True)
        targets = json.dumps(str(targets_folder() / "*.json"))
        config.write_text(template.substitute(asdict(server), targets=targets))
        jvm = [java, *_JAVA_OPTIONS, "-cp", os.pathsep.join(map(str, programs.kafka_jars))]
        command = {
            "kafka": [*jvm, "kafka.Kafka", str(config)],
            "influx": [str(programs.influxd), "-config", str(config)],
            "prometheus": [
                *(str(programs.prometheus), "--config.file", str(config), "--storage.tsdb.path=data"),
                f"--web.listen-address=127.0.0.1:{server.port}",
            ],
        }[server.name]
        with self._log(server).open("w") as log:
            launch = functools.partial(
                subprocess.Popen,
                cwd=config.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            if server.name == "kafka" and not (config.parent / "data/meta.properties").exists():
                cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
                tool = [*jvm, "kafka.tools.StorageTool", "format", "--standalone", f"--cluster-id={cluster}"]
                if launch([*tool, "-c", str(config)]).wait():
                    raise RankwatchError(f"Kafka could not format its storage: see {self._log(server)}.")
            server.pid = launch(command).pid

    def _await_ready(self, server: Server) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not self._is_ready(server):
            time.sleep(0.1)
            if not self._process(server) or time.monotonic() > deadline:
                raise RankwatchError(f"{server.name} did not start: see {self._log(server)}.")

    def _is_ready(self, server: Server) -> bool:
        if server.name == "kafka":
            return b"Kafka Server started" in self._log(server).read_bytes()
        try:
            with http_client.request(server.address + _READY_PATHS[server.name], 2) as answer:
                return answer.status < HTTPStatus.MULTIPLE_CHOICES
        except OSError:
            return False

    def _stop(self, servers: list[Server]) -> None:
        for end in (psutil.Process.terminate, psutil.Process.kill):
            for process in filter(None, map(self._process, servers)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
            deadline = time.monotonic() + _STOP_TIMEOUT_S
            while any(map(self._process, servers)) and time.monotonic() < deadline:
                time.sleep(0.1)


def _reserve_port(preferred_port: int, held: contextlib.ExitStack) -> int:
    """Return a free port, bound until `held` closes so that it is not handed out twice."""
    try:
        listener = socket.create_server(("127.0.0.1", preferred_port))
    except OSError:
        listener = socket.create_server(("127.0.0.1", 0))
    return int(held.enter_context(listener).getsockname()[1])
