"""Gathers the layers and makes `Settings` of them."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from opsagent.domain.errors import UsageError
from opsagent.settings import variables
from opsagent.settings.contexts import with_context
from opsagent.settings.credentials import fetch_secrets, secret_names
from opsagent.settings.files import read_dotenv, toml_path
from opsagent.settings.layers import SOURCES, Layer, merged
from opsagent.settings.schema import Settings
from opsagent.settings.toml_file import TomlFile

_FLAGS = {
    ("prometheus", "url"): "--prometheus",
    ("loki", "url"): "--loki",
    ("timeout",): "--timeout",
}


def load_settings(flags: dict[str, Any], context: str | None = None) -> Settings:
    """`flags` has the shape of the TOML file."""
    dotenv, environment = read_dotenv(), variables.read_environment()
    toml = TomlFile(toml_path(dotenv))
    stronger = [variables.layer_of(dotenv), variables.layer_of(environment), _flag_layer(flags)]
    named = secret_names([toml.layer, *toml.contexts.values(), *stronger])
    variables.check_dotenv(dotenv, named)
    variables.check_environment(environment, named)
    defaults = Layer({"skills": toml.path.with_name("skills")})
    settings = merged([defaults, *with_context(toml, stronger, context)])
    given = dotenv | {name: variable for name, variable in environment.items() if variable.value}
    for source in SOURCES:
        fetch_secrets(settings, source, given)
    try:
        loaded = Settings.model_validate(settings.values | {"file": toml.path})
    except ValidationError as error:
        raise _invalid(error, settings, toml.path) from None
    for source in SOURCES:
        if loaded.context and toml.contexts[loaded.context].source(source).get("url"):
            getattr(loaded, source).note_context(loaded.context)
    return loaded


def _flag_layer(flags: dict[str, Any]) -> Layer:
    layer = Layer(dict(flags))
    for key, flag in _FLAGS.items():
        if key[-1] in (layer.source(key[0]) if len(key) > 1 else flags):
            layer.places[key] = flag
    return layer


def _invalid(error: ValidationError, settings: Layer, path: Path) -> UsageError:
    """Never repeats the value, which may be a credential."""
    first = error.errors()[0]
    key = tuple(map(str, first["loc"]))[: 2 if first["loc"][0] in (*SOURCES, "llm") else 1]
    # A whole header, value and all, may have been written as its name.
    shown = ".".join(key if "headers" in key else map(str, first["loc"]))
    place = settings.places.get(key) or settings.places.get(key[:1])
    flag = f"{_FLAGS[key]}, " if key in _FLAGS else ""
    reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return UsageError(
        f"The setting {shown} is wrong: {reason}{f' ({place})' if place else ''}.",
        f"Check {flag}{variables.variable_for(key)}, and {path}.",
    )
