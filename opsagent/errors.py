"""The exceptions that opsagent raises, and checks for its optional extras.

Each exception has a problem and a fix. The command line maps its class to an exit code.
"""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

_MODULES_OF_EXTRA = {
    "server": ("fastapi", "prometheus_client", "uvicorn"),
    "mcp": ("mcp", "mcp_types"),
    "otel": ("opentelemetry.sdk", "opentelemetry.exporter.otlp"),
}


class OpsagentError(Exception):
    """An error that the user can act on: `problem` says what went wrong, and `fix` what to do."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem = problem
        self.fix = fix


class UsageError(OpsagentError):
    """A wrong flag, setting, question or input file."""


class NoSourceError(UsageError):
    """No source of metrics or logs is configured."""


class SourceError(OpsagentError):
    """A server could not be reached, or its answer was unusable."""


class NoWindowError(OpsagentError):
    """The window is unknown, because the source that was asked for its start failed."""


class QueryRefusedError(SourceError):
    """A working server rejected one query. Other queries may still succeed."""

    def __init__(self, problem: str, fix: str = "", server_message: str = "") -> None:
        super().__init__(problem, fix)
        self.server_message = server_message  # the server's error message, masked


class AnswerTooLargeError(SourceError):
    """A working server sent more in one answer than is safe to hold in memory."""


class OutOfTimeError(OpsagentError):
    """A deadline passed, or the work was cancelled."""


class ModelError(OpsagentError):
    """A model call failed, or its answer was unusable. The caller falls back to rules."""


class ModelDownError(ModelError):
    """The model is unavailable for the rest of the run."""


class PromptTooLongError(ModelError):
    """A prompt exceeds the model's context. Build it again for `Session.max_prompt_tokens`."""


class ToolRefusedError(OpsagentError):
    """A model's tool call was rejected. The message tells the model what to change."""


class OutputError(OpsagentError):
    """A report was made but could not be written."""


def is_installed(extra: str) -> bool:
    """Return whether the packages of an optional extra, such as `server`, are installed."""
    try:
        return all(map(find_spec, _MODULES_OF_EXTRA[extra]))
    except ModuleNotFoundError:  # raised when the parent of a dotted name is missing
        return False


def install_command(extra: str) -> str:
    """Return the shell command that installs an optional extra in this environment.

    It lists the extra's packages instead of `opsagent[extra]`, because on a package index the name
    opsagent may belong to someone else.
    """
    from importlib.metadata import distribution  # slow to import, and `--help` does not need it

    installed = distribution("opsagent")
    requirements = (requirement.partition(";") for requirement in installed.requires or ())
    packages = [
        name.strip()
        for name, _, marker in requirements
        if extra in marker.replace("'", '"').split('"')
    ]
    if Path(sys.prefix, "pipx_metadata.json").exists():
        return shlex.join(["pipx", "inject", Path(sys.prefix).name, *packages])
    if (installed.read_text("INSTALLER") or "").strip() == "uv":
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *packages])
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])
