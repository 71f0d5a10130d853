"""`/api/v1/services`, `/api/v1/requests` and `/api/v1/spans`."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from web_console.http_base.errors import NotFoundError
from web_console.http_base.paging import Paging
from web_console.model_servers.models import RequestWaterfall, ServiceDetail, Services
from web_console.model_servers.recent import FILE_NAME, RecentRequests
from web_console.model_servers.views import DEFAULT_MINUTES, ServiceViews

Minutes = Annotated[int, Query(ge=1, le=24 * 60, description="How far back the figures reach.")]


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"No service named {name!r} has sent anything in the last day.")


def services_router(views: ServiceViews, recent: RecentRequests) -> APIRouter:
    router = APIRouter(prefix="/api/v1", tags=["services"])

    @router.get("/services")
    async def list_services(
        page: Paging,
        minutes: Minutes = DEFAULT_MINUTES,
        q: Annotated[str, Query(description="A part of the name.")] = "",
    ) -> Services:
        """The model servers that send OpenTelemetry, by name, each with its stages and findings."""
        names = page.of([name for name in views.names() if q.casefold() in name.casefold()])
        found = [await views.summary(name, minutes) for name in names]
        return Services(services=[service for service in found if service])

    @router.get("/services/{name:path}")
    async def get_service(name: str, minutes: Minutes = DEFAULT_MINUTES) -> ServiceDetail:
        """One service, with its figures over time, its slowest requests and its own metrics."""
        if not (detail := await views.detail(name, minutes)):
            raise _unknown(name)
        return detail

    @router.get("/requests/{trace_id}")
    async def get_request(trace_id: Annotated[str, Path(pattern="^[0-9a-fA-F]{32}$")]) -> RequestWaterfall:
        """The waterfall of a slow request, across services."""
        if not (waterfall := views.waterfall(bytes.fromhex(trace_id))):
            raise NotFoundError("Only the slowest requests are kept, and for a day.")
        return waterfall

    @router.get("/spans", response_class=Response)
    async def export_spans(service: str, seconds: Annotated[float, Query(gt=0, le=300)] = 60) -> Response:
        """A service's recent requests as OTLP JSON, which `rankwatch analyze` and `diff` read."""
        if service not in views.names():
            raise _unknown(service)
        headers = {"Content-Disposition": f'attachment; filename="{FILE_NAME}"'}
        content = await recent.of_service(service, seconds)
        return Response(content, headers=headers, media_type="application/json")

    return router
