"""Keeps what OpenTelemetry logs in one thread off standard error, to be told in one line."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_LIBRARY = logging.getLogger("opentelemetry")
# Its messages are long, and this is what they come to.
_REASONS = (
    re.compile(r"Connection (refused|aborted)|CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER"),
    re.compile(r"(?<=code: )[45]\d\d, reason:[A-Za-z ]{0,40}|(?<=StatusCode\.)[A-Z_]+"),
    re.compile(r"Failed to resolve|(?<=Transient error )[A-Za-z ]{1,40}(?= encountered)"),
    re.compile(r"timed out|(?<=due to )timeout"),
)


class _LogCapture(logging.Handler):
    def __init__(self, complaints: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._complaints, self._thread = complaints, threading.get_ident()

    def emit(self, record: logging.LogRecord) -> None:
        if threading.get_ident() == self._thread:
            self._complaints.append(record.getMessage())
        elif logging.lastResort and _LIBRARY.handlers == [self] and not logging.root.handlers:
            logging.lastResort.handle(record)  # a host program's, which this handler would hide


@contextmanager
def collected(complaints: list[str]) -> Iterator[None]:
    _LIBRARY.addHandler(handler := _LogCapture(complaints))
    try:
        yield
    finally:
        _LIBRARY.removeHandler(handler)


def reason_in(complaints: str) -> str | None:
    found = (match[0] for reason in _REASONS if (match := reason.search(complaints)))
    return next((one.replace(", reason:", "").strip() for one in found), None)
