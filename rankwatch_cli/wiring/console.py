"""Sets up the history, the API that serves it, and the pages."""

import asyncio
import contextlib
import fcntl
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from rankwatch.errors import RankwatchError
from rankwatch_cli.options.groups import option
from rankwatch_cli.service import Service
from rankwatch_cli.wiring.kafka import Cluster
from sinks.base import Fanout, Sink
from sinks.delivery.retry import FollowerMeters
from sinks.kafka.results import follow
from sinks.store.history import History, open_history
from sinks.store.series import DEFAULT_MAX_BYTES
from web_console.api.routes import api_router
from web_console.pages.routes import pages_router

# The series of a large fleet grow by some megabytes in this time.
_PRUNE_INTERVAL_S = 60


@dataclass(frozen=True)
class ConsoleOptions:
    series_mb: Annotated[
        int, option("Disk for the last day's figures of ranks and devices. The oldest go first.", min=1)
    ] = DEFAULT_MAX_BYTES // 10**6


def add_console(service: Service, data_dir: Path, options: ConsoleOptions) -> History:
    """Serve the API and the pages from the data folder's history. The caller must feed the history."""
    history = service.parts.enter_context(open_history(data_dir, options.series_mb * 10**6))
    lock = service.parts.enter_context((data_dir / "history.lock").open("w"))
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise RankwatchError(f"Another rankwatch is using {data_dir}. Choose another --data-dir.") from error
    service.app.include_router(api_router(history))
    service.app.include_router(pages_router())

    async def prune() -> None:
        while True:
            with contextlib.suppress(OSError):
                history.prune()
            with contextlib.suppress(OSError):
                while history.series.prune_some():  # noqa: ASYNC110
                    await asyncio.sleep(0)
            await asyncio.sleep(_PRUNE_INTERVAL_S)

    service.spawn(prune())
    return history


def feed_console(service: Service, history: History, cluster: Cluster, *others: Sink) -> None:
    """Feed the history, and other sinks, from the result topics. A new history reads from their beginning."""
    group, meters = f"rankwatch-console-{history.id}", FollowerMeters(service.registry, "console")
    service.spawn(follow(cluster.brokers, group, Fanout([history, *others]), meters))
