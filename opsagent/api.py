"""`opsagent.investigate`."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from os import PathLike
from pathlib import Path

from opsagent.app.investigation import prepare
from opsagent.app.runtime import RunOptions, Runtime
from opsagent.domain.report import Report
from opsagent.errors import OpsagentError
from opsagent.timeparse.parse import TimeFlags

AnyPath = str | PathLike[str]


def investigate(
    question: str = "",
    *,
    alert: AnyPath | bytes | None = None,
    prometheus: str | None = None,
    loki: str | None = None,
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
    """Does what `opsagent investigate` does, prints nothing, and returns the report.

    Each keyword is the flag of that name; `paths` is --from, and `alert` also takes the body
    itself, as bytes. Settings are read as the command reads them. A source that fails gives a
    degraded report, not an exception. Unlike the command, it adds to the history only with `save`.

    Raises `UsageError` for wrong arguments, settings or files, and `OutputError` where the
    recording cannot be written.
    """
    choices = RunOptions(
        prometheus=prometheus,
        loki=loki,
        context=context,
        paths=_paths(paths),
        demo=demo or scenario is not None,
        scenario=scenario,
        services=_names(services),
        namespaces=_names(namespaces),
        labels=_names(labels),
        tz=tz,
        now=_text(now),
        model="" if no_model else model,
        timeout=timeout,
        plugins=_paths(plugins),
        runbooks=_paths(runbooks),
        save=save,
    )
    desk = Runtime(choices)
    times = TimeFlags(_text(at), _text(since), _text(start), _text(end))
    folder = Path(record) if record else None
    try:
        if alert is None:
            run = prepare(desk, question, times, folder)
        else:
            from opsagent.app.investigation import prepare_for_alerts, read_alerts

            group = read_alerts(desk, alert if isinstance(alert, bytes) else Path(alert))
            run = prepare_for_alerts(desk, group, question, times, folder)
        report = run.report()
        if run.recorder:
            run.recorder.save()
    except OpsagentError as error:
        raise type(error)(desk.mask(error.problem), desk.mask(error.fix)) from None
    return report


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _paths(given: AnyPath | Iterable[AnyPath]) -> tuple[Path, ...]:
    return (Path(given),) if isinstance(given, str | PathLike) else tuple(map(Path, given))


def _text(when: str | datetime | timedelta | None) -> str | None:
    if isinstance(when, timedelta):
        return f"{round(when.total_seconds())}s"
    return when.isoformat(timespec="seconds") if isinstance(when, datetime) else when
