"""`/api/v1/device-timing`: timing a running job's collectives on its GPUs."""

from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import APIRouter, Request

from rankwatch._internal.model.device_timing import LONGEST_S, window_seconds
from sinks.store.history import History
from web_console.captures.bodies import documented, read_json
from web_console.captures.device_timing import DeviceTiming, DeviceTimingOutcome
from web_console.http_base.access import caller_name
from web_console.http_base.errors import ConflictError, NotFoundError


@dataclass
class DeviceTimingRequest:
    """`job` is a name or an id. By default the window lasts 30 steps, and at least 30 s."""

    job: Annotated[str, msgspec.Meta(min_length=1)]
    seconds: Annotated[int, msgspec.Meta(ge=1, le=LONGEST_S)] | None = None


def device_timing_router(timing: DeviceTiming, history: History) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["captures"])

    @router.post("/device-timing", openapi_extra=documented(DeviceTimingRequest))
    async def time_on_device(request: Request) -> DeviceTimingOutcome:
        """Make a job's ranks time their NCCL operations on the GPU. The answer comes once they start."""
        body = await read_json(request, DeviceTimingRequest)
        found = history.jobs(2, job=body.job, running=True)
        if not found:
            raise NotFoundError(f"No running job is called {body.job[:200]!r}. `rankwatch top` lists them.")
        if len(found) > 1:
            raise ConflictError(f"Several running jobs are called {body.job[:200]!r}: give the id of one.")
        job = found[0].job
        return await timing.order(job, body.seconds or window_seconds(job.step_time_s), caller_name(request))

    return router
