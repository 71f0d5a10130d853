"""What every long-running command shares: logging, HTTP, background tasks and a clean shutdown."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import resource
import signal
import ssl
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from http import HTTPStatus
from typing import Any

import uvicorn
from prometheus_client import CollectorRegistry, ProcessCollector, disable_created_metrics
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from rankwatch._internal.addresses import address_of
from rankwatch._internal.security.guard import Guard
from rankwatch._internal.security.tls import KeyPair, server_context
from rankwatch.errors import RankwatchError
from rankwatch_cli.output.terminal import plain
from rankwatch_cli.stack.targets import registered_as_target
from web_console.http_base.access import Access
from web_console.http_base.errors import error_response
from web_console.http_base.service_routes import Check, new_app

# An outage fails the same way every second. Metrics count each case; the log need not.
_REPEAT_AFTER_S = 60.0
# How soon a renewed certificate is served on HTTP.
_RENEW_INTERVAL_S = 5.0
# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class _RateLimitFilter(logging.Filter):
    """Lets each kind of warning through once a minute."""

    def __init__(self) -> None:
        super().__init__()
        self._shown_s: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        origin, now_s = (record.pathname, record.lineno), time.monotonic()
        if now_s < self._shown_s.get(origin, -_REPEAT_AFTER_S) + _REPEAT_AFTER_S:
            return False
        self._shown_s[origin] = now_s
        record.msg, record.args = plain(record.getMessage()), None
        return True


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the service."""
        yield


class Service:
    """The parts of one process. They are stopped in the reverse order of their start."""

    def __init__(self, name: str, http: str, guard: Guard, parts: contextlib.AsyncExitStack) -> None:
        self.name = name
        self.guard = guard
        self.parts = parts
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.liveness: list[Check] = []
        self._assembled = False
        self.readiness: list[Check] = []
        # Text in Prometheus's format, from parts that have too many series for its library.
        self.expositions: list[Callable[[], bytes]] = []
        self.app = new_app(self.registry, self.liveness, self.readiness, self.expositions)
        self._listener = parts.enter_context(guard.listen(http, "--http"))
        self.url = f"{'https' if guard.identity else 'http'}://{address_of(self._listener)}"
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def say(self, message: str) -> None:
        print(f"rankwatch {self.name}: {plain(message)}", file=sys.stderr, flush=True)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a task until the service ends. If the task fails, the service fails."""
        task = asyncio.create_task(work)
        task.add_done_callback(self._note_failure)
        self.parts.push_async_callback(asyncio.wait, [task])
        self.parts.callback(task.cancel)

    def _note_failure(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        # FastAPI accepts no handler or middleware after its first request, and clients would not retry a 404.
        if self._assembled:
            await self.app(scope, receive, send)
        elif scope["path"] == "/healthz":
            await PlainTextResponse("ok\n")(scope, receive, send)
        else:
            response = error_response(HTTPStatus.SERVICE_UNAVAILABLE, "The service is starting.")
            await response(scope, receive, send)

    async def _renew_certificate(self, context: ssl.SSLContext, identity: KeyPair) -> None:
        while True:
            await asyncio.sleep(_RENEW_INTERVAL_S)
            # A half-replaced certificate and key would break the live context, so test them on a new one.
            with contextlib.suppress(RankwatchError):
                server_context(identity)
                identity.load_into(context)

    async def serve(self, assemble: Callable[["Service"], Awaitable[None]]) -> None:
        """Put the parts together, and serve HTTP until cancelled or until a part fails."""
        address = address_of(self._listener)
        config = uvicorn.Config(
            Access(self._handle_request, self.guard),
            log_config=None,
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=2,
            # Otherwise any local user could claim another's address, and so their rights.
            proxy_headers=False,
        )
        config.load()
        if self.guard.identity:
            config.ssl = server_context(self.guard.identity)
            self.spawn(self._renew_certificate(config.ssl, self.guard.identity))
        server = _HttpServer(config)
        serving = asyncio.create_task(server.serve([self._listener]))
        serving.add_done_callback(self._note_failure)
        try:
            # This may wait long for Kafka. HTTP is already served, so liveness checks pass meanwhile.
            await assemble(self)
            self._assembled = True
            with registered_as_target(self.name, address):
                self.say(f"serving {self.url}")
                await self._failure
        finally:
            server.should_exit = True
            await asyncio.wait([serving])


def _report_thread_failure(failure: threading.ExceptHookArgs) -> None:
    # Faust's consumer thread ends this way when it is stopped while Kafka is down.
    if failure.exc_type is not asyncio.CancelledError:
        threading.__excepthook__(failure)


def _keep_freed_memory() -> None:
    """Make glibc keep freed memory. Otherwise each envelope and evaluation causes new page faults."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def run_service(name: str, http: str, guard: Guard, assemble: Callable[[Service], Awaitable[None]]) -> None:
    """Put a service together and run it until SIGINT or SIGTERM."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    handler = logging.StreamHandler()
    handler.addFilter(_RateLimitFilter())
    logging.basicConfig(format=f"%(asctime)s rankwatch {name}: %(message)s", handlers=[handler])
    # These log every retry. The failures that matter reach our own code as errors.
    for library in ("aiokafka", "faust", "mode"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    threading.excepthook = _report_thread_failure
    # A gateway has a socket for each agent, and systemd and containerd start it with room for 1,024.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # A busy service makes many thousands of short-lived futures a second, and the default collects every 700.
    gc.set_threshold(20_000, 20, 20)
    _keep_freed_memory()

    async def serve(parts: contextlib.AsyncExitStack) -> None:
        await Service(name, http, guard, parts).serve(assemble)

    async def main() -> None:
        async with contextlib.AsyncExitStack() as parts:
            serving = asyncio.create_task(serve(parts))
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
            with contextlib.suppress(asyncio.CancelledError):
                await serving

    asyncio.run(main())
