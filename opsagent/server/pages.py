"""The routes that show the stored reports of the server's context."""

from sqlite3 import Connection
from typing import Any

from fastapi import FastAPI, Response
from fastapi.responses import HTMLResponse

from opsagent.app.history import context_of
from opsagent.app.runtime import Runtime
from opsagent.domain.report import Report
from opsagent.render.html import as_html, index_html
from opsagent.render.tables import SCHEMA_VERSION, listed_entry
from opsagent.server.refusals import HttpError
from opsagent.server.shapes import ListedReport, ReportList
from opsagent.store import incidents, queue
from opsagent.store.database import Database
from opsagent.store.incidents import HistoryEntry, read_report
from opsagent.util.text import one_line

PAGE = 50
# With `response_class`, the schema would call these routes' errors HTML too.
_HTML: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"text/html": {"schema": {"type": "string"}}}}},
}


def add_pages(app: FastAPI, desk: Runtime, database: Database) -> None:
    context, zone = context_of(desk), desk.clock(None)[1]

    def named(connection: Connection, id_: str) -> HistoryEntry:
        entry = incidents.entry_of(connection, id_.upper())
        if not entry or entry.context != context:
            problem = f"There is no report {one_line(id_, 40)}."
            raise HttpError(404, problem, "The index page lists those that there are.")
        return entry

    def opened(id_: str) -> tuple[HistoryEntry, str]:
        with database.reading() as connection:
            entry = named(connection, id_)
            return entry, incidents.written_of(connection, entry.id)

    def listed(before: str | None) -> tuple[list[HistoryEntry], str | None, int]:
        with database.reading() as connection:
            cursor = named(connection, before).id if before else None
            found = incidents.page(connection, context, cursor, PAGE + 1)
            waiting = queue.waiting(connection, context)
        return found[:PAGE], found[PAGE - 1].id if len(found) > PAGE else None, waiting

    @app.get("/", **_HTML)
    def index(before: str | None = None) -> Response:
        """The latest reports, or those before the one with that id."""
        entries, older, waiting = listed(before)
        return HTMLResponse(index_html(entries, zone, waiting, older and f"?before={older}"))

    @app.get("/api/ops/reports")
    def reports(before: str | None = None) -> ReportList:
        """The index as JSON."""
        entries, older, waiting = listed(before)
        shown = tuple(ListedReport(**listed_entry(one, zone)) for one in entries)
        return ReportList(
            schema_version=SCHEMA_VERSION, reports=shown, older=older, waiting=waiting
        )

    @app.get("/reports/{id}.json", response_model=Report)
    def report(id: str) -> Response:
        """A report exactly as it was saved."""
        return Response(opened(id)[1], media_type="application/json")

    @app.get("/reports/{id}.html", **_HTML)
    def report_page(id: str) -> Response:
        """A report with its resolution, as one self-contained page."""
        entry, written = opened(id)
        if not (readable := read_report(written)):
            problem = f"This opsagent cannot read the report of {entry.id}."
            raise HttpError(500, problem, f"{entry.id}.json gives it as it was written.")
        return HTMLResponse(as_html(readable, entry.as_past()))
