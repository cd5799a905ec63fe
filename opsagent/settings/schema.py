"""Every setting, with its type and default."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from opsagent.domain.diagnosis import Tolerances
from opsagent.errors import UsageError
from opsagent.settings.connections import (
    DESTINATIONS,
    Address,
    HeaderSecret,
    LokiSettings,
    PrometheusSettings,
    ServerSettings,
    url_passwords,
    validate_address,
    validate_header_secret,
)
from opsagent.settings.layers import read_token

_SOURCES = ("prometheus", "loki")
_CONTEXT_KEYS = (
    *(*_SOURCES, "aliases", "calls", "catalogue"),
    *("thresholds", "timezone", "runbooks", "escalation"),
)

MIN_CONTEXT_TOKENS = 2048

Table = TypeVar("Table", bound=BaseModel)


class LlmSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    rounds: int = Field(default=3, ge=0)
    tool_calls: int = Field(default=6, ge=0)
    calls: int = Field(default=16, ge=1)
    tokens: int = Field(default=300_000, ge=1)
    timeout: float | None = Field(default=None, gt=0, le=86_400)
    context_tokens: int = Field(default=32_000, ge=MIN_CONTEXT_TOKENS)
    temperature: float | None = Field(default=None, ge=0, le=2)
    max_tokens: int | None = Field(default=None, ge=1)
    headers: dict[str, HeaderSecret] = Field(default_factory=dict)
    body: dict[str, Any] = Field(default_factory=dict)
    models: dict[str, str] = Field(default_factory=dict)

    @property
    def task_rounds(self) -> int:
        """The rounds of a follow-up task. With one, a run waits for four calls in a row at most."""
        return self.rounds if "rounds" in self.model_fields_set else 1


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    prometheus: PrometheusSettings = PrometheusSettings()
    loki: LokiSettings = LokiSettings()
    timezone: str | None = None
    timeout: float = Field(default=60, gt=0, le=86_400)
    aliases: dict[str, str] = Field(default_factory=dict)
    calls: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    catalogue: dict[str, Any] = Field(default_factory=dict)  # checked where it is read
    thresholds: Tolerances = Tolerances()
    mask: tuple[str, ...] = ()
    model: str | None = None
    openai_base_url: str | None = None
    openai_api_key: SecretStr | None = None
    llm: LlmSettings = LlmSettings()
    skills: Path | None = None
    runbooks: tuple[Path, ...] = ()
    hops: int = Field(default=3, ge=1, le=5)
    escalation: str | None = None
    disabled_agents: tuple[str, ...] = ()
    context: str | None = None
    # Users cannot set these two.
    file: Path = Path("config.toml")  # for messages
    tables: dict[str, InstanceOf[BaseModel]] = Field(default_factory=dict, repr=False)

    # Other programs set these too, so they are checked only where a model is named.
    @field_validator("openai_base_url")
    @classmethod
    def _model_address(cls, url: str | None, info: ValidationInfo) -> str | None:
        # Azure's has an api-version.
        return validate_address(url, query=True) if url and info.data.get("model") else url

    @field_validator("openai_api_key")
    @classmethod
    def _model_key(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        return validate_header_secret(key) if key and info.data.get("model") else key

    def table(self, name: str, model: type[Table]) -> Table:
        table = self.tables.get(name)
        return table if isinstance(table, model) else model()

    @property
    def secrets(self) -> list[str]:
        auth = (v for k, v in self.llm.headers.items() if re.search("(?i)auth|key|token", k))
        secrets = [key.get_secret_value() for key in (self.openai_api_key, *auth) if key]
        for name, value in os.environ.items():
            if name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
                secrets += url_passwords(value)
        for table in self.tables.values():
            secrets += table.secrets if isinstance(table, ServerSettings) else []
            secrets += [item.get_secret_value() for _, item in table if isinstance(item, SecretStr)]
        return [*secrets, *self.prometheus.secrets, *self.loki.secrets]


# Each key that a user may write: its type, or the keys of its table.
Keys = dict[str, Any]


def _keys_of(model: type[BaseModel]) -> Keys:
    return {
        name: _keys_of(type(field.default))
        if isinstance(field.default, BaseModel)
        else field.annotation
        for name, field in model.model_fields.items()
        if name not in getattr(model, "unused_keys", ())
    }


_KEYS = {key: kind for key, kind in _keys_of(Settings).items() if key not in ("file", "tables")}


class ServeSettings(BaseModel):
    """The `[server]` table, for `opsagent serve`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    token: HeaderSecret | None = None
    token_file: Path | None = None
    public_url: Address | None = None
    publish: tuple[Literal["slack", "jira", "webhook"], ...] = ()

    def read_token(self) -> str | None:
        """Return the token. Only `serve` calls this, so other commands need not read the file."""
        token = self.token.get_secret_value() if self.token else ""
        if token and self.token_file:
            raise UsageError("server has both token and token_file.", "Keep one.")
        if self.token_file:
            return read_token(str(self.token_file), "server.token_file")
        return token or None


def _validate_uid(text: str) -> str:
    if not (text.isascii() and text.replace("-", "").replace("_", "").isalnum()):
        raise ValueError("must be a data source's UID, which ends the address of its settings page")
    return text


_Uid = Annotated[str, AfterValidator(_validate_uid)]


class GrafanaSettings(ServerSettings):
    model_config = ConfigDict(defer_build=True)
    unused_keys: ClassVar[tuple[str, ...]] = ("service_label",)

    public_url: Address | None = Field(default=None, repr=False)  # where browsers reach it
    org_id: int | None = Field(default=None, ge=1)
    prometheus_uid: _Uid | None = None
    loki_uid: _Uid | None = None
    tempo_uid: _Uid | None = None
    jaeger_uid: _Uid | None = None


# Not fields of `Settings`, so that a run that sets none of them does not build their validators.
LAZY_TABLES: dict[str, type[BaseModel]] = {
    "alertmanager": ServerSettings,
    "grafana": GrafanaSettings,
    "server": ServeSettings,
    **DESTINATIONS,
}


@dataclass(frozen=True)
class Schema:
    """All the keys that a run accepts: the built-in ones, and the plugins' tables."""

    of_plugins: Mapping[str, type[BaseModel]] = field(default_factory=dict)
    lenient: bool = False  # ignore unknown tables and variables

    @staticmethod
    def reserves(table: str, model: type[BaseModel]) -> bool:
        """Return whether a plugin is barred from declaring this table."""
        if table == "grafana":  # the change plugin shares this table
            return model is not ServerSettings
        return table in (*_KEYS, *LAZY_TABLES, "contexts", "file", "tables", "home", "debug")

    @cached_property
    def tables(self) -> dict[str, type[BaseModel]]:
        return {**self.of_plugins, **LAZY_TABLES}

    @cached_property
    def keys(self) -> Keys:
        return _KEYS | {name: _keys_of(model) for name, model in self.tables.items()}

    @property
    def context_keys(self) -> Keys:
        return {key: self.keys[key] for key in (*_CONTEXT_KEYS, *self.tables)}

    @property
    def servers(self) -> tuple[str, ...]:
        """The tables that hold an address and its credentials."""
        more = (name for name, model in self.tables.items() if issubclass(model, ServerSettings))
        return (*_SOURCES, *more)
