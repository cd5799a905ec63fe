"""Turns `RunOptions` into flags, and declares the output flags that commands share.

`--help` imports this, so it is light.
"""

from collections.abc import Callable, Sequence
from dataclasses import is_dataclass
from enum import StrEnum
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, cast, get_args, get_origin

from typer import Option

from opsagent.app.options import FLAGS, RunOptions

Command = Callable[..., None]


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
    """Return the format that --format names, or else the one that the file's ending implies."""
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


def option(name: str, metavar: str | None, text: str, **more: Any) -> Any:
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


NoSaveFlag = Annotated[bool, Option("--no-save", help="Keep investigations out of the history.")]
ConversationFlag = Annotated[
    str | None,
    option("--conversation", "NAME", "Remember the conversation under this name, or resume it."),
]
AuditFlag = Annotated[
    Path | None, option("--audit", "FILE", "Append every step of the run, as JSON lines.")
]
VerboseFlag = Annotated[
    bool, Option("--verbose", "-v", help="Show all the evidence and its queries.")
]
PublishFlag = Annotated[
    list[PublishTo] | None,
    option("--publish", "WHERE", "Send the report to slack, jira or webhook. Repeatable."),
]
YesFlag = Annotated[bool, Option("--yes", "-y", help="Do not ask for confirmation.")]
FormatFlag = Annotated[
    Format | None, option("--format", "FORMAT", "terminal (the default), json, markdown or html.")
]
OutputFlag = Annotated[
    Path | None, output_option("Write here. .md, .html or .json sets the format.")
]
PlainFormatFlag = Annotated[
    PlainFormat, option("--format", "FORMAT", "terminal (the default) or json.")
]


def with_flags(*shared: str) -> Callable[[Command], Command]:
    """Let a command take dataclasses as parameters. Typer sees a flag for each of their fields.

    Of `RunOptions` it sees only the fields, or the groups of fields, that are named in `shared`.
    """

    def flags_of(parameter: Parameter) -> list[Parameter]:
        if parameter.annotation is RunOptions:
            wanted = (name for name, (_, flag) in FLAGS.items() if {name, flag.group} & {*shared})
            return [_shared_flag(name) for name in wanted]
        if is_dataclass(parameter.annotation):
            return list(signature(cast(type, parameter.annotation)).parameters.values())
        return [parameter.replace(kind=Parameter.KEYWORD_ONLY)]

    def decorate(command: Command) -> Command:
        declared = signature(command).parameters.values()
        flags = {parameter.name: flags_of(parameter) for parameter in declared}

        @wraps(command)
        def run(**given: Any) -> None:
            def value_of(parameter: Parameter) -> Any:
                if not is_dataclass(kind := parameter.annotation):
                    return given[parameter.name]
                names = (flag.name for flag in flags[parameter.name])
                fields = {name: given[name] for name in names if given[name] is not None}
                return cast(type, kind)(**fields)

            command(**{parameter.name: value_of(parameter) for parameter in declared})

        parameters = [flag for group in flags.values() for flag in group]
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _shared_flag(field: str) -> Parameter:
    """Describe a field of `RunOptions` as Typer wants it."""
    kind, flag = FLAGS[field]
    if get_origin(kind) is Sequence:
        kind = GenericAlias(list, get_args(kind)) | None
    completion = {"context": _contexts, "scenario": _scenarios}.get(field)
    typer_option = option(flag.name, flag.metavar, flag.help, autocompletion=completion)
    return Parameter(
        field,
        Parameter.KEYWORD_ONLY,
        default=False if kind is bool else None,
        annotation=Annotated[kind, typer_option],
    )
