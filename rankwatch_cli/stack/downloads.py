"""Finds the servers' programs, and fetches those that are missing into the user's cache."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from rankwatch._internal.net import http_client
from rankwatch.errors import RankwatchError

MAVEN_CENTRAL = "https://repo.maven.apache.org/maven2"
# Kafka 4's broker runs on nothing older.
_MIN_JAVA = 17
# Twice the largest download.
_MAX_BYTES = 128 << 20
_DOWNLOAD_ATTEMPTS = 3


class Programs(NamedTuple):
    kafka_jars: list[Path]
    influxd: Path
    prometheus: Path


def say(message: str) -> None:
    """Report progress, on standard error so that `--json` stays clean."""
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def locked_cache() -> Iterator[Path]:
    """Yield the download folder, locked so that only one process fills it at a time."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankwatch"
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with (cache / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield cache
    except OSError as error:
        raise RankwatchError(f"Cannot fill {cache}: {error.strerror}. Set XDG_CACHE_HOME.") from error


def fetch(maven_url: str) -> Programs:
    """Return the programs. Nothing is installed outside the cache, and nothing is fetched twice."""
    with locked_cache() as cache:
        return Programs(
            _kafka_jars(cache / "kafka", maven_url),
            _influxd_on_path() or from_debian("influxdb", "influxd", cache),
            Path(shutil.which("prometheus") or from_debian("prometheus", "prometheus", cache)),
        )


def find_java() -> str:
    home = os.environ.get("JAVA_HOME")
    for java in filter(None, (home and shutil.which(f"{home}/bin/java"), shutil.which("java"))):
        version = re.search(r'version "(\d+)', _run([java, "-version"]).stdout)
        if version and int(version[1]) >= _MIN_JAVA:
            return java
    raise RankwatchError(
        f"Kafka needs Java {_MIN_JAVA} or later, and neither PATH nor JAVA_HOME has it. On Debian or Ubuntu: "
        f"sudo apt-get install openjdk-{_MIN_JAVA}-jre-headless"
    )


def _kafka_jars(folder: Path, maven_url: str) -> list[Path]:
    jars: dict[Path, tuple[str, str]] = {}
    for line in resources.files(__package__).joinpath("kafka.lock").read_text().splitlines():
        if not line.startswith("#"):
            checksum, group, artifact, version = re.split("[ :]", line)
            name = f"{artifact}-{version}.jar"
            url = "/".join([maven_url.rstrip("/"), *group.split("."), artifact, version, name])
            jars[folder / name] = url, checksum
    missing = [jar for jar in jars if not (jar.exists() and _sha256(jar.read_bytes()) == jars[jar][1])]
    if missing:
        say(f"Fetching Apache Kafka ({len(missing)} jars) from {maven_url} into {folder}")
        folder.mkdir(exist_ok=True)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda jar: jar.write_bytes(download(*jars[jar], "--maven-url")), missing))
    return list(jars)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def download(url: str, checksum: str, mirror_setting: str) -> bytes:
    """Download a file, and verify its SHA-256."""
    for _ in range(_DOWNLOAD_ATTEMPTS):
        try:
            content = _read(url)
        except (OSError, ValueError) as error:
            problem = str(error)
            continue
        if _sha256(content) == checksum:
            return content
        problem = "it does not match the pinned checksum"
    raise RankwatchError(f"Cannot fetch {url}: {problem}. Name a mirror with {mirror_setting}.")


def _read(url: str) -> bytes:
    if (parts := urllib.parse.urlsplit(url)).scheme == "file":
        with Path(urllib.parse.unquote(parts.path)).open("rb") as file:
            return file.read(_MAX_BYTES)
    with http_client.request(url, 30, is_download=True) as answer:
        if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
            raise OSError(f"HTTP Error {answer.status}: {answer.reason}")
        return answer.body.read(_MAX_BYTES)


def _influxd_on_path() -> Path | None:
    found = shutil.which("influxd")
    # Later releases take another configuration, and need an account to be set up.
    if found and not re.search(r"InfluxDB v?[2-9]", _run([found, "version"]).stdout):
        return Path(found)
    return None


def from_debian(package: str, program: str, cache: Path) -> Path:
    """Return a program of the distribution's package, unpacked in the cache."""
    folder = cache / package
    if not folder.exists():
        if not (shutil.which("apt-get") and shutil.which("dpkg-deb")):
            raise RankwatchError(f"There is no apt-get to fetch {package} with: put `{program}` on PATH.")
        say(f"Fetching the distribution's {package} package and unpacking it into {folder}")
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            _apt_download(package, Path(scratch))
            unpacking = _run(["dpkg-deb", "-x", str(next(Path(scratch).glob("*.deb"))), "tree"], scratch)
            if unpacking.returncode:
                raise RankwatchError(f"Cannot unpack {package}: {unpacking.stdout.strip()}")
            Path(scratch, "tree").rename(folder)
    return folder / "usr/bin" / program


def _apt_download(package: str, scratch: Path) -> None:
    if _run(["apt-get", "-qq", "download", package], scratch).returncode == 0:
        return
    # The system's package lists are missing or stale. A private copy needs no root.
    (scratch / "lists/partial").mkdir(parents=True)
    apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
    _run([*apt, "update"], scratch)
    fetching = _run([*apt, "download", package], scratch)
    if fetching.returncode:
        reason = fetching.stdout.strip().rpartition("\n")[2]
        raise RankwatchError(f"apt-get cannot fetch {package} ({reason}). Put its server on PATH instead.")


def _run(command: list[str], folder: str | Path | None = None) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
