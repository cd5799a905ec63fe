"""Sends one request to a chat-completions endpoint. Another thread can abort it."""

import socket
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import openai

from opsagent.llm.chat import Json
from opsagent.util.concurrency import Deadline

_MAX_BODY_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class RawResponse:
    status: int  # 0 if no response came; the body then says why
    body: bytes
    retry_after: str = ""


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
            outgoing.extensions["trace"] = watch

        parts = urlsplit(url)
        client = openai.OpenAI(
            base_url=parts._replace(query="").geturl(),
            default_query=dict(parse_qsl(parts.query)),  # Azure's api-version
            api_key=key or "none",  # the library insists on one
            default_headers=headers,
            max_retries=0,
            timeout=deadline.remaining + 1,
            http_client=openai.DefaultHttpxClient(
                follow_redirects=False, event_hooks={"request": [trace]}
            ),
        )
        return _send(cleanup.enter_context(client), request)


def _send(client: openai.OpenAI, request: Json) -> RawResponse:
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
        text = str(error.body or "").encode(errors="replace")
        return RawResponse(error.status_code, text, error.response.headers.get("retry-after", ""))
    except Exception as error:  # noqa: BLE001 - a broken body raises the HTTP library's own errors
        cause = error.__cause__ or error
        return RawResponse(0, (str(cause) or type(cause).__name__).encode(errors="replace"))


def _shut_down(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
