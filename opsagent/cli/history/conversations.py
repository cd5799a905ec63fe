"""The `history` commands for named conversations."""

from typing import Annotated

from typer import Argument, Option

from opsagent.cli import options
from opsagent.cli.history.opening import AllContexts, elsewhere, opened
from opsagent.cli.options import Format, PlainFormat
from opsagent.errors import UsageError


def list_conversations(
    context: options.ContextFlag = None,
    all_contexts: AllContexts = False,
    output_format: options.PlainFormatFlag = PlainFormat.TERMINAL,
) -> None:
    """List the named conversations, the latest first."""
    with opened(context, all_contexts) as (history, zone, stderr):
        from opsagent.cli.output import deliver
        from opsagent.render.tables import conversations_json, conversations_text

        used = history.conversations()
        if output_format is PlainFormat.JSON:
            deliver(conversations_json(used, zone), Format.JSON)
        elif used:
            deliver(conversations_text(used, zone, all_contexts), Format.TERMINAL)
        else:
            stderr.say("No conversation found." + elsewhere(all_contexts))


def forget(
    name: Annotated[str, Argument(metavar="NAME", help="As given to --conversation.")],
    demo: Annotated[bool, Option("--demo", help="The demo's of that name.")] = False,
    context: options.ContextFlag = None,
) -> None:
    """Erase what a named conversation remembers."""
    with opened(context) as (history, _, stderr):
        keys = [k for k in history.conversations() if (k.name, k.demo) == (name.strip(), demo)]
        if not keys:
            raise UsageError(
                f"This context has no {'demo ' * demo}conversation {name!r}.",
                "See `opsagent history conversations`. One of the demo needs --demo.",
            )
        history.forget(keys)
        stderr.say(f"Forgot the conversation {keys[0].name}.")
