"""Turns every error into a status, a problem and a fix."""

import re

from opsagent.errors import OpsagentError, UsageError

_AGAIN = {"Retry-After": "10"}
_FLAG = re.compile(r"--(at|since|start|end|service|conversation)\b")


class HttpError(OpsagentError):
    def __init__(
        self, status: int, problem: str, fix: str, headers: dict[str, str] | None = None
    ) -> None:
        super().__init__(problem, fix)
        self.status = status
        self.headers = headers or (_AGAIN if status in (429, 503) else {})


def refusal_for(error: BaseException) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if isinstance(error, UsageError):
        return HttpError(422, _with_fields(error.problem), _with_fields(error.fix))
    if isinstance(error, OpsagentError):
        return HttpError(503, error.problem, error.fix)
    return HttpError(
        500,
        f"A fault in opsagent itself ({type(error).__name__}).",
        "Please report it, with the trace that the server logs under OPSAGENT_DEBUG=1.",
    )


def _with_fields(text: str) -> str:
    """A caller has fields where the command has flags."""
    return _FLAG.sub(lambda flag: "`services`" if flag[1] == "service" else f"`{flag[1]}`", text)
