"""Shows the agent what a JAX process gave to `jax.distributed.initialize`. Nothing outside it knows that.

The agent needs this before it accepts the process as a rank, so it cannot go in a report. It is the name of
an empty file in memory, which `edge_agent/discovery/jax.py` reads in /proc/PID/fd.
"""

from __future__ import annotations

import os
import sys
from contextlib import suppress


class JaxPlace:
    """Only the probe's thread calls `update`."""

    def __init__(self) -> None:
        self._descriptor: int | None = None

    def update(self) -> None:
        state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
        # JAX makes its client last, so the other fields are set by then.
        if self._descriptor is None and state is not None and getattr(state, "client", None) is not None:
            with suppress(Exception):
                place = f"{state.process_id:d} {state.num_processes:d} {state.coordinator_address}"
                self._descriptor = os.memfd_create(f"rankwatch-jax {place}")

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)
