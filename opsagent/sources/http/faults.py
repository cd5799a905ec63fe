"""Puts a server's failures into words: the address, the cause and the fix."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import requests

from opsagent.errors import QueryRefusedError, SourceError
from opsagent.sources.http.connection_faults import cause_and_fix
from opsagent.sources.http.reply import HttpReply
from opsagent.util.text import one_line
from opsagent.util.units import duration

_GRAFANA_PROXY = "/api/datasources/proxy/"
_API_PATH = re.compile(r"(?<!/)(?:/loki|(?:/loki)?/api/v[12](?:/[\w/]*)?)$")
_WITH_A_FLAG = ("Prometheus", "Loki", "Alertmanager")
_SHORTER = "A shorter window may fit the server's limits."


@dataclass(frozen=True)
class ErrorMessages:
    product: str
    name: str
    mask: Callable[[str], str]
    context: str | None = None

    def unreachable(self, error: BaseException) -> SourceError:
        through = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
        cause, fix = cause_and_fix(error, self._check, self.quote)
        return SourceError(f"Cannot reach {self.name}{through}: {cause}.", fix)

    def refused(self, reply: HttpReply) -> SourceError:
        if reply.location or (reply.redirected_to and reply.status == 404):
            return self._redirected(reply)
        if reply.url_too_long:
            return self.too_long(reply)
        if reply.refuses_query and not re.search("no org id|HTTPS (server|port)", reply.opening):
            return QueryRefusedError(self._answered(reply), _SHORTER, self.quote(reply.words, 2000))
        return SourceError(self._answered(reply), self._grafana_fix(reply) or self._fix(reply))

    def too_long(self, reply: HttpReply) -> QueryRefusedError:
        post = "" if reply.url_too_long else ", and a POST was refused"
        said = f"the query is too long for a URL{post}: {self.quote(reply.words, 2000)}"
        problem = f"{self._answered(reply)} The query is too long for a URL{post}."
        return QueryRefusedError(problem, "Allow POST or longer URLs at its gateway.", said)

    def too_late(self, reply: HttpReply, wait: float) -> SourceError:
        problem = f"{self._answered(reply)} It asks for a wait of {duration(wait)}"
        return SourceError(f"{problem}, which is past the deadline.", "Try again after that.")

    def too_large(self, amount: str) -> SourceError:
        return SourceError(
            f"{self.name} sent {amount} in one answer.", "Ask about a shorter window."
        )

    def not_json(self, reply: HttpReply) -> SourceError:
        if not reply.opening.startswith("{"):
            return self.not_an_answer(reply)
        return SourceError(
            f"{self.name} did not answer as {self.product}'s API does; its JSON is cut off or "
            f"damaged ({len(reply.body):,} bytes).",
            "Try again, and check any proxy in between.",
        )

    def not_an_answer(self, reply: HttpReply) -> SourceError:
        if reply.redirected_to:
            return self._redirected(reply)
        said = self.quote(reply.words) or "nothing"
        return SourceError(
            f"{self.name} did not answer as {self.product}'s API does; it sent: {said}.",
            self._grafana_fix(reply)
            or f"{self._check('url')}; if a login guards it, set {self.setting('token')}.",
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Guards code that takes an answer apart."""
        try:
            yield
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise self.not_an_answer(HttpReply(200, b"JSON of another shape")) from error

    def quote(self, text: str, limit: int = 200) -> str:
        # Masked before it is cut, or half a secret could slip through.
        line = one_line(self.mask(text))
        # Some servers repeat the whole query first, and give the cause last.
        return line if len(line) <= limit else f"{line[: limit // 2]}…{line[-limit // 2 :]}"

    def _answered(self, reply: HttpReply) -> str:
        said = self.quote(reply.words)
        return f"{self.name} answered {reply.status}{f' ({said})' if said else ''}."

    def _redirected(self, reply: HttpReply) -> SourceError:
        target = self.quote(re.split("[?#;]", reply.location or reply.redirected_to)[0])
        return SourceError(
            f"{self.name} redirects to {target}.",
            self._grafana_fix(reply)
            or f"{self._check('url')}; if that is a login page, set {self.setting('token')}.",
        )

    def _fix(self, reply: HttpReply) -> str:
        if "no org id" in reply.words:
            return f"Set {self.setting('tenant')}."
        if reply.status == 400:
            return f"{self._check('url')}: should it be https://?"
        if reply.status in (401, 403):
            return f"{self._check('token')}, or {self.setting('username')} and its password."
        if reply.status == 407:
            return f"{self._check('proxy')}, or HTTP_PROXY: the proxy wants a user and password."
        if reply.timed_out:
            return "The query timed out there; ask about a shorter window."
        if reply.status == 429:
            return f"It is overloaded; try again, or lower {self.setting('max_in_flight')}."
        if reply.status >= 500:
            return "It is overloaded or unwell; try again, or see its logs."
        if own := _API_PATH.search(self.name):
            return f"{self._check('url')}: try it without {own[0]}, which opsagent adds itself."
        return f"{self._check('url')}: the base address, with any prefix."

    def _grafana_fix(self, reply: HttpReply) -> str:
        if not reply.from_grafana or _GRAFANA_PROXY in self.name:
            return ""
        return (
            f"This looks like Grafana. Add {_GRAFANA_PROXY}uid/UID to its base address, with the "
            f"data source's UID, and set {self.setting('token')} to a service account's token."
        )

    def _check(self, key: str) -> str:
        has_flag = key == "url" and self.product in _WITH_A_FLAG and not self.context
        flag = f"--{self.product.lower()} or " * has_flag
        return f"Check {flag}{self.setting(key)}"

    def setting(self, key: str) -> str:
        if self.context:  # which ignores the variables
            return f"contexts.{self.context}.{self.product.lower()}.{key}"
        return f"OPSAGENT_{self.product}_{key}".upper()
