"""Sends one request through the `openai` package, which retries it. A thread can abort it."""

import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from opsagent.llm.chat import Json
from opsagent.util.concurrency import Deadline, parse_retry_after

_MAX_BODY_BYTES = 2 * 1024 * 1024
_MAX_WAIT_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class RawResponse:
    status: int  # 0 if no response came; the body then says why
    body: bytes


def post(
    url: str, key: str, headers: dict[str, str], request: Json, deadline: Deadline
) -> RawResponse:
    with ExitStack() as cleanup:

        def watch(event: str, info: Json) -> None:
            # The library's timeout is per read, so close the socket to stop a trickling server.
            if event.endswith("connect_tcp.complete"):
                sock = cleanup.enter_context(info["return_value"].get_extra_info("socket").dup())
                cleanup.enter_context(deadline.aborting(lambda: _shut_down(sock)))

        def trace(outgoing: Any) -> None:
            deadline.check()
            outgoing.extensions["trace"] = watch

        def limit_wait(incoming: Any) -> None:
            # The library would wait for minutes, and a report by the rules is better than that.
            wait = parse_retry_after(incoming.headers.get("retry-after", "")) or 0
            if wait >= min(_MAX_WAIT_SECONDS, deadline.remaining):
                incoming.headers["x-should-retry"] = "false"

        parts = urlsplit(url)
        client = openai.OpenAI(
            base_url=parts._replace(query="").geturl(),
            default_query=dict(parse_qsl(parts.query)),  # Azure's api-version
            api_key=key or "none",  # the library insists on one
            default_headers=headers,
            timeout=deadline.remaining + 1,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [trace], "response": [limit_wait]}
            ),
        )
        return _send(cleanup.enter_context(client), request)


def _send(client: openai.OpenAI, request: Json) -> RawResponse:
    # Streamed, because the library would read an endless answer into memory.
    completions = client.chat.completions.with_streaming_response
    try:
        with completions.create(
            model=request["model"], messages=request["messages"], extra_body=request
        ) as response:
            body = bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > _MAX_BODY_BYTES:
                    return RawResponse(0, b"its answer did not end")
            return RawResponse(response.status_code, bytes(body))
    except openai.APIStatusError as error:
        return RawResponse(error.status_code, str(error.body or "").encode(errors="replace"))
    except Exception as error:  # noqa: BLE001 - a broken body raises the HTTP library's own errors
        cause = error.__cause__ or error
        return RawResponse(0, (str(cause) or type(cause).__name__).encode(errors="replace"))


def _shut_down(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
