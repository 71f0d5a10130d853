"""Follows the log that NCCL's Inspector plugin keeps open in a process.

The log is found among the process's open descriptors. So the agent never resolves a path that a job chose,
and containers and relative paths need no special handling.
"""

import os
import re
from contextlib import suppress

from edge_agent.discovery import procfs
from edge_agent.discovery.job_files import open_regular

# The plugin's name for it: HOST-pidPID.log.
_NAME = re.compile(r"-pid\d+\.log$")
# If the log grows by more in a tick, only its end is read. Reading either amount takes about 10 ms: a plain
# record has about 700 bytes, and a verbose record has 4 to 7 KB for 16 to 32 channels.
MAX_LINES_PER_READ = 1500
MAX_BYTES_PER_READ = 4 << 20
# A verbose record of 64 channels has under 20 KB.
MAX_LINE_BYTES = 1 << 17
_MAX_DESCRIPTORS = 4096


class InspectorLog:
    """One open log. Like the plugin's descriptor, it still works after the file is renamed or deleted."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._offset = 0
        self._unfinished = b""
        self._is_mid_line = False

    def is_same_file(self, other: "InspectorLog") -> bool:
        return os.path.sameopenfile(self._descriptor, other._descriptor)

    def read(self) -> tuple[list[bytes], bool]:
        """Return the lines that have been completed since the last call, and whether any were skipped."""
        size = os.fstat(self._descriptor).st_size
        if size < self._offset:
            self._offset, self._unfinished, self._is_mid_line = 0, b"", False
        skipped = size - self._offset > MAX_BYTES_PER_READ
        if skipped:
            self._offset, self._unfinished, self._is_mid_line = size - MAX_BYTES_PER_READ, b"", True
        data = os.pread(self._descriptor, MAX_BYTES_PER_READ, self._offset)
        self._offset += len(data)
        # After logrotate's copytruncate, the plugin still writes at its old offset, after a hole of zeros.
        if b"\0" in data:
            data, self._unfinished, self._is_mid_line = data.rpartition(b"\0")[2], b"", False
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        if self._is_mid_line and lines:
            del lines[0]
            self._is_mid_line = False
        if len(self._unfinished) > MAX_LINE_BYTES:
            self._unfinished, self._is_mid_line, skipped = b"", True, True
        return lines[-MAX_LINES_PER_READ:], skipped or len(lines) > MAX_LINES_PER_READ

    def close(self) -> None:
        os.close(self._descriptor)


def find_log(process: str, uid: int) -> InspectorLog | None:
    """Open the log, given the process's folder in /proc. The log must be a regular file that `uid` owns."""
    for number in procfs.names(f"{process}/fd")[:_MAX_DESCRIPTORS]:
        path = f"{process}/fd/{number}"
        if _NAME.search(procfs.link(path)):
            with suppress(OSError):
                return InspectorLog(open_regular(path, owner=uid))
    return None
