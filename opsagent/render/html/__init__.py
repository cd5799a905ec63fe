"""Self-contained pages: a report, and the list of stored ones."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from opsagent.domain.report import DryRun, PastIncident, Report
from opsagent.render import shared
from opsagent.render.html.page import Page
from opsagent.store.incidents import HistoryEntry
from opsagent.util.text import printable
from opsagent.util.units import counted
from opsagent.version import __version__

if TYPE_CHECKING:
    from jinja2 import Environment

# What the pages need, and no more.
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "base-uri 'none'; form-action 'none'"
)


def as_html(document: Report | DryRun, outcome: PastIncident | None = None) -> str:
    if isinstance(document, DryRun):
        return _filled("plan.html", run=document, scope=document.scope)
    page, resolution = Page(document), shared.resolution(outcome)
    return _filled(
        "report.html", report=document, scope=document.scope, page=page, resolution=resolution
    )


def index_html(
    entries: Sequence[HistoryEntry], zone: ZoneInfo, waiting: int, older: str | None
) -> str:
    """Each entry links to `reports/ID.html` and `reports/ID.json`, relative to the page.

    `waiting` alerts have no report yet, and `older` is the address of the next page.
    """
    rows = [(one, datetime.fromtimestamp(one.began, zone)) for one in entries]
    return _filled("index.html", rows=rows, zone=zone.key, waiting=waiting, older=older)


def _filled(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


@cache
def _environment() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader(__name__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals.update(
        policy=CONTENT_SECURITY_POLICY, version=__version__, shared=shared, counted=counted
    )
    return environment


def _shown(value: object) -> object:
    """Escaping leaves in the characters that reorder or hide text."""
    is_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_text else value
