"""What every request passes through: the guard, and the answer to any error."""

from collections.abc import Callable

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from opsagent.render.html import CONTENT_SECURITY_POLICY
from opsagent.server.guard import AccessGuard
from opsagent.server.journal import ServerLog, described
from opsagent.server.refusals import refusal_for
from opsagent.util.text import one_line

_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}
_HUNG_UP = 499  # as nginx counts them


class Middleware:
    def __init__(
        self, app: ASGIApp, guard: AccessGuard, journal: ServerLog, mask: Callable[[str], str]
    ) -> None:
        self._app, self._guard, self._journal, self._mask = app, guard, journal, mask

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "HEAD":  # as some health checks ask; uvicorn leaves out the body
            scope = {**scope, "method": "GET"}
        request, status = Request(scope), _HUNG_UP
        asked = one_line(f"{request.method} {scope['path']}", 100)

        async def marking(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            self._guard.check(request.method, scope["path"], request.headers)
            await self._app(scope, receive, marking)
        except ClientDisconnect:
            self._journal.say(f"{asked}: the caller hung up.")
        except Exception as error:  # noqa: BLE001 - the last resort
            refusal = refusal_for(error)
            # A browser's first request has no password, and it asks for an icon too.
            if request.method != "GET" or refusal.status >= 500:
                self._journal.say(f"{asked}: {refusal.status}. {described(error)}", error)
            body = {"problem": self._mask(refusal.problem), "fix": self._mask(refusal.fix)}
            await JSONResponse(body, refusal.status, refusal.headers)(scope, receive, marking)
        route = getattr(scope.get("route"), "path", "other")
        self._journal.requests.labels(route, status).inc()
