"""`opsagent ask`. The work is imported only once the flags have been read."""

from typing import Annotated

import typer
from typer import Argument

from opsagent.cli.exits import exiting_cleanly
from opsagent.cli.flags import taking_flags
from opsagent.cli.talk import ChatFlags, begin, put

ASK_EXAMPLES = """\b
Examples:
  opsagent ask "what is our runbook for pool exhaustion?" --demo
  opsagent ask "what was order-service's p99 yesterday?" --demo --conversation night
  opsagent ask "and the payment service?" --demo --conversation night

\b
Exit codes: 0 answered, also with "not covered" or a question back, 2 wrong usage,
3 every role failed or had no data, 4 output not written, 70 internal fault, 130 interrupted.
"""


@taking_flags
def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="In English or Chinese.")],
    flags: ChatFlags,
) -> None:
    with exiting_cleanly() as stderr:
        raise typer.Exit(put(question, begin(flags, stderr), flags, stderr, indent=2))
