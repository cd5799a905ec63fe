"""Says which settings are in use, and which sources they leave out."""

import os
from collections.abc import Iterator

from opsagent.domain.checks import Check, Status, Subject
from opsagent.errors import UsageError
from opsagent.settings.connections import DESTINATIONS
from opsagent.settings.files import ENV_FILE, context_names
from opsagent.settings.schema import ServeSettings, Settings
from opsagent.util.units import listed


def check_settings(settings: Settings, has_feeds: bool) -> Iterator[Check]:
    yield _in_use(settings)
    yield from _for_serving(settings)
    if not (settings.prometheus.url or settings.loki.url or has_feeds):
        fix = (
            "Give --prometheus URL or --loki URL, set OPSAGENT_PROMETHEUS_URL or "
            f"OPSAGENT_LOKI_URL, or put url under [prometheus] or [loki] in {settings.file}."
        )
        if settings.context:
            fix = f"Put url under [contexts.{settings.context}.prometheus], or the same for loki."
        elif contexts := context_names():
            fix = f"Choose a context with --context: {', '.join(contexts)}."
        yield Check(Subject.SETTINGS, Status.FAULT, "No source is configured.", fix)
        return
    if not settings.prometheus.url:
        yield _left_out(Subject.METRICS, "Prometheus", settings.context)
    if not settings.loki.url:
        yield _left_out(Subject.LOGS, "Loki", settings.context)


def _in_use(settings: Settings) -> Check:
    there = os.path.isfile(settings.file)  # noqa: PTH113 - never raises, unlike Path's
    details = [f"Context: {settings.context or 'none'}"]
    if os.path.isfile(ENV_FILE):  # noqa: PTH113
        details.append(f"Also read: {ENV_FILE.absolute()}")
    text = f"Read {settings.file}" if there else f"No file at {settings.file}"
    return Check(Subject.SETTINGS, Status.OK, text, details=tuple(details))


def _for_serving(settings: Settings) -> Iterator[Check]:
    """Only warnings, as the server may well run under another account."""
    table, stops = settings.table("server", ServeSettings), "`opsagent serve` would not start."
    try:
        table.read_token()
    except UsageError as error:
        yield Check(Subject.SETTINGS, Status.WARNING, f"{stops} {error.problem}", error.fix)
    for name in dict.fromkeys(table.publish):
        if lacking := settings.table(name, DESTINATIONS[name]).lacking:
            text = f"{stops} server.publish names {name}, which is not fully set up."
            fix = f"Put {listed(lacking)} under [{name}]."
            yield Check(Subject.SETTINGS, Status.WARNING, text, fix)


def _left_out(subject: Subject, product: str, context: str | None) -> Check:
    key = product.lower()
    if context:
        fix = f"Put url under [contexts.{context}.{key}] in config.toml."
    else:
        fix = f"Give --{key} URL, or set OPSAGENT_{product.upper()}_URL."
    return Check(subject, Status.NOTE, f"{product} is not configured.", fix)
