"""Builds the HTTP application, and starts and stops it."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from opsagent.app import history
from opsagent.app.publishing import check_destinations
from opsagent.app.runtime import OpenSources, ServerRuntime
from opsagent.domain.events import Context
from opsagent.errors import OpsagentError, UsageError, install_command, is_installed
from opsagent.server.alert_worker import AlertInvestigator, AlertWorker
from opsagent.server.middleware import AccessGuard, HttpError, Middleware, ServerLog, listen, url_of
from opsagent.server.routes import (
    MAX_QUESTION_BYTES,
    Health,
    Problem,
    RequestPool,
    add_api,
    add_pages,
)
from opsagent.settings.schema import ServeSettings
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS
from opsagent.util.concurrency import Deadline, run_with_deadline, start_thread
from opsagent.util.units import HOUR, Span
from opsagent.version import __version__

if TYPE_CHECKING:
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

_ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Problem, "description": "Refused. A 429 has Retry-After."},
    "5XX": {"model": Problem, "description": "Failed. A 503 has Retry-After."},
}
_METRICS = "text/plain; version=0.0.4; charset=utf-8"

# On stopping, work that is nearly done gets this long. Docker kills a process after ten seconds.
_GRACE_SECONDS = 2
_MIN_SAFE_TOKEN_LENGTH = 16
_MAX_MCP_SESSIONS = 1000


def build_application(
    runtime: ServerRuntime,
    guard: AccessGuard,
    log: ServerLog,
    pool: RequestPool,
    alert_worker: AlertWorker,
) -> FastAPI:
    mcp = _mcp_sessions(runtime) if is_installed("mcp") else None
    app = FastAPI(
        lifespan=(lambda app: mcp.run()) if mcp else None,
        title="opsagent",
        version=__version__,
        docs_url=None,  # both pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        responses=_ERRORS,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: _no_route},
    )
    app.add_middleware(Middleware, guard=guard, log=log, mask=runtime.mask)
    add_api(app, runtime, log, pool, alert_worker)
    add_pages(app, runtime, alert_worker.database)
    app.router.routes.append(Route("/mcp", _AsgiApp(mcp.handle_request if mcp else _no_mcp)))
    log.callers.set_function(pool.count)

    @app.get("/healthz", openapi_extra={"security": []})
    async def health() -> Health:
        """Says that the server is up. It needs no token, and asks no source."""
        return Health(status="ok")

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """The server's own metrics, for Prometheus."""
        return Response(generate_latest(log.registry), media_type=_METRICS)

    schema = app.openapi()
    if guard.token:
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return app


def _mcp_sessions(runtime: ServerRuntime) -> "StreamableHTTPSessionManager":
    """Return MCP's HTTP transport. The middleware checks its token, Host and Origin."""
    from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

    from opsagent.mcp.server import build_server

    return StreamableHTTPSessionManager(
        build_server(runtime),
        max_request_body_size=MAX_QUESTION_BYTES,
        max_sessions=_MAX_MCP_SESSIONS,
    )


@dataclass(frozen=True, slots=True)
class _AsgiApp:
    """Starlette would call a bare function with a request, and only for GET."""

    handle: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.handle(scope, receive, send)


async def _no_mcp(scope: Scope, receive: Receive, send: Send) -> NoReturn:
    fix = f"Install it, and start the server again: {install_command('mcp')}"
    raise HttpError(404, "MCP needs the mcp extra, which is not installed.", fix)


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    problem = f"This route takes no {request.method}." if error.status_code == 405 else None
    raise HttpError(
        error.status_code,
        problem or "There is no such route.",
        "/openapi.json lists the routes.",
        dict(error.headers or {}),
    )


def run(runtime: ServerRuntime, host: str, port: int, publish: Sequence[str]) -> None:
    """Check the settings, and serve until a signal stops the server."""
    settings = runtime.settings.table("server", ServeSettings)
    if token := settings.read_token():
        runtime.add_secret(token)
    destinations = list(dict.fromkeys(publish or settings.publish))
    log, pool = ServerLog(runtime.mask), RequestPool()
    with closing(listen(host, port, bool(token))) as listener:
        if token and len(token) < _MIN_SAFE_TOKEN_LENGTH:
            log.say("Warning: the token is short enough to guess. Try `openssl rand -hex 32`.")
        check_destinations(runtime, destinations)
        opened = runtime.require_sources()
        _check_agents(runtime, opened, log)
        database = history.database(runtime.simulated)
        investigator = AlertInvestigator(runtime, database, log, destinations, settings.public_url)
        alert_worker = AlertWorker(database, runtime.context_name, log, investigator.handle)
        app = build_application(runtime, AccessGuard(host, token), log, pool, alert_worker)

        def on_started() -> None:
            sending = f" Alerts' reports go to {', '.join(destinations)}." * bool(destinations)
            log.say(
                f"Listening on {url_of(listener)} ({'with' if token else 'no'} token).{sending}"
            )
            alert_worker.start()
            if opened.live:
                start_thread(partial(_try_sources, runtime, opened, log), "sources")

        logging.getLogger().addHandler(log)
        # The command line rarely collects garbage. Here that would keep old runs' sockets open.
        gc.freeze()
        gc.set_threshold(2000)
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_graceful_shutdown=_GRACE_SECONDS + 1,
        )
        try:
            _UvicornServer(config, on_started, pool.close).run([listener])
        finally:
            alert_worker.stop(_GRACE_SECONDS)
    log.say("Stopped.")


def _check_agents(runtime: ServerRuntime, opened: OpenSources, log: ServerLog) -> None:
    registry = runtime.registry(opened)
    if not registry.available:
        why = [gap.text for gap in (*opened.sources.notes, *registry.gaps)]
        raise UsageError(" ".join(["No agent can run.", *why]), "See `opsagent agents`.")
    for gap in (*opened.sources.notes, *(gap for gap in registry.gaps if gap.broken_plugin)):
        log.say(f"Warning: {gap.text}")


def _try_sources(runtime: ServerRuntime, opened: OpenSources, log: ServerLog) -> None:
    """Warn about each source that does not answer. Alerts must still be accepted meanwhile."""
    for source in opened.sources.all:
        context = Context("start", Deadline(MAX_SCOPING_SECONDS), mask=runtime.mask)
        listing = partial(source.services, Span(opened.now - HOUR, opened.now), context)
        try:
            run_with_deadline(context.deadline, listing)
        except OpsagentError as error:
            log.say(f"Warning: {source.name} did not list its services. {error}")


class _UvicornServer(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        on_started: Callable[[], None],
        on_grace_over: Callable[[], None],
    ) -> None:
        super().__init__(config)
        self._on_started, self._on_grace_over = on_started, on_grace_over

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_started()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._on_grace_over)
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ask the server to stop. uvicorn would raise the signal again before jobs are requeued."""
        self.should_exit = True
