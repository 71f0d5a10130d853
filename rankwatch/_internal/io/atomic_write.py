"""Writes a file atomically, even in a folder that other users can write to."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(folder: Path, subfolder: str, name: str, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a hidden file, which is renamed to `name` if the block succeeds. Raises `OSError`.

    Root captures other users' jobs, so no symlink below `folder` is followed, even one created meanwhile.
    """
    place = folder / subfolder
    if subfolder:
        if place.is_symlink():
            raise OSError(errno.ELOOP, f"{subfolder} is a link")
        place.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as held:
        at, draft, final = None, place / f".{name}", place / name
        # A client may run on Windows, which cannot hold a folder open.
        if os.open in os.supports_dir_fd:
            at = os.open(place, os.O_RDONLY | os.O_DIRECTORY | (os.O_NOFOLLOW if subfolder else 0))
            held.callback(os.close, at)
            draft, final = Path(draft.name), Path(name)

        def remove_draft() -> None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=at)

        remove_draft()
        held.callback(remove_draft)
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode, dir_fd=at)) as file:
            yield file
        os.replace(draft, final, src_dir_fd=at, dst_dir_fd=at)
