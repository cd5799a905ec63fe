"""The Python API: `opsagent.investigate` and `opsagent.ask`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from datetime import datetime, timedelta
from os import PathLike
from pathlib import Path
from typing import Any

from opsagent.app import investigation
from opsagent.app.options import RunOptions
from opsagent.app.runtime import Runtime
from opsagent.domain.answer import Answer
from opsagent.domain.evidence import Gap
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
    runtime = _runtime(locals())
    with _masking_errors(runtime):
        body = alert if alert is None or isinstance(alert, bytes) else Path(alert)
        alerts = None if body is None else investigation.read_alerts(runtime, body)
        folder = Path(record) if record else None
        return investigation.investigate(runtime, question, alerts, record=folder)


def ask(
    question: str,
    *,
    conversation: str | None = None,
    prometheus: str | None = None,
    loki: str | None = None,
    alertmanager: str | None = None,
    kubernetes: bool = False,
    kube_context: str | None = None,
    context: str | None = None,
    paths: AnyPath | Iterable[AnyPath] = (),
    demo: bool = False,
    scenario: str | None = None,
    namespaces: str | Iterable[str] = (),
    labels: str | Iterable[str] = (),
    tz: str | None = None,
    now: str | datetime | None = None,
    model: str | None = None,
    no_model: bool = False,
    timeout: float | None = None,
    plugins: AnyPath | Iterable[AnyPath] = (),
    runbooks: AnyPath | Iterable[AnyPath] = (),
    save: bool = False,
) -> Answer:
    """Answer any on-call question as `opsagent ask` does. Nothing is printed.

    The keywords are those of `investigate`. Calls that give the same `conversation` name can
    follow up on each other, and are remembered in the store. Raises `UsageError` for wrong
    arguments, settings or files.
    """
    runtime = _runtime(locals())
    from opsagent.app.conversation import start_conversation

    warnings: list[str] = []
    with _masking_errors(runtime):
        answer = start_conversation(runtime, conversation, warnings.append).ask(question)
    gaps = (Gap(text=runtime.mask(text), warning=True) for text in warnings)
    return answer.model_copy(update={"gaps": (*answer.gaps, *gaps)})


def _runtime(keywords: Mapping[str, Any]) -> Runtime:
    """Return the runtime for those of a function's keywords that are options of a run."""
    readers: dict[str, Callable[[Any], Any]] = {
        **dict.fromkeys(("paths", "plugins", "runbooks"), _paths),
        **dict.fromkeys(("services", "namespaces", "labels"), _names),
        **dict.fromkeys(("at", "since", "start", "end", "now"), _text),
    }
    names = (field.name for field in fields(RunOptions) if field.name in keywords)
    given = {n: readers[n](keywords[n]) if n in readers else keywords[n] for n in names}
    return Runtime(RunOptions(**given))


@contextmanager
def _masking_errors(runtime: Runtime) -> Iterator[None]:
    try:
        yield
    except OpsagentError as error:
        is_unsaved = isinstance(error, investigation.UnsavedRecordingError)
        kind = OutputError if is_unsaved else type(error)
        raise kind(runtime.mask(error.problem), runtime.mask(error.fix)) from None


def _names(given: str | Iterable[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _paths(given: AnyPath | Iterable[AnyPath]) -> tuple[Path, ...]:
    return (Path(given),) if isinstance(given, str | PathLike) else tuple(map(Path, given))


def _text(when: str | datetime | timedelta | None) -> str | None:
    if isinstance(when, timedelta):
        return f"{round(when.total_seconds())}s"
    return when.isoformat(timespec="seconds") if isinstance(when, datetime) else when
