import httpx
import pytest
from prometheus_client import CollectorRegistry

from sinks.store.history import open_history
from web_console.api.routes import api_router
from web_console.http_base.service_routes import new_app


@pytest.fixture
def history(tmp_path):
    with open_history(tmp_path) as history:
        yield history


@pytest.fixture
def app(history):
    app = new_app(CollectorRegistry(), [], [])
    app.include_router(api_router(history))
    return app


@pytest.fixture
def client(app):
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://console")
