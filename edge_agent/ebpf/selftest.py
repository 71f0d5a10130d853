"""A uprobe on a function of this process, to test that uprobes work and to measure a hit's cost."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from edge_agent.ebpf import events, kernel
from edge_agent.ebpf.plan import Field, Site
from edge_agent.ebpf.toolchain import Programs

_RING_BYTES = 1 << 20


def _place_of(address: int) -> tuple[str, int]:
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        for line in maps:
            addresses, _, offset, _, _, *path = line.rstrip("\n").split(maxsplit=5)
            start, end = (int(edge, 16) for edge in addresses.split("-"))
            if start <= address < end and path:
                return path[0], address - start + int(offset, 16)
    raise FileNotFoundError(0, "the function lies in no file")


@contextmanager
def trial_uprobe(programs: Programs, site: Site, function: object) -> Iterator[Callable[[], int]]:
    """Attach a site's program to a ctypes function. Yields a function that counts new hits."""
    path, file_offset = _place_of(ctypes.cast(function, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]
    with ExitStack() as resources:

        def held(descriptor: int) -> int:
            resources.callback(os.close, descriptor)
            return descriptor

        ring = resources.enter_context(closing(kernel.RingBuffer(_RING_BYTES, events.EVENT_BYTES)))
        # Every field is on, so that the program does all the reading that it would do in a job.
        layout = held(kernel.ArrayMap([0, *(8 for _ in Field)]).descriptor)
        maps = {programs.layouts: layout, programs.events: ring.descriptor}
        program = held(programs.attach_method.load(programs.instructions[site], maps))
        library = held(os.open(path, os.O_RDONLY))
        held(programs.attach_method.attach(program, library, file_offset, os.getpid()))
        yield lambda: sum(1 for _ in events.decode(ring.take()))
