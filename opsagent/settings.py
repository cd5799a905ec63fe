"""Settings. A flag beats the environment, which beats .env, which beats the TOML file."""

import os
import re
import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import unquote, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import (
    BaseSettings,
    DotEnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from opsagent.domain.errors import UsageError

_ENV_FILE = Path(".env")
_FLAGS = {"prometheus.url": "--prometheus", "loki.url": "--loki", "timeout": "--timeout"}


def _address(url: str, query: bool = False) -> str:
    url = url.strip()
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
        raise ValueError("must be an address such as http://localhost:9090, with no query string")
    return url.rstrip("/")


def _header_value(text: str) -> str:
    text = text.strip()
    if not (text.isascii() and text.isprintable()):
        raise ValueError("must be one line of ASCII")
    return text


def _header_secret(secret: SecretStr) -> SecretStr:
    return SecretStr(_header_value(secret.get_secret_value()))


_HeaderSecret = Annotated[SecretStr, AfterValidator(_header_secret)]


class ServerSettings(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    url: Annotated[str, AfterValidator(_address)] | None = Field(default=None, repr=False)
    token: _HeaderSecret | None = None
    username: str | None = None
    password: SecretStr | None = None
    tenant: Annotated[str, AfterValidator(_header_value)] | None = None
    service_label: Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = (
        None
    )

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
    def secrets(self) -> list[str]:
        known = [secret.get_secret_value() for secret in (self.token, self.password) if secret]
        return [*known, self.login[1]] if self.login else known


class LokiSettings(ServerSettings):
    scan_budget: ByteSize = Field(default=ByteSize(20 * 10**9), gt=0)


class LlmSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    rounds: int = Field(default=3, ge=0)
    tool_calls: int = Field(default=6, ge=0)
    calls: int = Field(default=16, ge=1)
    tokens: int = Field(default=60_000, ge=1)
    timeout: float | None = Field(default=None, gt=0, le=86_400)
    context_tokens: int = Field(default=4096, ge=2048)
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: int | None = Field(default=None, ge=1)
    headers: dict[str, _HeaderSecret] = Field(default_factory=dict)
    body: dict[str, Any] = Field(default_factory=dict)
    models: dict[str, str] = Field(default_factory=dict)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OPSAGENT_",
        env_nested_delimiter="_",
        env_nested_max_split=1,
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
    )

    prometheus: ServerSettings = ServerSettings()
    loki: LokiSettings = LokiSettings()
    timezone: str | None = None
    timeout: float = Field(default=60, gt=0, le=86_400)
    aliases: dict[str, str] = Field(default_factory=dict)
    calls: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    catalogue: dict[str, Any] = Field(default_factory=dict)  # checked where it is read
    mask: tuple[str, ...] = ()
    model: str | None = None
    # The aliases keep these two variables free of our prefix.
    openai_base_url: str | None = Field(default=None, validation_alias="openai_base_url")
    openai_api_key: SecretStr | None = Field(default=None, validation_alias="openai_api_key")
    llm: LlmSettings = LlmSettings()
    skills: Path | None = None

    # Other programs set these too, so they are checked only where a model is named.
    @field_validator("openai_base_url")
    @classmethod
    def _model_address(cls, url: str | None, info: ValidationInfo) -> str | None:
        # Azure's has an api-version.
        return _address(url, query=True) if url and info.data.get("model") else url

    @field_validator("openai_api_key")
    @classmethod
    def _model_key(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        return _header_secret(key) if key and info.data.get("model") else key

    @property
    def secrets(self) -> list[str]:
        signing = (v for k, v in self.llm.headers.items() if re.search("(?i)auth|key|token", k))
        own = [secret.get_secret_value() for secret in (self.openai_api_key, *signing) if secret]
        return [*own, *self.prometheus.secrets, *self.loki.secrets]


def load_settings(flags: dict[str, Any], context: str | None = None) -> Settings:
    """`flags` has the shape of the TOML file."""
    env_file = _ENV_FILE if _ENV_FILE.is_file() else None
    try:
        dotenv = DotEnvSettingsSource(Settings, env_file=env_file, env_file_encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {_ENV_FILE}: {error}.", "Save it as UTF-8.") from error
    path = _home(dotenv.env_vars.get("opsagent_home")) / "config.toml"
    from_file = {"skills": path.with_name("skills")} | _read_toml(path)

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(
            cls,
            settings_cls: type[BaseSettings],
            init_settings: PydanticBaseSettingsSource,
            env_settings: PydanticBaseSettingsSource,
            dotenv_settings: PydanticBaseSettingsSource,
            file_secret_settings: PydanticBaseSettingsSource,
        ) -> tuple[PydanticBaseSettingsSource, ...]:
            return init_settings, env_settings, dotenv, InitSettingsSource(cls, from_file)

    try:
        return Layered(**flags)
    except ValidationError as error:
        raise _invalid(error, path) from None
    except SettingsError as error:
        raise UsageError(
            f"Cannot read a setting from the environment or .env: {error}.",
            "A list or a table is written as JSON there.",
        ) from None


def _home(from_dotenv: str | None) -> Path:
    if home := os.environ.get("OPSAGENT_HOME") or from_dotenv:
        return Path(os.path.expanduser(home))  # noqa: PTH111 - never raises, unlike Path's
    from platformdirs import user_config_path

    return user_config_path("opsagent", appauthor=False)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise UsageError(
            f"Cannot read {path}: {error.strerror}.", "Check its permissions."
        ) from None
    except ValueError as error:
        raise UsageError(
            f"{path} is not valid TOML: {error}.", "Mend that place; the file must be UTF-8."
        ) from None
    _refuse_unknown_keys(table, Settings, path)
    for name, field in Settings.model_fields.items():
        if isinstance(field.default, BaseModel) and isinstance(table.get(name), dict):
            _refuse_unknown_keys(table[name], type(field.default), path)
    return table


def _refuse_unknown_keys(table: dict[str, Any], model: type[BaseModel], path: Path) -> None:
    for key in table.keys() - model.model_fields.keys():
        known = get_close_matches(key, model.model_fields) or model.model_fields
        raise UsageError(f"{path} has an unknown key, {key!r}.", f"Try: {', '.join(known)}.")


def _invalid(error: ValidationError, path: Path) -> UsageError:
    """Never repeats the value, which may be a credential."""
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    variable = ("" if key.startswith("openai") else "OPSAGENT_") + key.replace(".", "_").upper()
    flag = f"{_FLAGS[key]}, " if key in _FLAGS else ""
    reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return UsageError(
        f"The setting {key} is wrong: {reason}.", f"Check {flag}{variable}, and {path}."
    )
