"""The Python API: `opsagent.investigate`."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from os import PathLike
from pathlib import Path

from opsagent.app import investigation
from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.domain.report import Report
from opsagent.errors import OpsagentError, OutputError

AnyPath = str | PathLike[str]


def investigate(
    question: str = "",
    *,
    alert: AnyPath | bytes | None = None,
    prometheus: str | None = None,
    loki: str | None = None,
    kubernetes: bool = False,
    kube_context: str | None = None,
    context: str | None = None,
    paths: AnyPath | Iterable[AnyPath] = (),
    demo: bool = False,
    scenario: str | None = None,
    services: str | Iterable[str] = (),
    namespaces: str | Iterable[str] = (),
    labels: str | Iterable[str] = (),
    at: str | datetime | None = None,
    since: str | timedelta | None = None,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
    tz: str | None = None,
    now: str | datetime | None = None,
    model: str | None = None,
    no_model: bool = False,
    timeout: float | None = None,
    record: AnyPath | None = None,
    plugins: AnyPath | Iterable[AnyPath] = (),
    runbooks: AnyPath | Iterable[AnyPath] = (),
    save: bool = False,
) -> Report:
    """Investigate as `opsagent investigate` does, and return the report. Nothing is printed.

    Each keyword is the flag of that name; `paths` is --from, and `alert` also takes the body
    itself, as bytes. Settings are read as the command reads them. A source that fails gives a
    degraded report, not an exception. Unlike the command, it adds to the history only with `save`.

    Raises `UsageError` for wrong arguments, settings or files, and `OutputError` where the
    recording cannot be written.
    """
    options = RunOptions(
        prometheus=prometheus,
        loki=loki,
        kubernetes=kubernetes,
        kube_context=kube_context,
        context=context,
        paths=_paths(paths),
        demo=demo,
        scenario=scenario,
        services=_names(services),
        namespaces=_names(namespaces),
        labels=_names(labels),
        at=_text(at),
        since=_text(since),
        start=_text(start),
        end=_text(end),
        tz=tz,
        now=_text(now),
        model=model,
        no_model=no_model,
        timeout=timeout,
        plugins=_paths(plugins),
        runbooks=_paths(runbooks),
        save=save,
    )
    runtime = Runtime(options)
    try:
        body = alert if alert is None or isinstance(alert, bytes) else Path(alert)
        alerts = None if body is None else investigation.read_alerts(runtime, body)
        folder = Path(record) if record else None
        return investigation.investigate(runtime, question, alerts, record=folder)
    except OpsagentError as error:
        kind = (
            OutputError if isinstance(error, investigation.UnsavedRecordingError) else type(error)
        )
        raise kind(runtime.mask(error.problem), runtime.mask(error.fix)) from None


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _paths(given: AnyPath | Iterable[AnyPath]) -> tuple[Path, ...]:
    return (Path(given),) if isinstance(given, str | PathLike) else tuple(map(Path, given))


def _text(when: str | datetime | timedelta | None) -> str | None:
    if isinstance(when, timedelta):
        return f"{round(when.total_seconds())}s"
    return when.isoformat(timespec="seconds") if isinstance(when, datetime) else when
