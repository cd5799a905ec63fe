"""The routes of the HTTP API and of the stored reports."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from sqlite3 import Connection
from typing import Annotated, Any, Literal, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect

from opsagent.app import conversation, investigation
from opsagent.app.runtime import Runtime, ServerRuntime
from opsagent.domain.answer import Answer, Outcome
from opsagent.domain.model import Model
from opsagent.domain.report import Report
from opsagent.render.html import as_html, index_html
from opsagent.render.shared import answer_json, as_json
from opsagent.render.tables import SCHEMA_VERSION, listed_entry
from opsagent.server.alert_worker import AlertWorker
from opsagent.server.middleware import HttpError, ServerLog
from opsagent.sources.alerts import read_webhook
from opsagent.store import incidents, queue
from opsagent.store.database import Database
from opsagent.store.incidents import HistoryEntry, read_report
from opsagent.store.masked import masked_entry, masked_json
from opsagent.store.queue import MAX_WAITING, QueueResult
from opsagent.util.concurrency import Deadline, start_thread
from opsagent.util.text import one_line
from opsagent.util.units import DAY

_MAX_HELD_BYTES = 64 * 1024 * 1024
_BYTES_OF_A_REQUEST = 64 * 1024  # counted for each request, so that small ones are bounded too
_MAX_BODY_SECONDS = 30

# Each run sends several queries at once, to servers that are under strain in an incident.
WORKERS = 4
MAX_CALLERS = 64

MAX_QUESTION_BYTES = 64 * 1024
MAX_WEBHOOK_BYTES = 2 * 1024 * 1024  # some 2,000 alerts
_WEBHOOK = {
    "type": "object",
    "description": "As Alertmanager or Grafana sends it.",
    "required": ["alerts"],
    "properties": {"groupKey": {"type": "string"}, "alerts": {"type": "array", "items": {}}},
}

PAGE_SIZE = 50
# With `response_class`, the schema would call these routes' errors HTML too.
_HTML: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"text/html": {"schema": {"type": "string"}}}}},
}

_Question = Annotated[str, Field(min_length=1, max_length=4000)]
_Short = Annotated[str, Field(min_length=1, max_length=200)]


class InvestigateRequest(Model):
    """Each optional field is the flag of that name."""

    question: _Question
    services: tuple[_Short, ...] = Field(default=(), max_length=100)
    at: _Short | None = None
    since: _Short | None = None
    start: _Short | None = None
    end: _Short | None = None


class AskRequest(Model):
    question: _Question
    conversation: _Short | None = None


class Problem(Model):
    problem: str
    fix: str


class Accepted(Model):
    status: Literal["queued", "known", "resolved", "ignored"]


class Health(Model):
    status: Literal["ok"]


class Resolution(Model):
    cause: str | None
    fix: str | None
    time: str


class ListedReport(Model):
    """As in `opsagent history list --format json`."""

    id: str
    context: str | None
    asked: str
    began: str
    verdict: str
    service: str | None
    kind: str | None
    question: str
    summary: str
    resolution: Resolution | None


class ReportList(Model):
    schema_version: int
    reports: tuple[ListedReport, ...]
    older: str | None = Field(description="The `before` of the next page, if there is one.")
    waiting: int = Field(description="Episodes of alerts that have no report yet.")


def _investigate(
    runtime: ServerRuntime, log: ServerLog, asked: InvestigateRequest, cancel: Deadline
) -> str:
    for_request = runtime.for_request(**asked.model_dump(exclude={"question"}))
    report = investigation.investigate(for_request, asked.question, cancel=cancel)
    log.note_report(report, "investigate")
    return as_json(report)


def _ask(runtime: ServerRuntime, log: ServerLog, asked: AskRequest, cancel: Deadline) -> str:
    answer = conversation.ask(
        runtime.for_request(), asked.question, asked.conversation, log.say, cancel
    )
    for part in answer.parts:
        if part.report:
            log.note_report(part.report, "ask")
        elif part.outcome is Outcome.FAILED:
            log.say(f"The {part.role} role failed. {part.text}")
    return answer_json(answer, indent=2)


_Body = TypeVar("_Body", bound=BaseModel)


class BodyReader:
    """Reads request bodies, with limits on the size and time of each and on their total size."""

    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request, limit: int, fix: str) -> AsyncIterator[bytes]:
        too_large = HttpError(413, f"The body has over {limit:,} bytes.", fix)
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        self._held += _BYTES_OF_A_REQUEST
        try:
            try:
                async with asyncio.timeout(_MAX_BODY_SECONDS):
                    async for chunk in request.stream():
                        body += chunk
                        self._held += len(chunk)
                        if len(body) > limit:
                            raise too_large
                        if self._held > _MAX_HELD_BYTES:
                            raise HttpError(429, "Too much is being sent.", "Send it again.")
            except TimeoutError:
                problem = f"The body did not arrive within {_MAX_BODY_SECONDS} s."
                raise HttpError(408, problem, "Send it again.") from None
            yield bytes(body)
        finally:
            self._held -= _BYTES_OF_A_REQUEST + len(body)


def _parse_body(body: bytes, model: type[_Body]) -> _Body:
    """Validate a JSON body. The error never repeats a value, which might be a secret."""
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        fault = error.errors()[0]
    field = one_line(".".join(map(str, fault["loc"])), 60)
    if fault["type"] == "extra_forbidden":
        problem = f"There is no field `{field}`."
    elif fault["type"] == "missing":
        problem = f"The body has no `{field}`."
    else:
        problem = f"{f'The field `{field}`' if field else 'The body'} is wrong: {fault['msg']}."
    others = ", ".join(f"`{name}`" for name in model.model_fields if name != "question")
    raise HttpError(422, problem, f"Send a JSON object with `question`, and at most {others}.")


_Result = TypeVar("_Result")


class RequestPool:
    """Runs requests on a few threads, while the others wait in line."""

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(WORKERS)
        self._closed = asyncio.Event()
        self._runs: set[asyncio.Task[Any]] = set()

    def count(self) -> int:
        return len(self._runs)

    def close(self) -> None:
        self._closed.set()

    async def serve(self, request: Request, work: Callable[[Deadline], _Result]) -> _Result:
        """Run `work`, and cancel its deadline if the caller hangs up or the server stops."""
        if self.count() >= MAX_CALLERS:
            raise HttpError(
                429, f"{MAX_CALLERS} questions are being answered or waiting.", "Ask again soon."
            )
        cancel = Deadline(DAY)  # each task has its own limit
        run = asyncio.create_task(self._run_in_slot(work, cancel))
        self._runs.add(run)
        run.add_done_callback(self._runs.discard)
        # The body has been read, so the one message that can still come is the hang-up.
        gone = asyncio.ensure_future(request.receive())
        closed = asyncio.create_task(self._closed.wait())
        ends: list[asyncio.Future[Any]] = [run, gone, closed]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if run.done():
                return run.result()
            if gone.done():
                raise ClientDisconnect
            raise HttpError(503, "The server is stopping.", "Ask again soon.")
        finally:
            cancel.cancel()
            for end in ends:
                end.cancel()

    async def _run_in_slot(self, work: Callable[[Deadline], _Result], cancel: Deadline) -> _Result:
        await self._slots.acquire()
        thread = asyncio.wrap_future(start_thread(lambda: work(cancel), "caller"))
        thread.add_done_callback(
            self._ended
        )  # the slot is freed only then, even if the caller left
        return await asyncio.shield(thread)

    def _ended(self, thread: asyncio.Future[Any]) -> None:
        self._slots.release()
        thread.exception()  # retrieve it, or asyncio logs it when the caller has left


def add_api(
    app: FastAPI,
    runtime: ServerRuntime,
    log: ServerLog,
    pool: RequestPool,
    alert_worker: AlertWorker,
) -> None:
    bodies, intake = BodyReader(), asyncio.Lock()

    async def answer(
        request: Request,
        model: type[_Body],
        work: Callable[[ServerRuntime, ServerLog, _Body, Deadline], str],
    ) -> Response:
        async with bodies.read(request, MAX_QUESTION_BYTES, "Ask a shorter question.") as body:
            asked = _parse_body(body, model)
        text = await pool.serve(request, partial(work, runtime, log, asked))
        return Response(text, media_type="application/json")

    @app.post(
        "/api/ops/investigate",
        response_model=Report,
        openapi_extra=_request_body(InvestigateRequest.model_json_schema()),
    )
    async def investigate(request: Request) -> Response:
        """The report, as `opsagent investigate --format json` prints it."""
        return await answer(request, InvestigateRequest, _investigate)

    @app.post(
        "/api/ops/ask",
        response_model=Answer,
        openapi_extra=_request_body(AskRequest.model_json_schema()),
    )
    async def ask(request: Request) -> Response:
        """The answer, as `opsagent ask --format json` prints it."""
        return await answer(request, AskRequest, _ask)

    @app.post("/api/ops/alertmanager", status_code=202, openapi_extra=_request_body(_WEBHOOK))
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
        result = alert_worker.take(read_webhook(body, "the body", runtime.mask))
        log.notifications.labels(result.value).inc()
        if result is QueueResult.REFUSED:
            problem = f"{MAX_WAITING} groups of alerts are waiting."
            raise HttpError(429, problem, "Send it again soon.")
        return Accepted.model_validate({"status": result.value})


def _request_body(schema: dict[str, Any]) -> dict[str, Any]:
    """Describe a body for OpenAPI. Routes read it themselves, as FastAPI sets no size limit."""
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def add_pages(app: FastAPI, runtime: Runtime, database: Database) -> None:
    context, zone = runtime.context_name, runtime.clock()[1]

    def entry_by_id(connection: Connection, id_: str) -> HistoryEntry:
        entry = incidents.entry_of(connection, id_.upper())
        if not entry or entry.context != context:
            problem = f"There is no report {one_line(id_, 40)}."
            raise HttpError(404, problem, "The index page lists those that there are.")
        return entry

    def saved(id_: str) -> tuple[HistoryEntry, str]:
        with database.reading() as connection:
            entry = entry_by_id(connection, id_)
            written = incidents.report_json_of(connection, entry.id)
        return masked_entry(entry, runtime.mask), masked_json(written, runtime.mask)

    def listed(before: str | None) -> tuple[list[HistoryEntry], str | None, int]:
        with database.reading() as connection:
            cursor = entry_by_id(connection, before).id if before else None
            entries = incidents.page(connection, context, cursor, PAGE_SIZE + 1)
            waiting = queue.count_waiting(connection, context)
        return (
            [masked_entry(entry, runtime.mask) for entry in entries[:PAGE_SIZE]],
            entries[PAGE_SIZE - 1].id if len(entries) > PAGE_SIZE else None,
            waiting,
        )

    @app.get("/", **_HTML)
    def index(before: str | None = None) -> Response:
        """The latest reports, or those before the one with that id."""
        entries, older, waiting = listed(before)
        return HTMLResponse(index_html(entries, zone, waiting, older and f"?before={older}"))

    @app.get("/api/ops/reports")
    def reports(before: str | None = None) -> ReportList:
        """The index as JSON."""
        entries, older, waiting = listed(before)
        shown = tuple(ListedReport(**listed_entry(entry, zone)) for entry in entries)
        return ReportList(
            schema_version=SCHEMA_VERSION, reports=shown, older=older, waiting=waiting
        )

    @app.get("/reports/{id}.json", response_model=Report)
    def report(id: str) -> Response:
        """A report as it was saved, masked again."""
        return Response(saved(id)[1], media_type="application/json")

    @app.get("/reports/{id}.html", **_HTML)
    def report_page(id: str) -> Response:
        """A report with its resolution, as one self-contained page."""
        entry, written = saved(id)
        if not (readable := read_report(written)):
            problem = f"This opsagent cannot read the report of {entry.id}."
            raise HttpError(500, problem, f"{entry.id}.json gives its JSON.")
        return HTMLResponse(as_html(readable, entry.as_past()))
