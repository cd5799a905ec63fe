"""`opsagent serve`. The work is imported only once the flags have been read."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from typer import Option

from opsagent.cli.console import exiting_cleanly
from opsagent.cli.options import PublishTo, SourceFlags, option, taking_flags
from opsagent.errors import UsageError

EXAMPLES = """\b
Examples:
  opsagent serve --demo
  opsagent serve --prometheus http://localhost:9090 --publish slack

\b
Exit codes: 0 stopped by SIGTERM or Ctrl-C, 2 wrong usage or the address cannot be used,
4 the history cannot be written, 70 internal fault.
"""


@dataclass(kw_only=True)
class ServeFlags(SourceFlags):
    host: Annotated[
        str,
        Option("--host", metavar="ADDRESS", help="Beyond loopback, needs OPSAGENT_SERVER_TOKEN."),
    ] = "127.0.0.1"
    port: Annotated[
        int, Option("--port", metavar="PORT", min=0, max=65535, help="0 picks a free one.")
    ] = 8000
    publish: Annotated[
        list[PublishTo] | None,
        option("--publish", "WHERE", "Send alerts' reports to slack, jira or webhook. Repeatable."),
    ] = None


@taking_flags
def serve(flags: ServeFlags) -> None:
    with exiting_cleanly() as stderr, redirect_stdout(sys.stderr):  # a plugin may print
        from opsagent.errors import install_command, is_installed

        if not is_installed("server"):
            raise UsageError(
                "`opsagent serve` needs the server extra, which is not installed.",
                f"Install it with: {install_command('server')}",
            )
        from opsagent.app.runtime import ServerRuntime
        from opsagent.render.progress import showing_reading
        from opsagent.server.app import run

        desk = ServerRuntime(flags.choices(save=True, save_simulated=True))
        stderr.mask = lambda text: desk.mask(text)  # it has yet to learn the token
        destinations = [one.value for one in flags.publish or ()]
        run(desk, flags.host, flags.port, destinations, partial(showing_reading, sys.stderr))
