"""Checks what can be checked, listens, and stops on a signal."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from types import FrameType

import uvicorn

from opsagent.app import history
from opsagent.app.publishing import check_destinations
from opsagent.app.runtime import OpenSources, ServerRuntime, ShowReading
from opsagent.domain.events import Context
from opsagent.errors import OpsagentError, UsageError
from opsagent.server.address import listen, url_of
from opsagent.server.application import application
from opsagent.server.callers import RequestPool
from opsagent.server.guard import AccessGuard
from opsagent.server.journal import ServerLog
from opsagent.server.responder import AlertInvestigator
from opsagent.server.watch import AlertWorker
from opsagent.settings.schema import ServeSettings
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS
from opsagent.util.concurrency import Deadline, start, within
from opsagent.util.units import HOUR, Span

# For an answer or a message that is nearly through. Docker kills after ten.
_GRACE_SECONDS = 2
_MIN_SAFE_TOKEN_LENGTH = 16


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
