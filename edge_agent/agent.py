"""The agent's main loop: observe for a second, spool the batches, and keep sending them."""

import asyncio
import logging
import re
import time
from contextlib import aclosing, closing, suppress

from edge_agent.batching.batches import Batcher, Observation
from edge_agent.captures.orders.dispatcher import Dispatcher
from edge_agent.collector import Health
from edge_agent.observer import Observer
from edge_agent.settings import AgentSettings
from edge_agent.support.clock import NS_PER_S, GatewayClock, node_utc_offset_ns
from edge_agent.support.isolation import report, state_word
from edge_agent.transport.sender import Sender
from edge_agent.transport.spool import Spool

# How long a stopping agent waits for its last batches to be acknowledged. The rest stay in the spool.
_FLUSH_S = 2.0
# If a tick would be shorter than this, at start-up or after a stall, it lasts until the next second.
_MIN_TICK_NS = NS_PER_S // 4

_log = logging.getLogger(__name__)


class _ChangeLogger:
    """Logs when a job appears or leaves, and when a collector's health changes."""

    def __init__(self) -> None:
        self._health: dict[str, tuple[int, str]] = {}
        self._jobs: dict[str, str] = {}

    def log(self, observation: Observation) -> None:
        for health in observation.health:
            # Ignore numbers, so that a growing count is not logged again at each tick.
            state = (health.state, re.sub(r"\d[\d,]*", "", health.detail))
            if state != self._health.get(health.name, Health()):
                self._health[health.name] = state
                detail = f": {health.detail}" if health.detail else ""
                _log.info("%s is %s%s", health.name, state_word(health), detail)
        jobs = {rank.job.id: rank.job.name for rank in observation.tick.ranks}
        for job in jobs.keys() - self._jobs.keys():
            _log.info("watching job %s", jobs[job])
        for job in self._jobs.keys() - jobs.keys():
            _log.info("job %s has left this node", self._jobs[job])
        self._jobs = jobs


async def _until_next_second(clock: GatewayClock, stop: asyncio.Event) -> None:
    """Wait for the gateway's next whole second. The governors' windows start on the same seconds."""
    now_ns = time.monotonic_ns()
    wait_ns = _MIN_TICK_NS + -(now_ns + _MIN_TICK_NS + clock.read(now_ns).utc_offset_ns) % NS_PER_S
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_ns / NS_PER_S):
            await stop.wait()


async def run_agent(settings: AgentSettings, stop: asyncio.Event) -> None:
    """Watch this node until `stop` is set."""
    clock, batcher, changes = GatewayClock(), Batcher(settings.node), _ChangeLogger()
    with (
        closing(Spool(settings.data_dir, settings.spool_bytes)) as spool,
        closing(Observer(settings)) as observer,
    ):
        captures = Dispatcher(settings, clock, observer.discovery.profiling, observer.time_on_device)
        sender = Sender(settings.gateway, spool, clock, orders=captures)
        async with aclosing(captures), asyncio.TaskGroup() as tasks:
            sending = tasks.create_task(sender.run())
            while not stop.is_set():
                await _until_next_second(clock, stop)
                mapping = clock.read(time.monotonic_ns())
                seen = await asyncio.to_thread(observer.observe, mapping.utc_offset_ns - node_utc_offset_ns())
                captures.on_tick(seen)
                own = [report("spool", spool.health()), report("sender", sender.health())]
                own.append(report("captures", captures.health()))
                observation = seen._replace(health=[*seen.health, *own])
                changes.log(observation)
                for batch in batcher.batches(observation, mapping):
                    if not batch.HasField("job"):
                        batch.spool.CopyFrom(spool.depth())
                    spool.append(batch.SerializeToString())
                sender.wake()
            await sender.flush(_FLUSH_S)
            sending.cancel()
