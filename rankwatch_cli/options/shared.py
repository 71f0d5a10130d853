"""Flags that several commands share."""

import os
from pathlib import Path
from typing import Annotated

from rankwatch_cli.options.groups import option

DEFAULT_GRPC = "127.0.0.1:7417"
DEFAULT_HTTP = "127.0.0.1:7418"
ANY_LOOPBACK_PORT = "127.0.0.1:0"
# Users whose jobs report to root's agent cannot enter root's home folder.
_STATE_HOME = "/var/lib" if os.geteuid() == 0 else "~/.local/state"
# Unlike pathlib, os.path copes with a user who has no home.
DEFAULT_DATA_DIR = Path(os.path.expanduser(os.environ.get("XDG_STATE_HOME") or _STATE_HOME), "rankwatch")  # noqa: PTH111

DataDir = Annotated[Path, option("Where rankwatch keeps its files.", "DIR")]
Json = Annotated[bool, option("Print one JSON document and nothing else.", name="--json")]
Thresholds = Annotated[Path | None, option("A TOML file that overrides the detectors' thresholds.", "FILE")]
Kafka = Annotated[str, option("Kafka's bootstrap servers, separated by commas.", "H:P")]
Grpc = Annotated[str, option("Where agents connect. Port 0 takes a free one.", "H:P")]
Http = Annotated[str, option("Where HTTP is served. Port 0 takes a free one.", "H:P")]
