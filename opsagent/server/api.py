"""The routes that start work."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool

from opsagent.app.runtime import ServerRuntime
from opsagent.domain.answer import Answer
from opsagent.domain.report import Report
from opsagent.server import questions
from opsagent.server.bodies import BodyReader, Shape, parsed
from opsagent.server.callers import RequestPool
from opsagent.server.journal import ServerLog
from opsagent.server.refusals import HttpError
from opsagent.server.shapes import Accepted, AskRequest, InvestigateRequest
from opsagent.server.watch import AlertWorker
from opsagent.sources.alerts import read_webhook
from opsagent.store.queue import MAX_WAITING, QueueResult
from opsagent.util.concurrency import Deadline

MAX_QUESTION_BYTES = 64 * 1024
MAX_WEBHOOK_BYTES = 2 * 1024 * 1024  # some 2,000 alerts
_WEBHOOK = {
    "type": "object",
    "description": "As Alertmanager or Grafana sends it.",
    "required": ["alerts"],
    "properties": {"groupKey": {"type": "string"}, "alerts": {"type": "array", "items": {}}},
}


def add_api(
    app: FastAPI, desk: ServerRuntime, journal: ServerLog, callers: RequestPool, watch: AlertWorker
) -> None:
    bodies, intake = BodyReader(), asyncio.Lock()

    async def answer(
        request: Request,
        shape: type[Shape],
        work: Callable[[ServerRuntime, ServerLog, Shape, Deadline], str],
    ) -> Response:
        async with bodies.read(request, MAX_QUESTION_BYTES, "Ask a shorter question.") as body:
            asked = parsed(body, shape)
        text = await callers.serve(request, partial(work, desk, journal, asked))
        return Response(text, media_type="application/json")

    @app.post(
        "/api/ops/investigate",
        response_model=Report,
        openapi_extra=_taking(InvestigateRequest.model_json_schema()),
    )
    async def investigate(request: Request) -> Response:
        """The report, as `opsagent investigate --format json` prints it."""
        return await answer(request, InvestigateRequest, questions.answer_investigation)

    @app.post(
        "/api/ops/ask", response_model=Answer, openapi_extra=_taking(AskRequest.model_json_schema())
    )
    async def ask(request: Request) -> Response:
        """The answer, as `opsagent ask --format json` prints it."""
        return await answer(request, AskRequest, questions.answer_question)

    @app.post("/api/ops/alertmanager", status_code=202, openapi_extra=_taking(_WEBHOOK))
    async def alertmanager(request: Request) -> Accepted:
        """Stores the alerts, and investigates each new episode in the background."""
        fix = "Set max_alerts in the receiver's webhook settings."
        try:
            async with bodies.read(request, MAX_WEBHOOK_BYTES, fix) as body, intake:
                return await run_in_threadpool(take, body)
        except HttpError as refusal:
            # Alertmanager retries only a 5xx. After a 429 it waits for its next group_interval,
            # and never sends an alert that has ended by then.
            sender = request.headers.get("user-agent", "")
            if refusal.status == 429 and sender.startswith("Alertmanager/"):
                refusal.status = 503
            raise

    def take(body: bytes) -> Accepted:
        taken = watch.take(read_webhook(body, "the body", desk.mask))
        journal.notifications.labels(taken.value).inc()
        if taken is QueueResult.REFUSED:
            problem = f"{MAX_WAITING} groups of alerts are waiting."
            raise HttpError(429, problem, "Send it again soon.")
        return Accepted.model_validate({"status": taken.value})


def _taking(schema: dict[str, Any]) -> dict[str, Any]:
    """The routes read their own bodies, as FastAPI would read one of any size."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
