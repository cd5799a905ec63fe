"""The `opsagent` command, and its table of subcommands."""

import gc
import io
import os
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer import BadParameter
from typer.core import TyperCommand, TyperGroup
from typer.main import get_group

from opsagent import __version__
from opsagent.cli.console import spare_the_run_from_stderr

_ADDRESS_FLAGS = ("--prometheus", "--loki", "--alertmanager")

_FUNCTIONS = {"eval": "evaluate"}  # the others are named as their command and module
_MODULES = {"ask": "chat", "chat": "chat"} | dict.fromkeys(
    ("doctor", "services", "agents"), "doctor"
)
_OPENERS = frozenset({"why", "what", "is", "how", "which", "was"})


class NoEchoCommand(TyperCommand):
    allow_extra_args = True

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if (stray := super().parse_args(ctx, args)) and not ctx.resilient_parsing:
            if any("://" in word for word in stray):
                offered = {name for parameter in self.params for name in parameter.opts}
                if flags := [flag for flag in _ADDRESS_FLAGS if flag in offered]:
                    ctx.fail(f"An address needs {' or '.join(flags)} before it.")
            quotes = (
                "Put the question in quotes, and give"
                if self.name in ("investigate", "ask")
                else "Give"
            )
            ctx.fail(f"There are too many arguments. {quotes} each value a flag of its own.")
        return stray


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


def built(name: str) -> Any:
    module = import_module(f"opsagent.cli.{_MODULES.get(name, name)}")
    holder = typer.Typer(rich_markup_mode=None)
    examples = getattr(module, f"{name.upper()}_EXAMPLES" if name in _MODULES else "EXAMPLES")
    texts: dict[str, Any] = {"name": name, "help": SUMMARIES[name], "epilog": examples}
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


# Plain help: Rich's takes longer to import than all the rest of --help.
app = typer.Typer(
    cls=Commands,
    rich_markup_mode=None,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"opsagent {__version__}")
        raise typer.Exit


@app.callback()
def opsagent(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Find the cause of an incident in Prometheus and Loki."""


def run() -> None:
    # Both shorten start-up: imports make no garbage, and no array here is worth a BLAS thread.
    gc.set_threshold(100_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # spares a search for them
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # a failed export of traces is told in one line
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a terminal may lack Chinese or sparklines
    spare_the_run_from_stderr()
    if "_OPSAGENT_COMPLETE" in os.environ:
        os.environ["COLUMNS"] = "1000"  # Typer folds a help text, and fish offers each of its lines
    try:
        app(prog_name="opsagent")
    finally:
        gc.freeze()  # spares a last collection of what the system is about to reclaim
