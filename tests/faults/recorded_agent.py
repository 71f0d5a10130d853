"""An agent whose batches are recorded, with the real spool and sender: `python -m … FOLDER GATEWAY SPEED`.

It makes each batch of FOLDER/batches once the file `until` allows its event time, at most SPEED seconds of
them a second. After a kill it goes on from the file `made`, and so repeats a few.
"""

import asyncio
import pickle
import sys
import time
from pathlib import Path

from edge_agent.support.clock import GatewayClock
from edge_agent.transport.sender import Sender
from edge_agent.transport.spool import Spool
from rankwatch._internal.net.grpc_channel import Endpoint
from rankwatch._internal.security.credentials import Credentials

TICK_S = 0.1


def write(path, text):
    draft = path.with_suffix(".new")
    draft.write_text(str(text))
    draft.replace(path)


async def play(folder, gateway, speed):
    batches = pickle.loads((folder / "batches").read_bytes())
    spool = Spool(folder, 1 << 30)
    sender = Sender(Endpoint.parse(gateway, Credentials()), spool, GatewayClock())
    made = int((folder / "made").read_text().split()[0])
    reached_ns, before_ns = batches[max(made - 1, 0)][0], time.time_ns()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(sender.run())
        while True:
            now_ns = time.time_ns()
            allowed_ns = min(now_ns, int((folder / "until").read_text()))
            reached_ns, before_ns = min(allowed_ns, reached_ns + round((now_ns - before_ns) * speed)), now_ns
            while made < len(batches) and batches[made][0] <= reached_ns:
                spool.append(batches[made][1])
                made += 1
            sender.wake()
            write(folder / "made", f"{made} {len(spool)} {reached_ns}")
            await asyncio.sleep(TICK_S)


if __name__ == "__main__":
    asyncio.run(play(Path(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
