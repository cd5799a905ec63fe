"""Puts a server's failures into words: the address, the cause and the fix."""

import json
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import requests

from opsagent.domain.errors import QueryRefusedError, SourceError
from opsagent.domain.text import one_line


@dataclass(frozen=True)
class Faults:
    product: str
    name: str
    mask: Callable[[str], str]

    @property
    def _variable(self) -> str:
        return f"OPSAGENT_{self.product.upper()}"

    @property
    def _check_address(self) -> str:
        return f"Check --{self.product.lower()} or {self._variable}_URL"

    def unreachable(self, error: BaseException) -> SourceError:
        through = " through the proxy" if isinstance(error, requests.exceptions.ProxyError) else ""
        while inner := error.__cause__ or error.__context__:
            error = inner
        fix = f"{self._check_address}, and that the server is running."
        match error:
            case ConnectionRefusedError():
                cause = "the connection was refused"
            case socket.gaierror():
                cause, fix = "the host name is unknown", f"{self._check_address}, and your VPN."
            case TimeoutError():
                cause, fix = "the connection timed out", f"{self._check_address}, and your VPN."
            case ssl.SSLCertVerificationError():
                cause = f"its certificate is not trusted ({error.verify_message})"
                fix = "Point REQUESTS_CA_BUNDLE at your CA's certificate."
            case ssl.SSLError():
                cause, fix = "TLS failed", f"{self._check_address}: should it be http://?"
            case _:
                cause = f"the connection broke ({self._quote(str(error) or repr(error))})"
        return SourceError(f"Cannot reach {self.name}{through}: {cause}.", fix)

    def refused(self, response: requests.Response, body: bytes) -> SourceError:
        status, said = response.status_code, self._said(body)
        problem = f"{self.name} answered {status}{f' ({said})' if said else ''}."
        if response.is_redirect:
            target = self._quote(response.headers["location"].partition("?")[0])
            return SourceError(
                f"{self.name} redirects to {target}.",
                f"{self._check_address}; if that is a login page, set {self._variable}_TOKEN.",
            )
        if "no org id" in said:
            return SourceError(problem, f"Set {self._variable}_TENANT.")
        if status in (401, 403):
            fix = f"Check {self._variable}_TOKEN, or {self._variable}_USERNAME and _PASSWORD."
            return SourceError(problem, fix)
        if status in (400, 413, 414, 422):
            return QueryRefusedError(problem, "A shorter window may fit the server's limits.", said)
        if status == 429 or status >= 500:
            return SourceError(problem, "It is overloaded or unwell; try again, or see its logs.")
        return SourceError(problem, f"{self._check_address}: the base address, with any prefix.")

    def not_an_answer(self, body: bytes) -> SourceError:
        said = self._said(body) or "nothing"
        return SourceError(
            f"{self.name} did not answer as {self.product}'s API does; it sent: {said}.",
            f"{self._check_address}; if a login guards it, set {self._variable}_TOKEN.",
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Guards code that takes an answer apart."""
        try:
            yield
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise self.not_an_answer(b"JSON of another shape") from error

    def _said(self, body: bytes) -> str:
        text = body[:65536].decode(errors="replace").strip()
        if text.startswith("<"):
            return "an HTML page"
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            text = str(json.loads(text)["error"])
        return self._quote(text)

    def _quote(self, text: str) -> str:
        # Masked before it is cut, or half a secret could slip through.
        return one_line(self.mask(text), 200)
