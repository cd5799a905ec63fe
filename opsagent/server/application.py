"""Puts the routes together behind the door."""

from typing import Any, NoReturn

from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from opsagent.app.runtime import ServerRuntime
from opsagent.server.api import add_api
from opsagent.server.callers import RequestPool
from opsagent.server.door import Middleware
from opsagent.server.guard import AccessGuard
from opsagent.server.journal import ServerLog
from opsagent.server.pages import add_pages
from opsagent.server.refusals import HttpError
from opsagent.server.shapes import Health, Problem
from opsagent.server.watch import AlertWorker
from opsagent.version import __version__

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "Refused. A 429 has Retry-After."},
    "5XX": {"model": Problem, "description": "Failed. A 503 has Retry-After."},
}
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


def application(
    desk: ServerRuntime,
    guard: AccessGuard,
    journal: ServerLog,
    callers: RequestPool,
    watch: AlertWorker,
) -> FastAPI:
    app = FastAPI(
        title="opsagent",
        version=__version__,
        docs_url=None,  # both pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses=_ERRORS,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _no_route},
    )
    app.add_middleware(Middleware, guard=guard, journal=journal, mask=desk.mask)
    add_api(app, desk, journal, callers, watch)
    add_pages(app, desk, watch.database)
    journal.callers.set_function(callers.count)

    @app.get("/healthz", openapi_extra={"security": []})
    async def health() -> Health:
        """Needs no token, and asks no source."""
        return Health(status="ok")

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """The server's own, for Prometheus."""
        return Response(generate_latest(journal.registry), media_type=_METRICS)

    schema = app.openapi()
    if guard.token:
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return app


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    problem = f"This route takes no {request.method}." if error.status_code == 405 else None
    raise HttpError(
        error.status_code,
        problem or "There is no such route.",
        "/openapi.json lists the routes.",
        dict(error.headers or {}),
    )
