"""What `run` and `probe attach` share: how a probe finds its agent, and what it measures."""

from pathlib import Path
from typing import Annotated

from edge_agent.probe.wire import socket_path
from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import option
from rankwatch_cli.options.shared import DEFAULT_DATA_DIR

_SYSTEM_DATA_DIR = Path("/var/lib/rankwatch")

AgentDataDir = Annotated[
    Path | None,
    option(f"The agent's data folder. Without it: your own default folder, then {_SYSTEM_DATA_DIR}.", "DIR"),
]
DeviceTiming = Annotated[
    bool, option("Keep PyTorch's timing of NCCL operations on the GPU on.", name="--device-timing")
]


def agent_sockets(data_dir: Path | None) -> list[str]:
    """Return the agent sockets that a probe tries, in order."""
    folders = [data_dir] if data_dir else dict.fromkeys((DEFAULT_DATA_DIR, _SYSTEM_DATA_DIR))
    sockets = [str(socket_path(folder)) for folder in folders]
    if any("\n" in path for path in sockets):
        raise RankwatchError("The data folder's path has a line break in it: choose another --data-dir.")
    return sockets
