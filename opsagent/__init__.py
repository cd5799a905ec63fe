"""Finds the cause of an incident. For this API, see docs/reference/python.md."""

from opsagent.version import __version__ as __version__

__all__ = [
    "Answer", "OpsagentError", "OutputError", "Report", "UsageError", "Verdict", "ask",
    "investigate",
]  # fmt: skip

TYPE_CHECKING = False  # spares the import of typing; checkers take the name as true
if TYPE_CHECKING:
    from opsagent.api import ask, investigate
    from opsagent.domain.answer import Answer
    from opsagent.domain.diagnosis import Verdict
    from opsagent.domain.report import Report
    from opsagent.errors import OpsagentError, OutputError, UsageError
else:
    _MODULES = {
        "Answer": "domain.answer",
        "OpsagentError": "errors",
        "OutputError": "errors",
        "Report": "domain.report",
        "UsageError": "errors",
        "Verdict": "domain.diagnosis",
        "ask": "api",
        "investigate": "api",
    }

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
