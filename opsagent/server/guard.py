"""Who may ask."""

import hmac
import re
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256

from opsagent.server.address import is_loopback
from opsagent.server.refusals import HttpError

_HOST = re.compile(r"(?:\[([0-9a-f:]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


@dataclass(frozen=True, slots=True)
class AccessGuard:
    host: str  # as --host gave it
    token: str | None = field(repr=False)

    def check(self, method: str, path: str, headers: Mapping[str, str]) -> None:
        if not self.token:
            self._check_local(headers.get("host", "").lower(), headers.get("origin"))
        elif path != "/healthz":
            self._check_token(self.token, headers.get("authorization", ""), method == "GET")

    def _check_local(self, host: str, origin: str | None) -> None:
        """A web page can reach loopback, also under a name of its own that resolves there."""
        name = (found[1] or found[2]) if (found := _HOST.fullmatch(host)) else ""
        if not (name in ("localhost", self.host.lower()) or is_loopback(name)):
            raise HttpError(
                403,
                "The Host header names another machine.",
                "Ask at localhost, or start the server with OPSAGENT_SERVER_TOKEN.",
            )
        if origin is not None and origin.lower() != f"http://{host}":
            raise HttpError(
                403,
                "The Origin header names another site.",
                "Ask from a program, not from a web page.",
            )

    def _check_token(self, token: str, authorization: str, only_reads: bool) -> None:
        scheme, _, given = authorization.partition(" ")
        offered = b""
        if scheme.lower() == "bearer":
            offered = given.strip().encode()
        # A browser adds a remembered password to any site's request, so that opens only pages.
        elif scheme.lower() == "basic" and only_reads:
            offered = _password(given)
        # Digests, so that the time does not tell the token's length either.
        if not hmac.compare_digest(sha256(offered).digest(), sha256(token.encode()).digest()):
            fix = "Send it in the Authorization header, after the word Bearer."
            fix += " In a browser, give any name, and the token as the password." * only_reads
            challenge = f'{"Basic" if only_reads else "Bearer"} realm="opsagent"'
            raise HttpError(
                401, "The token is missing or wrong.", fix, {"WWW-Authenticate": challenge}
            )


def _password(credentials: str) -> bytes:
    try:
        return b64decode(credentials).partition(b":")[2]
    except ValueError:
        return b""
