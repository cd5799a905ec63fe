"""Settings. A flag beats the environment, which beats .env, which beats the TOML file."""

from importlib import import_module
from typing import TYPE_CHECKING

from opsagent.settings.files import context_names

__all__ = [
    "LlmSettings",
    "LokiSettings",
    "ServerSettings",
    "Settings",
    "context_names",
    "load_settings",
]

if TYPE_CHECKING:
    from opsagent.settings.loading import load_settings
    from opsagent.settings.schema import LlmSettings, Settings
    from opsagent.settings.server import LokiSettings, ServerSettings
else:
    _MODULES = {
        "load_settings": "loading",
        "Settings": "schema",
        "LlmSettings": "schema",
        "LokiSettings": "server",
        "ServerSettings": "server",
    }

    def __getattr__(name: str) -> object:
        # Shell completion wants only `context_names`, and should not wait for pydantic.
        if name not in _MODULES:
            raise AttributeError(name)
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
