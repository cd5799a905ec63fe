"""`opsagent serve`. The work is imported only once the flags have been read."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Annotated

from typer import Option

from opsagent.app.options import RunOptions
from opsagent.cli.console import exiting_cleanly
from opsagent.cli.options import PublishTo, option, with_flags
from opsagent.errors import UsageError, install_command, is_installed

EXAMPLES = """\b
Examples:
  opsagent serve --demo
  opsagent serve --prometheus http://localhost:9090 --publish slack

\b
Exit codes: 0 stopped by SIGTERM or Ctrl-C, 2 wrong usage or the address cannot be used,
4 the history cannot be written, 70 internal fault.
"""


@with_flags("sources")
def serve(
    options: RunOptions,
    host: Annotated[
        str,
        Option(
            "--host",
            metavar="ADDRESS",
            help="Listen here. Anything but loopback needs OPSAGENT_SERVER_TOKEN.",
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", metavar="PORT", min=0, max=65535, help="0 picks a free port.")
    ] = 8000,
    publish: Annotated[
        list[PublishTo] | None,
        option("--publish", "WHERE", "Send alerts' reports to slack, jira or webhook. Repeatable."),
    ] = None,
) -> None:
    with exiting_cleanly() as stderr, redirect_stdout(sys.stderr):  # a plugin may print
        if not is_installed("server"):
            raise UsageError(
                "`opsagent serve` needs the server extra, which is not installed.",
                f"Install it with: {install_command('server')}",
            )
        from opsagent.app.runtime import ServerRuntime
        from opsagent.render.progress import showing_reading
        from opsagent.server.app import run

        options = replace(options, save=True, save_simulated=True)
        runtime = ServerRuntime(options, partial(showing_reading, sys.stderr))
        stderr.mask = lambda text: runtime.mask(text)  # the mask is replaced when the token is read
        run(runtime, host, port, [name.value for name in publish or ()])
