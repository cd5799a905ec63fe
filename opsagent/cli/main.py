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
from opsagent.cli.console import ignore_stderr_failures

SUMMARIES = {
    "investigate": "Answer a question about an incident: the cause, the evidence, and what to do.",
    "ask": "Ask anything on call: runbooks, live numbers, past incidents, or why something broke.",
    "chat": "Ask one question after another, with follow-ups.",
    "alerts": "List the alerts that fire in Alertmanager, or investigate one.",
    "serve": "Serve the HTTP API, the Alertmanager webhook and the stored reports.",
    "mcp": "Offer the investigation and its tools to your own agent, over MCP.",
    "publish": "Send a saved report to Slack, Jira or a webhook.",
    "doctor": "Check the settings, each source and the model, and say how to fix what is missing.",
    "services": "List the services that have data, and the signals of each.",
    "agents": "List each agent, where it came from, its tools, and why it is off. Asks no server.",
    "eval": "Score opsagent on past incidents whose cause you know.",
    "history": "List, show, export, resolve and delete past investigations.",
}
# A command's module and function have its name, unless these say otherwise.
_SHARED_MODULES = {
    **dict.fromkeys(("ask", "chat"), "chat"),
    **dict.fromkeys(("doctor", "services", "agents"), "doctor"),
}
_FUNCTIONS = {"eval": "evaluate"}

_ADDRESS_FLAGS = ("--prometheus", "--loki", "--alertmanager")
_QUESTION_WORDS = frozenset({"why", "what", "is", "how", "which", "was"})


class NoEchoCommand(TyperCommand):
    """A command whose error does not repeat stray arguments, as one may hold a password."""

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


def build_command(name: str) -> Any:
    """Import a command's module, and build the command."""
    module = import_module(f"opsagent.cli.{_SHARED_MODULES.get(name, name)}")
    holder = typer.Typer(rich_markup_mode=None)
    prefix = f"{name.upper()}_" if name in _SHARED_MODULES else ""
    examples = getattr(module, f"{prefix}EXAMPLES")
    texts: dict[str, Any] = {"name": name, "help": SUMMARIES[name], "epilog": examples}
    if hasattr(module, "app"):
        holder.add_typer(module.app, **texts)
    else:
        holder.command(cls=NoEchoCommand, **texts)(getattr(module, _FUNCTIONS.get(name, name)))
    return get_group(holder).commands[name]


class Commands(TyperGroup):
    """The table of commands. Only the one that is run is imported, to keep start-up short."""

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        for name, summary in SUMMARIES.items():  # enough for the help, and to complete a name
            self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (word := args[0]) in SUMMARIES:
            self.add_command(build_command(word))
        elif _is_question(word) and not ctx.resilient_parsing:
            ctx.fail('A question needs a command before it, as in: opsagent ask "why is it slow?"')
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BadParameter as error:
            error.message = error.message.removeprefix("Value error, ")  # pydantic adds it
            raise


def _is_question(word: str) -> bool:
    return word.lower() in _QUESTION_WORDS or " " in word or not word.isascii()


# The help is plain, as Rich takes longer to import than all the rest of --help.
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
    # These shorten start-up. Imports make no garbage, and no array here is worth a BLAS thread.
    gc.set_threshold(400_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # skips a search for them
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # a failed trace export is reported in one line
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")  # a terminal may lack Chinese or sparklines
    ignore_stderr_failures()
    if "_OPSAGENT_COMPLETE" in os.environ:
        os.environ["COLUMNS"] = "1000"  # or Typer wraps help texts, and fish offers each line
    try:
        app(prog_name="opsagent")
    finally:
        gc.freeze()  # skips a last garbage collection just before the process ends
