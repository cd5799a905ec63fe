"""Runs git so that a repository's own settings can start no program and reach no server."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from opsagent.plugin import Context, SourceError, one_line

_MAX_BYTES = 16 * 2**20
_SETTINGS = (
    "core.fsmonitor=false",
    f"core.hooksPath={os.devnull}",
    "log.showSignature=false",
    "protocol.allow=never",
    "i18n.logOutputEncoding=UTF-8",
    "diff.relative=false",
)
# A partial clone would fetch what it lacks. An empty list allows no protocol.
_VARIABLES = {"GIT_NO_LAZY_FETCH": "1", "GIT_ALLOW_PROTOCOL": "", "GIT_TERMINAL_PROMPT": "0"}


def shown(repository: Path, arguments: Sequence[str]) -> str:
    return shlex.join(["git", "-C", str(repository), *arguments])


def git(repository: Path, arguments: Sequence[str], context: Context) -> str:
    command = ["git", "--no-pager", "--no-optional-locks", "-C", str(repository)]
    command += [word for setting in _SETTINGS for word in ("-c", setting)]
    with context.querying(f"git in {repository}", shown(repository, arguments)) as size:
        output, failure = _run([*command, *arguments], context)
        size["bytes"] = len(output)
        if len(output) > _MAX_BYTES:
            problem = f"git gave over {_MAX_BYTES // 2**20} MiB for {repository}."
            raise SourceError(problem, "Ask about a shorter window.")
        if failure is not None:
            problem = f"git could not read {repository}: {one_line(failure, 200).rstrip('.')}."
            raise SourceError(problem, "Check changes.repository and changes.branch.")
        return output.decode("utf-8", "replace")


def _run(command: list[str], context: Context) -> tuple[bytes, str | None]:
    """Its output, and what it said where it failed."""
    # GIT_DIR and its kin would point it at another repository.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    with tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=inherited | _VARIABLES,
            )
        except (OSError, ValueError) as error:
            fix = "Install git, or unset changes.repository."
            raise SourceError(f"Could not start git: {error}.", fix) from None
        with process:
            try:
                with context.deadline.aborting(process.kill):
                    output = process.stdout.read(_MAX_BYTES + 1) if process.stdout else b""
                    if len(output) <= _MAX_BYTES:
                        process.wait()
            finally:
                process.kill()
        context.deadline.check()
        errors.seek(0)
        said = errors.readline(1000).decode("utf-8", "replace")
        return output, said if process.returncode else None
