"""Settings for servers and destinations. No error repeats a value, as it may be a secret."""

import re
from base64 import b64encode
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self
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

_TENANT_HEADER = "x-scope-orgid"

_JIRA_CLOUD_HOSTS = (".atlassian.net", ".jira.com", "api.atlassian.com")
# Long, or not a plain word. Masking the `/api/orders` of a URL would hide it in every log too.
_TOKEN_LIKE = r"(?=.*[0-9A-Z]).{8,}|.{20,}"


def validate_address(url: str, query: bool = False) -> str:
    url = url.strip()
    # Otherwise the user name is parsed as the host, which is then sent the rest of the password.
    if re.match(r"\w+://[^/@:]*:[^/@]*[/?#].*@", url):
        raise ValueError("must have any / ? or # in its password written as %2F, %3F or %23")
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if (
        not valid
        or (parts.query and not query)
        or parts.fragment
        or " " in url
        or not url.isprintable()
    ):
        example = "https://example.com/path, with no space or #"
        if not query:
            example = "http://localhost:9090, with no query string"
        raise ValueError(f"must be an address such as {example}")
    return url.rstrip("/")


def _validate_header_value(text: str) -> str:
    text = text.strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("must be one line of ASCII")
    return text


def validate_header_secret(secret: SecretStr) -> SecretStr:
    return SecretStr(_validate_header_value(secret.get_secret_value()))


def _validate_header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name):
        raise ValueError("must be a header's name, with no space or colon")
    return name


def url_passwords(url: str) -> list[str]:
    """Return the URL's password as written and percent-decoded, for masking."""
    match = re.match(r"(?:\w+://)?[^:/]*:(.+)@", url)
    return [match[1], unquote(match[1])] if match else []


Address = Annotated[str, AfterValidator(validate_address)]
HeaderName = Annotated[str, AfterValidator(_validate_header_name)]
HeaderSecret = Annotated[SecretStr, AfterValidator(validate_header_secret)]


_Label = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


def _validate_tenant(text: str) -> str:
    if text and not text.strip("| "):
        raise ValueError("must name a tenant, or several as in a|b")
    return text


class ServerSettings(BaseModel):
    """The address and credentials of one server."""

    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    url: Address | None = Field(default=None, repr=False)
    # `load_settings` reads token_file, token_env and password_env into token and password.
    token: HeaderSecret | None = None
    token_file: Path | None = None
    token_env: str | None = None
    username: str | None = None
    password: SecretStr | None = None
    password_env: str | None = None
    tenant: (
        Annotated[str, AfterValidator(_validate_header_value), AfterValidator(_validate_tenant)]
        | None
    ) = None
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
        """The context that set this server, so that a message can name the right setting."""
        return self._context

    def note_context(self, name: str) -> None:
        self._context = name

    @model_validator(mode="before")
    @classmethod
    def _tenant_from_header(cls, given: Any) -> Any:
        """Move the tenant header to `tenant`, so it is not masked and `a|b` cannot hang Loki."""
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
        credentials = [self.authorization or "", *known]
        known += [
            s.partition(" ")[2] for s in credentials if s.lower().startswith(("bearer ", "basic "))
        ]
        return [*known, *url_passwords(self.url or ""), *url_passwords(self.proxy or "")]


class PrometheusSettings(ServerSettings):
    auth: Literal["aws", "azure", "google"] | None = None
    aws_region: Annotated[str, StringConstraints(pattern=r"^[a-z0-9-]+$")] | None = None
    aws_profile: str | None = None

    @model_validator(mode="after")
    def _auth_is_usable(self) -> Self:
        if not (self.auth and self.url):
            return self
        if self.authorization or "authorization" in map(str.lower, self.headers):
            raise ValueError("auth cannot be combined with a token, a user name or such a header")
        parts = urlsplit(self.url)
        # A cloud's token often opens far more than this server.
        if parts.scheme != "https" and parts.hostname not in ("localhost", "127.0.0.1", "::1"):
            raise ValueError("auth needs a url that begins with https://")
        return self


class LokiSettings(ServerSettings):
    scan_budget: ByteSize = Field(default=ByteSize(20 * 10**9), gt=0)


def _validate_webhook_url(url: str) -> str:
    """Validate the URL, but keep its query and trailing slash, which the receiver may need."""
    validate_address(url, query=True)
    return url.strip()


def _validate_project_key(key: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", key.strip()):
        raise ValueError("must be a project's key, such as the OPS of OPS-123")
    return key.strip().upper()


class DestinationSettings(ServerSettings):
    model_config = ConfigDict(defer_build=True)

    unused_keys: ClassVar[tuple[str, ...]] = ("tenant", "max_in_flight", "service_label")

    @property
    def missing_keys(self) -> list[str]:
        """The keys that must still be set before anything can be sent."""
        return [] if self.url else ["url"]


class WebhookSettings(DestinationSettings):
    """A webhook. Everything in its URL after the host is treated as a secret."""

    url: Annotated[str, AfterValidator(_validate_webhook_url)] | None = Field(
        default=None, repr=False
    )

    @property
    def endpoint(self) -> str:
        """The URL to send to. Never show it."""
        return super().address

    @property
    def address(self) -> str:
        return self.endpoint.removesuffix(self.tail)

    @property
    def tail(self) -> str:
        tail = re.sub(r"^\w+://[^/?]*", "", self.endpoint)
        return tail if tail.strip("/") else ""

    @property
    def secrets(self) -> list[str]:
        if not self.tail:
            return super().secrets
        parts = re.split("[/?&=]", self.tail)
        tokens = [part for part in parts if re.fullmatch(_TOKEN_LIKE, part)]
        in_url = [self.endpoint.partition("://")[2], *tokens]
        return [*super().secrets, *in_url, *map(unquote, in_url)]


class SlackSettings(WebhookSettings):
    unused_keys = (
        *DestinationSettings.unused_keys,
        *("token", "token_file", "token_env", "username", "password", "password_env", "headers"),
    )

    @property
    def secrets(self) -> list[str]:
        return [*super().secrets, self.tail] if self.tail else super().secrets


class JiraSettings(DestinationSettings):
    project: Annotated[str, AfterValidator(_validate_project_key)] | None = None
    issue_type: str = Field(default="Task", min_length=1)
    deployment: Literal["cloud", "data-center"] | None = None
    fields: dict[str, Any] = Field(default_factory=dict)

    @property
    def missing_keys(self) -> list[str]:
        has_login = self.token or (self.login and self.login[1]) or self.headers or self.cert_file
        required = {"project": self.project, "token": has_login}
        return [*super().missing_keys, *(key for key, is_set in required.items() if not is_set)]

    @property
    def is_cloud(self) -> bool:
        if self.deployment:
            return self.deployment == "cloud"
        return (urlsplit(self.url or "").hostname or "").endswith(_JIRA_CLOUD_HOSTS)

    @property
    def authorization(self) -> str | None:
        if not (self.is_cloud and self.username and self.token):
            return super().authorization
        # Cloud takes an API token as the account's password.
        login = f"{self.username}:{self.token.get_secret_value()}"
        return f"Basic {b64encode(login.encode(errors='surrogateescape')).decode()}"


DESTINATIONS: dict[str, type[DestinationSettings]] = {
    "slack": SlackSettings,
    "jira": JiraSettings,
    "webhook": WebhookSettings,
}
