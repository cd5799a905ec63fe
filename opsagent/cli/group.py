"""The list of commands. Only the one that is asked for is imported and built."""

from importlib import import_module
from typing import Any

from typer import BadParameter, Typer
from typer.core import TyperCommand, TyperGroup
from typer.main import get_group

from opsagent.cli.command import NoEchoCommand

SUMMARIES = {
    "investigate": "Answer a question about an incident: the cause, the evidence, and what to do.",
    "ask": "Ask anything on call: runbooks, live numbers, past incidents, or why something broke.",
    "chat": "Ask one question after another, with follow-ups.",
    "alerts": "List the alerts that fire in Alertmanager, or investigate one.",
    "serve": "Serve the HTTP API, the Alertmanager webhook and the stored reports.",
    "publish": "Send a saved report to Slack, Jira or a webhook.",
    "doctor": "Check the settings, each source and the model, and say how to fix what is missing.",
    "services": "List the services that have data, and the signals of each.",
    "agents": "List each agent, where it came from, its tools, and why it is off. Asks no server.",
    "eval": "Score opsagent on past incidents whose cause you know.",
    "history": "List, show, export, resolve and delete past investigations.",
}
_FUNCTIONS = {"eval": "evaluate"}  # the others are named as their command and module
_OPENERS = frozenset({"why", "what", "is", "how", "which", "was"})


def built(name: str) -> Any:
    module, holder = import_module(f"opsagent.cli.{name}"), Typer(rich_markup_mode=None)
    texts: dict[str, Any] = {"name": name, "help": SUMMARIES[name], "epilog": module.EXAMPLES}
    if hasattr(module, "app"):
        holder.add_typer(module.app, **texts)
    else:
        holder.command(cls=NoEchoCommand, **texts)(getattr(module, _FUNCTIONS.get(name, name)))
    return get_group(holder).commands[name]


class Commands(TyperGroup):
    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        for name, summary in SUMMARIES.items():  # enough for the help, and to complete a name
            self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (word := args[0]) in SUMMARIES:
            self.add_command(built(word))
        elif _is_question(word) and not ctx.resilient_parsing:
            ctx.fail('A question needs a command before it, as in: opsagent ask "why is it slow?"')
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")  # pydantic's, by Typer
            raise


def _is_question(word: str) -> bool:
    return word.lower() in _OPENERS or " " in word or not word.isascii()
