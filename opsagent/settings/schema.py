"""Every setting, with its type and default."""

import os
import re
from pathlib import Path
from typing import Any, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    SecretStr,
    ValidationInfo,
    field_validator,
)

from opsagent.domain.diagnosis import Tolerances
from opsagent.settings.server import LokiSettings, ServerSettings
from opsagent.settings.values import HeaderSecret, address, header_secret, url_passwords

Table = TypeVar("Table", bound=BaseModel)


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
    headers: dict[str, HeaderSecret] = Field(default_factory=dict)
    body: dict[str, Any] = Field(default_factory=dict)
    models: dict[str, str] = Field(default_factory=dict)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True)

    prometheus: ServerSettings = ServerSettings()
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
        return address(url, query=True) if url and info.data.get("model") else url

    @field_validator("openai_api_key")
    @classmethod
    def _model_key(cls, key: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        return header_secret(key) if key and info.data.get("model") else key

    def table(self, name: str, model: type[Table]) -> Table:
        found = self.tables.get(name)
        return found if isinstance(found, model) else model()

    @property
    def secrets(self) -> list[str]:
        signing = (v for k, v in self.llm.headers.items() if re.search("(?i)auth|key|token", k))
        own = [secret.get_secret_value() for secret in (self.openai_api_key, *signing) if secret]
        for name, value in os.environ.items():
            if name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
                own += url_passwords(value)
        for table in self.tables.values():
            own += table.secrets if isinstance(table, ServerSettings) else []
            own += [one.get_secret_value() for _, one in table if isinstance(one, SecretStr)]
        return [*own, *self.prometheus.secrets, *self.loki.secrets]


# Each key that a user may write: its type, or the keys of its table.
Keys = dict[str, Any]


def keys_of(model: type[BaseModel]) -> Keys:
    return {
        name: keys_of(type(field.default))
        if isinstance(field.default, BaseModel)
        else field.annotation
        for name, field in model.model_fields.items()
        if name not in getattr(model, "unused_keys", ())
    }


KEYS = {key: kind for key, kind in keys_of(Settings).items() if key not in ("file", "tables")}
