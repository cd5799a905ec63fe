"""How to reach one Prometheus or Loki."""

from base64 import b64encode
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import unquote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    PrivateAttr,
    SecretStr,
    StringConstraints,
    model_validator,
)

from opsagent.settings.values import Address, HeaderName, HeaderSecret, header_value, url_passwords

_Label = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_TENANT_HEADER = "x-scope-orgid"


def _some_tenant(text: str) -> str:
    if text and not text.strip("| "):
        raise ValueError("must name a tenant, or several as in a|b")
    return text


class ServerSettings(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    url: Address | None = Field(default=None, repr=False)
    # `load_settings` reads token_file, token_env and password_env into token and password.
    token: HeaderSecret | None = None
    token_file: Path | None = None
    token_env: str | None = None
    username: str | None = None
    password: SecretStr | None = None
    password_env: str | None = None
    tenant: Annotated[str, AfterValidator(header_value), AfterValidator(_some_tenant)] | None = None
    headers: dict[HeaderName, HeaderSecret] = Field(default_factory=dict)
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    proxy: Address | None = Field(default=None, repr=False)
    max_in_flight: int = Field(default=4, ge=1, le=64)
    service_label: _Label | None = None
    _context: str | None = PrivateAttr(default=None)

    @property
    def context(self) -> str | None:
        """The context that this came from, so that a message can name the right setting."""
        return self._context

    def note_context(self, name: str) -> None:
        self._context = name

    @model_validator(mode="before")
    @classmethod
    def _tenant_from_header(cls, given: Any) -> Any:
        """As a header it would be masked, and `a|b` would go out whole, on which Loki hangs."""
        if not (isinstance(given, dict) and isinstance(headers := given.get("headers"), dict)):
            return given
        others = {name: value for name, value in headers.items() if name.lower() != _TENANT_HEADER}
        tenant = next((value for name, value in headers.items() if name not in others), None)
        return given | {"headers": others, "tenant": given.get("tenant") or tenant}

    @model_validator(mode="after")
    def _key_has_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs a cert_file")
        return self

    @property
    def tenants(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(str.strip, (self.tenant or "").split("|")))))

    @property
    def address(self) -> str:
        """The URL without any credentials in it."""
        parts = urlsplit(self.url or "")
        return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

    @property
    def login(self) -> tuple[str, str] | None:
        parts = urlsplit(self.url or "")
        if parts.username or parts.password:
            return unquote(parts.username or ""), unquote(parts.password or "")
        if self.username:
            return self.username, self.password.get_secret_value() if self.password else ""
        return None

    @property
    def authorization(self) -> str | None:
        if self.token:
            # People paste a header's whole value.
            return f"Bearer {self.token.get_secret_value().removeprefix('Bearer ')}"
        if self.login:
            login = ":".join(self.login).encode(errors="surrogateescape")
            return f"Basic {b64encode(login).decode()}"
        return None

    @property
    def secrets(self) -> list[str]:
        given = (self.token, self.password, *self.headers.values())
        known = [secret.get_secret_value() for secret in given if secret]
        # A server may echo a credential without its scheme.
        signed = [self.authorization or "", *known]
        known += [
            s.partition(" ")[2] for s in signed if s.lower().startswith(("bearer ", "basic "))
        ]
        return [*known, *url_passwords(self.url or ""), *url_passwords(self.proxy or "")]


class LokiSettings(ServerSettings):
    scan_budget: ByteSize = Field(default=ByteSize(20 * 10**9), gt=0)
