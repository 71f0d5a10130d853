"""Safely opens files inside a job's container, where the job's owner controls every path."""

import errno
import os
import stat
from contextlib import ExitStack, suppress

# Enough for any hostname, hosts or resolver file.
_MAX_BYTES = 65_536
# Path components followed for one path, including links. A service account's file needs about a dozen.
_MAX_STEPS = 64


def read_job_file(root: str, path: str) -> str:
    """Return the start of a regular file under `root`, or an empty string."""
    with suppress(OSError), os.fdopen(open_job_file(root, path), "rb", buffering=0) as file:
        return os.read(file.fileno(), _MAX_BYTES).decode(errors="replace")
    return ""


def open_job_file(root: str, path: str) -> int:
    """Open a regular file under that root. Raises `OSError`."""
    with ExitStack() as handles:
        return open_regular(f"/proc/self/fd/{_resolve(root, path, handles)}")


def open_regular(link: str, owner: int | None = None) -> int:
    """Open the regular file behind a link in /proc, if `owner` is None or owns it. Raises `OSError`.

    Opening a device can have side effects, and the job can swap the file. So pin it with O_PATH and check it.
    """
    handle = os.open(link, os.O_PATH)
    try:
        status = os.fstat(handle)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "it is not a regular file")
        if owner not in (None, status.st_uid):
            raise OSError(errno.EACCES, "another user owns it")
        return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)


def _resolve(root: str, path: str, handles: ExitStack) -> int:
    """Resolve links inside `root`. The kernel would resolve an absolute link in the agent's own files."""
    opened = [os.open(root, os.O_PATH)]
    handles.callback(os.close, opened[0])
    ahead = path.split("/")
    for _ in range(_MAX_STEPS):
        if not ahead:
            return opened[-1]
        name = ahead.pop(0)
        if name == "..":
            opened = opened[:-1] or opened
        elif name not in ("", "."):
            handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=opened[-1])
            handles.callback(os.close, handle)
            if stat.S_ISLNK(os.fstat(handle).st_mode):
                target = os.readlink("", dir_fd=handle)
                opened = opened[:1] if target.startswith("/") else opened
                ahead[:0] = target.split("/")
            else:
                opened.append(handle)
    raise OSError(0, "too many links")
