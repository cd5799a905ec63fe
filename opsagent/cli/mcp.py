"""`opsagent mcp`. The work is imported only once the flags have been read."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from opsagent.app.options import RunOptions
from opsagent.cli.console import exiting_cleanly
from opsagent.cli.options import with_flags
from opsagent.errors import UsageError, install_command, is_installed

EXAMPLES = """\b
Examples:
  opsagent mcp --demo
  opsagent mcp --prometheus http://localhost:9090 --loki http://localhost:3100

\b
An MCP client starts this command, and speaks to it on standard input and output.
Exit codes: 0 the client closed its end, 2 wrong usage, 70 internal fault.
"""


@with_flags("sources", "alertmanager")
def mcp(options: RunOptions) -> None:
    with exiting_cleanly() as stderr:
        if not is_installed("mcp"):
            raise UsageError(
                "`opsagent mcp` needs the mcp extra, which is not installed.",
                f"Install it with: {install_command('mcp')}",
            )
        if Path("-") in options.paths:
            raise UsageError("Standard input carries the protocol.", "Give --from a file.")
        from opsagent.app.runtime import ServerRuntime
        from opsagent.mcp.server import serve_stdio

        with redirect_stdout(sys.stderr):  # a plugin may print
            runtime = ServerRuntime(options)
            stderr.mask = runtime.mask
            runtime.require_sources()
        if sys.stdin.isatty():
            print("Waiting for an MCP client on standard input. Ctrl-D ends it.", file=sys.stderr)
        serve_stdio(runtime)
