"""The routes that every service has: `/metrics`, `/healthz` and `/readyz`."""

from collections.abc import Callable, Sequence
from http import HTTPStatus
from importlib import metadata

from fastapi import FastAPI, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from web_console.http_base.errors import RESPONSES, handle_errors

# Returns what is wrong, or None. Each health request calls it on the event loop, so it must not block.
Check = Callable[[], str | None]


def new_app(
    registry: CollectorRegistry,
    liveness: Sequence[Check],
    readiness: Sequence[Check],
    expositions: Sequence[Callable[[], bytes]] = (),
) -> FastAPI:
    """Return an app with these routes. They run on the event loop, so they need no locks."""
    # FastAPI's documentation pages are turned off, because they load scripts from the internet.
    version = metadata.version("rankwatch")
    app = FastAPI(title="rankwatch", version=version, docs_url=None, redoc_url=None, responses=RESPONSES)
    handle_errors(app)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics in Prometheus's text format."""
        parts = [generate_latest(registry), *(render() for render in expositions)]
        return Response(b"".join(parts), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/healthz", response_class=PlainTextResponse)
    async def liveness_probe() -> Response:
        """503 when the process should be restarted."""
        return _check_response(liveness)

    @app.get("/readyz", response_class=PlainTextResponse)
    async def readiness_probe() -> Response:
        """503, with the reason, while the service cannot do its work."""
        return _check_response([*liveness, *readiness])

    return app


def _check_response(checks: Sequence[Check]) -> Response:
    problems = dict.fromkeys(problem for check in checks if (problem := check()))
    status = HTTPStatus.SERVICE_UNAVAILABLE if problems else HTTPStatus.OK
    return PlainTextResponse("\n".join(problems or ["ok"]) + "\n", status)
