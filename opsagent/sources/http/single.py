"""One request that may change something, so it is neither repeated nor redirected."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from urllib3.exceptions import HTTPError

from opsagent.errors import OutOfTimeError, SourceError
from opsagent.sources.http.abortable import cut_when_cancelled
from opsagent.sources.http.bodies import read_body
from opsagent.sources.http.endpoint import HttpClient
from opsagent.sources.http.exchange import CONNECT_SECONDS, RequestSender
from opsagent.sources.http.reply import HttpReply
from opsagent.util.concurrency import Deadline, within
from opsagent.util.units import duration


class NoAnswerError(SourceError):
    def __init__(self, problem: str, fix: str, *, was_sent: bool) -> None:
        super().__init__(problem, fix)
        self.was_sent = was_sent  # so the server may have acted on it


class _Body:
    """Knows whether it was ever asked for, which happens only once there is a connection."""

    def __init__(self, payload: object) -> None:
        self._data, self.was_read = json.dumps(payload, default=str).encode(), False

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[bytes]:
        self.was_read = True
        yield self._data


def post_once(
    server: HttpClient, url: str, payload: object, headers: Mapping[str, str], seconds: float
) -> HttpReply:
    """Returns an answer of any status, and raises `NoAnswerError` where there is none."""
    body, deadline = _Body(payload), Deadline(seconds)

    def post() -> HttpReply:
        options: dict[str, Any] = server.request_options() | {
            "data": body,
            "headers": {"content-type": "application/json", **headers},
            "stream": True,
            "timeout": (CONNECT_SECONDS, seconds + 1),
        }
        # A connection that is reused may have been dropped, which would look like a lost answer.
        with (
            closing(server.adapter),
            cut_when_cancelled(deadline),
            RequestSender(server, deadline).post(url, **options) as raw,
        ):
            said = read_body(raw, server, deadline)
        location = raw.headers["location"] if raw.is_redirect else ""
        wait = raw.headers.get("retry-after", "")
        return HttpReply(raw.status_code, said, wait, location, headers=raw.headers)

    try:
        return within(deadline, post)
    except OutOfTimeError:
        failure = SourceError(f"{server.name} did not answer within {duration(seconds)}.")
    except SourceError as too_large:
        failure = SourceError(too_large.problem)
    except (OSError, ValueError, HTTPError) as error:
        failure = server.faults.unreachable(error)
    # With no cause attached, since `requests` puts the whole address into its errors.
    raise NoAnswerError(failure.problem, failure.fix, was_sent=body.was_read)
