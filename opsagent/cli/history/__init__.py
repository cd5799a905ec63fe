"""`opsagent history`. The work is imported only once the flags have been read."""

import typer

from opsagent.cli.command import NoEchoCommand
from opsagent.cli.history import conversations, investigations

EXAMPLES = """\b
Examples:
  opsagent history list --service checkout --since 30d
  opsagent history resolve INC-20260918-01 --cause "a lock on orders" --fix "rolled back 2.14.0"

\b
Exit codes: 0 done, 2 wrong usage or no such id, 4 the history or the output cannot be used,
70 internal fault, 130 interrupted.
"""

app = typer.Typer(rich_markup_mode=None, no_args_is_help=True)
app.command("list", cls=NoEchoCommand)(investigations.list_investigations)
app.command("show", cls=NoEchoCommand)(investigations.show)
app.command("export", cls=NoEchoCommand)(investigations.export)
app.command("resolve", cls=NoEchoCommand)(investigations.resolve)
app.command("delete", cls=NoEchoCommand)(investigations.delete)
app.command("conversations", cls=NoEchoCommand)(conversations.list_conversations)
app.command("forget", cls=NoEchoCommand)(conversations.forget)
