"""Gets one query answered: waits its turn, follows safe redirects, falls back to POST, retries."""

from dataclasses import replace
from typing import Any
from urllib.parse import urlencode, urljoin, urlsplit

import requests
from requests.adapters import BaseAdapter
from urllib3.exceptions import HTTPError

from opsagent.sources.http.abortable import cut_when_cancelled
from opsagent.sources.http.bodies import read_body
from opsagent.sources.http.connection_faults import was_dropped
from opsagent.sources.http.endpoint import HttpClient
from opsagent.sources.http.reply import HttpReply
from opsagent.util.concurrency import Deadline, asked_wait, backoff

# Well inside the ten seconds of scoping, so that a dead server is named as such.
CONNECT_SECONDS = 4.0
FIRST_WAIT_SECONDS = 0.4
_RETRIES, _RETRIES_WHEN_BUSY, _MAX_REDIRECTS = 2, 3, 4
_POST_REFUSALS = (403, 404, 405, 413, 414, 431, 501)

Params = dict[str, Any]


class RequestSender(requests.Session):
    def __init__(self, server: HttpClient, deadline: Deadline) -> None:
        super().__init__()
        self._server, self._deadline = server, deadline
        self.auth = server.sign  # as `auth`, so that ~/.netrc cannot replace the credentials

    def get_adapter(self, url: str) -> BaseAdapter:
        return self._server.adapter

    def get_redirect_target(self, resp: requests.Response) -> None:
        """`requests` would follow to any host, and take the extra headers along."""

    def ask(self, url: str, params: Params) -> HttpReply:
        """Returns only a 200."""
        reply = self._get_or_post(url, params)
        if reply.status != requests.codes.ok:
            raise self._server.faults.refused(reply)
        return reply

    def _get_or_post(self, url: str, params: Params) -> HttpReply:
        lessons, length = self._server.lessons, len(url) + len(urlencode(params, doseq=True))
        get_only = "/label/" in url and url.endswith("/values")
        if get_only or length < lessons.refused_url_length:
            reply = self._retrying("GET", url, params)
            if get_only or not reply.url_too_long:
                return reply
            lessons.refused_url_length = min(lessons.refused_url_length, length)
        reply = self._retrying("POST", url, params)
        if reply.status in _POST_REFUSALS:
            raise self._server.faults.too_long(reply)
        return reply

    def _retrying(self, method: str, url: str, params: Params) -> HttpReply:
        server, retries = self._server, 0
        while True:
            try:
                reply = self._attempt(method, url, params)
            except (OSError, ValueError, HTTPError) as error:
                self._deadline.check()
                # A server may close an idle connection just as we reuse it.
                if retries or not was_dropped(error):
                    raise server.faults.unreachable(error) from error
            else:
                if not (reply.may_pass and self._waited(reply, retries)):
                    return reply
            retries += 1

    def _waited(self, reply: HttpReply, retries: int) -> bool:
        lessons, busy = self._server.lessons, reply.status == requests.codes.too_many_requests
        if retries >= (_RETRIES_WHEN_BUSY if busy else _RETRIES):
            lessons.retries_help = False
            return False
        asked, left = asked_wait(reply.retry_after), self._deadline.remaining
        if asked and asked >= left:
            raise self._server.faults.too_late(reply, asked)
        wait = backoff(retries, FIRST_WAIT_SECONDS, asked)
        if wait >= left or not (retries or lessons.retries_help):
            return False
        self._deadline.sleep(wait)
        return True

    def _attempt(self, method: str, url: str, params: Params) -> HttpReply:
        gate = self._server.gate
        with gate.entered(self._deadline):
            reply = self._following(method, url, params)
            if reply.status == requests.codes.too_many_requests:
                gate.narrow()
            elif reply.status == requests.codes.ok:
                gate.note_answer()
                self._server.lessons.retries_help = True
            return reply

    def _following(self, method: str, url: str, params: Params) -> HttpReply:
        reply = self._send(method, url, params)
        for _ in range(_MAX_REDIRECTS):
            if not (target := reply.location and _safe_target(url, reply.location)):
                break
            # A GET's parameters are in the new address.
            moved = self._send(method, target, params if method == "POST" else {})
            url, reply = target, replace(moved, redirected_to=reply.location)
        return reply

    def _send(self, method: str, url: str, params: Params) -> HttpReply:
        server, deadline = self._server, self._deadline
        # The extra second lets the scheduler, which knows the task, be the one to call time.
        patience = deadline.remaining + 1
        options: dict[str, Any] = server.request_options() | {
            "data" if method == "POST" else "params": params,
            "stream": True,
            "timeout": (min(CONNECT_SECONDS, patience), patience),
        }
        with cut_when_cancelled(deadline), self.request(method, url, **options) as raw:
            body = read_body(raw, server, deadline)
        deadline.check()
        location = raw.headers["location"] if raw.is_redirect else ""
        return HttpReply(raw.status_code, body, raw.headers.get("retry-after", ""), location)


def _safe_target(url: str, location: str) -> str | None:
    try:
        old, new = urlsplit(url), urlsplit(urljoin(url, location))
        usual = 443 if old.scheme == "https" else 80
        same = (old.scheme, old.port or usual) == (new.scheme, new.port or usual)
        port = f":{new.port}" if new.port else ""
    except ValueError:
        return None
    if old.hostname != new.hostname or not (same or (old.scheme, new.scheme) == ("http", "https")):
        return None
    # Rebuilt from our own host name, since parsers disagree about where an odd address leads.
    host = f"[{old.hostname}]" if ":" in (old.hostname or "") else old.hostname
    return new._replace(netloc=f"{host}{port}").geturl()
