"""Serves the console: the same HTML shell for every page's URL, and the scripts and styles that it loads."""

import hashlib
from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter, HTTPException, Request, Response

from rankwatch._internal import assets as shared_assets

_PAGES = ("jobs", "anomalies", "captures", "nodes")
_LISTS = ("", "anomalies", "captures", "services", "nodes", "silences")
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# Forbids inline scripts and styles, anything from another origin, and parsing a string as HTML.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'self'; form-action 'none'; frame-ancestors 'self'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


def pages_router() -> APIRouter:
    router, folder = APIRouter(include_in_schema=False), Path(__file__).parent
    shell = folder.joinpath("shell.html").read_text(encoding="utf-8")
    # Only the files listed here are served, so no request can reach another file.
    assets = {
        prefix + file.relative_to(root).as_posix(): file
        for prefix, root in (("", folder / "assets"), ("shared/", Path(shared_assets.__file__).parent))
        for file in root.rglob("*")
        if file.suffix in _MEDIA_TYPES
    }

    async def page(request: Request) -> Response:
        # All URLs are relative to this root, so that a proxy can serve the console under a prefix.
        root = "../" * (request.scope["raw_path"].partition(b"?")[0].count(b"/") - 1) or "./"
        headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
        return Response(shell.replace("{root}", root), headers=headers, media_type="text/html")

    for path in (*_LISTS, *(f"{name}/{{subject:path}}" for name in _PAGES)):
        router.add_api_route(f"/{path}", page, methods=["GET", "HEAD"])

    @router.get("/assets/{name:path}")
    async def asset(name: str, request: Request) -> Response:
        if name not in assets:
            raise HTTPException(HTTPStatus.NOT_FOUND)
        content = assets[name].read_bytes()
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"', "Cache-Control": "no-cache"}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=HTTPStatus.NOT_MODIFIED, headers=headers)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[assets[name].suffix])

    return router
