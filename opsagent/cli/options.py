"""The flags that commands share. It is light, as --help imports it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

if TYPE_CHECKING:
    from opsagent.app.runtime import RunOptions
    from opsagent.timeparse.parse import TimeFlags


class Format(StrEnum):
    TERMINAL = "terminal"
    JSON = "json"
    MARKDOWN = "markdown"
    HTML = "html"


_BY_ENDING = {
    ".json": Format.JSON,
    **dict.fromkeys((".md", ".markdown"), Format.MARKDOWN),
    **dict.fromkeys((".html", ".htm"), Format.HTML),
}


def format_for(named: Format | None, output: Path | None) -> Format:
    return named or _BY_ENDING.get(output.suffix.lower() if output else "", Format.TERMINAL)


class PlainFormat(StrEnum):
    TERMINAL = "terminal"
    JSON = "json"


class FailOn(StrEnum):
    INCIDENT = "incident"
    INCONCLUSIVE = "inconclusive"
    DEGRADED = "degraded"
    NOT_HEALTHY = "not-healthy"


class PublishTo(StrEnum):
    SLACK = "slack"
    JIRA = "jira"
    WEBHOOK = "webhook"


def option(name: str, metavar: str, text: str, **more: Any) -> Any:
    return Option(name, metavar=metavar, help=text, show_default=False, **more)


def output_option(text: str) -> Any:
    return option("--output", "FILE", text, callback=_unless_dash)


def _unless_dash(path: Path | None) -> Path | None:
    return None if str(path) == "-" else path


def _contexts() -> list[str]:
    from opsagent.settings.files import context_names

    return context_names()


def _scenarios() -> list[tuple[str, str]]:
    from opsagent.demo.menu import MENU

    return [(name, offer.story) for name, offer in MENU.items()]


PrometheusFlag = Annotated[str | None, option("--prometheus", "URL", "Where metrics are.")]
LokiFlag = Annotated[str | None, option("--loki", "URL", "Where logs are.")]
AlertmanagerFlag = Annotated[str | None, option("--alertmanager", "URL", "Where alerts are.")]
ContextFlag = Annotated[
    str | None,
    option("--context", "NAME", "Use this context of the settings file.", autocompletion=_contexts),
]
FromFlag = Annotated[
    list[Path] | None,
    option(
        "--from", "PATH", "Read files, a folder or a recording instead; - is stdin. Repeatable."
    ),
]
DemoFlag = Annotated[bool, Option("--demo", help="Read a simulated shop instead.")]
ScenarioFlag = Annotated[
    str | None,
    option(
        "--scenario",
        "NAME",
        "Read the demo with other trouble, such as retry-storm.",
        autocompletion=_scenarios,
    ),
]
NamespaceFlag = Annotated[
    list[str] | None, option("--namespace", "NAME", "Read only this namespace. Repeatable.")
]
LabelFlag = Annotated[
    list[str] | None,
    option("--label", "MATCHER", "Read only what matches, as in env=prod. Repeatable."),
]
AtFlag = Annotated[str | None, option("--at", "TIME", "Look from 15 minutes before to 30 after.")]
SinceFlag = Annotated[
    str | None,
    option(
        "--since",
        "DURATION",
        "Look back this far (10m, 2h, 1d), or to the latest release (deploy).",
    ),
]
StartFlag = Annotated[str | None, option("--start", "TIME", "Where the window starts.")]
EndFlag = Annotated[str | None, option("--end", "TIME", "Where the window ends.")]
TzFlag = Annotated[
    str | None, option("--tz", "ZONE", "Read and show times in this zone, not the machine's.")
]
NowFlag = Annotated[str | None, option("--now", "TIME", "Take this as the present.")]
ModelFlag = Annotated[str | None, option("--model", "NAME", "Use this language model.")]
NoModelFlag = Annotated[bool, Option("--no-model", help="Use none, even if one is set.")]
TimeoutFlag = Annotated[
    float | None, option("--timeout", "SECONDS", "Each task's limit.  [default: 60]")
]
PluginFlag = Annotated[
    list[Path] | None, option("--plugin", "FILE", "Run the agents in this Python file. Repeatable.")
]
RunbooksFlag = Annotated[
    list[Path] | None, option("--runbooks", "DIR", "A folder of Markdown or text. Repeatable.")
]
NoSaveFlag = Annotated[bool, Option("--no-save", help="Keep investigations out of the history.")]
ConversationFlag = Annotated[
    str | None,
    option("--conversation", "NAME", "Remember it under this name, or take it up again."),
]
AuditFlag = Annotated[
    Path | None, option("--audit", "FILE", "Append every step of the run, as JSON lines.")
]
RouteFlag = Annotated[
    bool, Option("--verbose", "-v", help="Show the route, the skills and all the evidence.")
]
PublishFlag = Annotated[
    list[PublishTo] | None,
    option("--publish", "WHERE", "Send the report to slack, jira or webhook. Repeatable."),
]
YesFlag = Annotated[bool, Option("--yes", "-y", help="Do not ask.")]
FormatFlag = Annotated[
    Format | None, option("--format", "FORMAT", "terminal (the default), json, markdown or html.")
]
OutputFlag = Annotated[
    Path | None, output_option("Write here. .md, .html or .json sets the format.")
]
PlainFormatFlag = Annotated[
    PlainFormat, option("--format", "FORMAT", "terminal (the default) or json.")
]


@dataclass(kw_only=True)
class SourceFlags:
    prometheus: PrometheusFlag = None
    loki: LokiFlag = None
    context: ContextFlag = None
    paths: FromFlag = None
    demo: DemoFlag = False
    scenario: ScenarioFlag = None
    namespaces: NamespaceFlag = None
    labels: LabelFlag = None
    runbooks: RunbooksFlag = None
    plugins: PluginFlag = None
    model: ModelFlag = None
    no_model: NoModelFlag = False
    timeout: TimeoutFlag = None
    tz: TzFlag = None
    now: NowFlag = None

    def choices(self, **more: Any) -> "RunOptions":
        from opsagent.app.runtime import RunOptions

        chosen = RunOptions(
            prometheus=self.prometheus,
            loki=self.loki,
            context=self.context,
            paths=self.paths or (),
            demo=self.demo or self.scenario is not None,
            scenario=self.scenario,
            namespaces=self.namespaces or (),
            labels=self.labels or (),
            runbooks=self.runbooks or (),
            plugins=self.plugins or (),
            model="" if self.no_model else self.model,
            timeout=self.timeout,
            tz=self.tz,
            now=self.now,
        )
        return replace(chosen, **more)


@dataclass(kw_only=True)
class WindowFlags(SourceFlags):
    at: AtFlag = None
    since: SinceFlag = None
    start: StartFlag = None
    end: EndFlag = None

    def times(self) -> "TimeFlags":
        from opsagent.timeparse.parse import TimeFlags

        return TimeFlags(self.at, self.since, self.start, self.end)


def taking_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of the dataclass in place of the command's last parameter."""
    *own, last = inspect.signature(command).parameters.values()
    parameters = [*own, *inspect.signature(last.annotation).parameters.values()]

    @wraps(command)
    def run(**given: Any) -> None:
        mine = {parameter.name: given.pop(parameter.name) for parameter in own}
        command(**mine, **{last.name: last.annotation(**given)})

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
