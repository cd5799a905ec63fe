"""Reads and parses an answer in bounded memory."""

import json
from contextlib import ExitStack
from typing import Any

import requests

from opsagent.domain.events import Context
from opsagent.sources.http.endpoint import HttpClient
from opsagent.sources.http.reply import MAX_ERROR_BYTES, HttpReply
from opsagent.util.concurrency import Deadline

MAX_BODY_BYTES = 40 * 1024 * 1024
# Past this, a server's answers are read one at a time.
_LARGE_BYTES = 8 * 1024 * 1024
# Parsed, JSON takes 3 to 30 times its size, so the size alone is no bound.
_MAX_PARSED_BYTES = 128 * 1024 * 1024
_PARSED_COST = {b"[": 80, b"{": 190, b",": 55}
_MAX_WARNINGS = 5


def read_body(response: requests.Response, server: HttpClient, deadline: Deadline) -> bytes:
    """The limits count bytes after decompression, which urllib3 does a chunk at a time."""
    body, large = bytearray(), False
    with ExitStack() as turn:
        for chunk in response.iter_content(MAX_ERROR_BYTES):
            deadline.check()
            body += chunk
            if response.status_code != requests.codes.ok and len(body) >= MAX_ERROR_BYTES:
                break
            if len(body) > MAX_BODY_BYTES:
                body.clear()  # the traceback would keep it alive
                raise server.faults.too_large(f"over {MAX_BODY_BYTES >> 20} MiB")
            if len(body) > _LARGE_BYTES and not large:
                turn.enter_context(server.large_answers.entered(deadline))
                large = True
        return bytes(body)


def parse_json(reply: HttpReply, server: HttpClient) -> Any:
    if (
        sum(reply.body.count(mark) * cost for mark, cost in _PARSED_COST.items())
        > _MAX_PARSED_BYTES
    ):
        raise server.faults.too_large("more values than fit in memory")
    try:
        return json.loads(reply.body.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        raise server.faults.not_json(reply) from None


def parse_answer(reply: HttpReply, server: HttpClient, context: Context) -> dict[str, Any]:
    """In the envelope of Prometheus, which Loki uses too."""
    payload = parse_json(reply, server)
    if not isinstance(payload, dict) or payload.get("status") != "success":
        raise server.faults.not_an_answer(reply)
    for reason in _why_partial(payload)[:_MAX_WARNINGS]:
        text = f"{server.name} gave a partial answer: {server.faults.quote(reason)}"
        context.note_gap(text, partial=True)
    # Empty results come with no "data" at all from some servers.
    return {"data": None} | payload


def _why_partial(payload: dict[str, Any]) -> list[str]:
    warnings = payload.get("warnings") or []
    texts = map(str, warnings if isinstance(warnings, list) else [warnings])
    # PromQL's own remarks on a query do not mean that data is missing.
    reasons = [text for text in texts if not text.startswith("PromQL ")]
    if payload.get("isPartial") is True:
        reasons.append("some of its storage nodes did not answer (isPartial)")
    return reasons
