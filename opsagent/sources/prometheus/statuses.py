"""Says which labels hold a request's status, and which statuses mean failure.

Every library spells these differently, so one set of patterns serves them all, in any letter case.
"""

import re
from collections.abc import Collection, Iterator, Sequence

from opsagent.sources.matchers import REJECTED, SUCCEEDED, quoted
from opsagent.sources.metric_names import outcome_of, words_for, words_in

HTTP_STATUS_LABELS = (
    *("code", "status", "status_code", "statuscode", "http_status", "http_status_code"),
    *("response_code", "http_response_status_code"),
)
USUAL_LABELS = (*HTTP_STATUS_LABELS, "grpc_code", "grpc_status", "rpc_response_status_code")
# OpenTelemetry sets this label only on a request that did not succeed.
ERROR_TYPE = "error_type"

HTTP_STATUS = r"[1-5](\d\d|xx)"
_FAILED = (
    r"5(\d\d|xx)|(status_code_|internal_)?(server_)?err(ors?)?|fail(ed|ures?)?|time[d_ ]*outs?"
    "|exception|panic|internal|(service_)?unavailable|deadline_?exceeded|resource_?exhausted"
    "|unimplemented|data_?loss"
)
# Outside RPC these mean other things: a status of 2 may stand for 2xx.
_RPC_FAILED = "unknown|aborted|2|4|8|10|12|13|14|15"
# A proxy may put the statuses of both protocols in one label, and say in another which it is.
_PROTOCOL, _IS_RPC = "protocol", '=~"(?i).*rpc.*"'
_YES, _NO = "true|yes|1", "false|no|0"


def is_status_label(label: str) -> bool:
    """Return whether a label's name allows that it holds a status, as `httpStatusCode` does."""
    words = set(words_in(label))
    holds = words & words_for("status") or _flag(label) is not None
    return label == ERROR_TYPE or bool(holds and not words & words_for("other-status"))


def known_statuses(label: str) -> str:
    """Return a pattern for the values of this label that are understood, in any letter case."""
    if label == ERROR_TYPE:
        return ".+"
    if _flag(label) is not None:
        return f"{_YES}|{_NO}"
    numbers = r"|\d\d?" if _is_rpc(label) else ""
    return f"{HTTP_STATUS}|{SUCCEEDED}|{_FAILED}{numbers}"


def failed(labels: Sequence[str], subject: str, known: Collection[str]) -> Iterator[str]:
    """Yield matchers, any of which marks a failure.

    `subject` holds the metric's name and protocol, and `known` all labels of the server.
    """
    for label in labels:
        if label == ERROR_TYPE:
            yield _matcher(label, "!~", f"|none|{REJECTED}")
        elif (success := _flag(label)) is not None:
            yield _matcher(label, "=~", _NO if success else _YES)
        elif _is_rpc(f"{label} {subject}"):
            yield _matcher(label, "=~", f"{_FAILED}|{_RPC_FAILED}")
        else:
            yield _matcher(label, "=~", _FAILED)
            if _PROTOCOL in known:
                yield f"{_matcher(label, '=~', _RPC_FAILED)},{_PROTOCOL}{_IS_RPC}"


def rejected(labels: Sequence[str], subject: str, known: Collection[str]) -> Iterator[str]:
    """Yield matchers, any of which marks a request that was refused or abandoned."""
    for label in (label for label in labels if _flag(label) is None):
        # To HTTP, 0 is a request that got no response. Anywhere else it is a success.
        context = f"{label} {subject}"
        if _is_rpc(context) or "http" not in context.lower():
            yield _matcher(label, "=~", REJECTED)
        elif _PROTOCOL in known:
            yield _matcher(label, "=~", REJECTED)
            yield f'{label}="0",{_PROTOCOL}{_IS_RPC.replace("=~", "!~")}'
        else:
            yield _matcher(label, "=~", f"{REJECTED}|0")


def not_understood(labels: Sequence[str], succeeded: str) -> str:
    """Return matchers for the series in which no label shows a success or a rejection."""
    usual, flags = f"{succeeded}|{REJECTED}", f"{_YES}|{_NO}"
    return ",".join(_matcher(key, "!~", usual if _flag(key) is None else flags) for key in labels)


def required_by(matchers: Sequence[str]) -> tuple[str, ...]:
    """Return the labels of these failure matchers that a success has too."""
    found = (re.match(r"\s*(\w+)\s*=", matcher) for matcher in matchers)
    return tuple(dict.fromkeys(match[1] for match in found if match))


def _flag(label: str) -> bool | None:
    """Return True for a label such as `success`, False for one such as `is_error`, or else None."""
    words = words_in(label)
    return outcome_of(words[-1]) if words else None


def _is_rpc(text: str) -> bool:
    return "rpc" in text.lower()


def _matcher(label: str, operator: str, pattern: str) -> str:
    return f"{label}{operator}{quoted(f'(?i){pattern}')}"
