"""What a partition needs to resume after a crash. It is stored as a ZIP archive, which has checksums."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass, field

from rankwatch import anomalies
from rankwatch._internal.versions import check_version
from rankwatch.errors import FormatError, NewerFormatError

_FORMAT_VERSION = 1
# What the ZIP and JSON readers can raise after one wrong byte.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_INDEX_ERRORS = (FormatError, KeyError, TypeError, ValueError)


class DamagedCheckpointError(FormatError):
    """No release could read the checkpoint, so stopping the processor would not help."""


@dataclass(frozen=True)
class Checkpoint:
    """A partition's state once it had taken every message below `next_offset`."""

    next_offset: int
    # The oldest message that the engine needs again to refill its windows.
    replay_offset: int
    # By job or node key: the engine's state, and the arrival time from which its batches are replayed.
    states: dict[str, tuple[bytes, int]]
    open_anomalies: list[anomalies.Anomaly]
    # The times of each node's newest batch, so that a silent node is still noticed after a restart.
    nodes: dict[str, tuple[int, int]] = field(default_factory=dict)

    def encode(self) -> bytes:
        index = {
            "format_version": _FORMAT_VERSION,
            "next_offset": self.next_offset,
            "replay_offset": self.replay_offset,
            "states": [(key, len(state), from_ns) for key, (state, from_ns) in self.states.items()],
            "open_anomalies": [anomalies.to_dict(anomaly) for anomaly in self.open_anomalies],
            "nodes": self.nodes,
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr("index.json", json.dumps(index), zipfile.ZIP_DEFLATED, 1)
            # The engine has compressed them.
            archive.writestr("states", b"".join(state for state, _ in self.states.values()))
        return buffer.getvalue()

    @classmethod
    def decode(cls, data: bytes) -> "Checkpoint":
        """Read an archive, or raise `DamagedCheckpointError` or `NewerFormatError`."""
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                index = json.loads(archive.read("index.json"))
                check_version("checkpoint", index["format_version"], _FORMAT_VERSION)
                states = io.BytesIO(archive.read("states"))
                return cls(
                    index["next_offset"],
                    index["replay_offset"],
                    {key: (states.read(size), from_ns) for key, size, from_ns in index["states"]},
                    [anomalies.from_dict(record) for record in index["open_anomalies"]],
                    {node: (event_ns, arrived_ns) for node, (event_ns, arrived_ns) in index["nodes"].items()},
                )
        except NewerFormatError:
            raise
        except _ZIP_ERRORS + _INDEX_ERRORS as error:
            raise DamagedCheckpointError(f"the checkpoint is damaged ({error})") from error
