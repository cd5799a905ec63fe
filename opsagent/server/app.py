"""Builds the HTTP application, and starts and stops it."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from opsagent.app import history
from opsagent.app.publishing import check_destinations
from opsagent.app.runtime import OpenSources, ServerRuntime, ShowReading
from opsagent.domain.events import Context
from opsagent.errors import OpsagentError, UsageError
from opsagent.server.alert_worker import AlertInvestigator, AlertWorker
from opsagent.server.middleware import AccessGuard, HttpError, Middleware, ServerLog, listen, url_of
from opsagent.server.routes import Health, Problem, RequestPool, add_api, add_pages
from opsagent.settings.schema import ServeSettings
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS
from opsagent.util.concurrency import Deadline, start, within
from opsagent.util.units import HOUR, Span
from opsagent.version import __version__

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "Refused. A 429 has Retry-After."},
    "5XX": {"model": Problem, "description": "Failed. A 503 has Retry-After."},
}
_METRICS = "text/plain; version=0.0.4; charset=utf-8"

# For an answer or a message that is nearly through. Docker kills after ten.
_GRACE_SECONDS = 2
_MIN_SAFE_TOKEN_LENGTH = 16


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


def run(
    desk: ServerRuntime, host: str, port: int, publish: Sequence[str], showing: ShowReading
) -> None:
    settings = desk.settings.table("server", ServeSettings)
    if token := settings.read_token():
        desk.hide(token)
    destinations = list(dict.fromkeys(publish or settings.publish))
    journal, callers = ServerLog(desk.mask), RequestPool()
    with closing(listen(host, port, bool(token))) as listener:
        if token and len(token) < _MIN_SAFE_TOKEN_LENGTH:
            journal.say("Warning: the token is short enough to guess. Try `openssl rand -hex 32`.")
        check_destinations(desk, destinations)
        opened = desk.open_some(showing)
        _check_agents(desk, opened, journal)
        database = history.database(desk.simulated)
        responder = AlertInvestigator(desk, database, journal, destinations, settings.public_url)
        watch = AlertWorker(database, history.context_of(desk), journal, responder.respond)
        app = application(desk, AccessGuard(host, token), journal, callers, watch)

        def begin() -> None:
            sending = f" Alerts' reports go to {', '.join(destinations)}." * bool(destinations)
            journal.say(
                f"Listening on {url_of(listener)} ({'with' if token else 'no'} token).{sending}"
            )
            watch.start()
            if opened.live:
                start(partial(_try_sources, desk, opened, journal), "sources")

        logging.getLogger().addHandler(journal)
        # The command's rare collections suit one run. Here they would keep old runs' sockets open.
        gc.freeze()
        gc.set_threshold(2000)
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE_SECONDS + 1,
        )
        try:
            _UvicornServer(config, begin, callers.close).run([listener])
        finally:
            watch.stop(_GRACE_SECONDS)
    journal.say("Stopped.")


def _check_agents(desk: ServerRuntime, opened: OpenSources, journal: ServerLog) -> None:
    registry = desk.registry(opened)
    if not registry.available:
        why = [gap.text for gap in (*opened.sources.notes, *registry.gaps)]
        raise UsageError(" ".join(["No agent can run.", *why]), "See `opsagent agents`.")
    for gap in (*opened.sources.notes, *(one for one in registry.gaps if one.broken_plugin)):
        journal.say(f"Warning: {gap.text}")


def _try_sources(desk: ServerRuntime, opened: OpenSources, journal: ServerLog) -> None:
    """Only warns: alerts must be taken in while a source is down."""
    for source in opened.sources.all:
        context = Context("start", Deadline(MAX_SCOPING_SECONDS), mask=desk.mask)
        listing = partial(source.services, Span(opened.now - HOUR, opened.now), context)
        try:
            within(context.deadline, listing)
        except OpsagentError as error:
            journal.say(f"Warning: {source.name} did not list its services. {error}")


class _UvicornServer(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, begin: Callable[[], None], dismiss: Callable[[], None]
    ) -> None:
        super().__init__(config)
        self._begin, self._dismiss = begin, dismiss

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._begin()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._dismiss)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again, before the alerts are put back."""
        self.should_exit = True
