"""Appends every event of a run to a file, as JSON lines."""

import json
import os
import re
import threading
import time
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel

from opsagent.domain.events import Begun, Event, QuestionAsked, RunFailed, RunStarted, Waited
from opsagent.errors import OutputError, UsageError

_ONLY_FOR_TRACES = ("step", "failure")


class AuditLog:
    def __init__(self, path: Path) -> None:
        self._path, self._trace_id = path, ""
        self._failure: OSError | None = None
        self._lock = threading.Lock()
        try:
            # Masked, but it still holds log lines.
            self._file: int | None = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            problem = f"Cannot write {path}: {error.strerror}."
            raise UsageError(problem, "Check the path given to --audit.") from error

    def __call__(self, event: Event) -> None:
        if isinstance(event, RunStarted | QuestionAsked):
            self._trace_id = event.trace_id
        if isinstance(event, Begun | Waited | RunFailed):
            return  # only for traces and progress: an exchange is logged when it ends
        names = [field.name for field in fields(event) if field.name not in _ONLY_FOR_TRACES]
        record = {
            "time": datetime.fromtimestamp(time.time(), UTC).isoformat(timespec="milliseconds"),
            "trace_id": self._trace_id,
            "event": re.sub(r"(?<=.)(?=[A-Z])", "_", type(event).__name__).lower(),
            **{name: getattr(event, name) for name in names},
        }
        line = json.dumps(record, default=BaseModel.model_dump, ensure_ascii=False) + "\n"
        with self._lock:
            try:
                if self._file is not None:
                    os.write(self._file, line.encode(errors="replace"))
            except OSError as error:  # a full disk must not cost the report
                self._failure = error

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
            self._file = None
        if self._failure:
            raise OutputError(
                f"The audit log {self._path} is incomplete: {self._failure.strerror}."
            )
