"""Gathers the layers and makes `Settings` of them."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from opsagent.errors import UsageError
from opsagent.settings import variables
from opsagent.settings.contexts import with_context
from opsagent.settings.credentials import fetch_secrets, secret_names
from opsagent.settings.files import read_dotenv, toml_path
from opsagent.settings.layers import Key, Layer, merged
from opsagent.settings.schema import Settings
from opsagent.settings.tables import OCCASIONAL, Schema
from opsagent.settings.toml_file import TomlFile

_TableModel = TypeVar("_TableModel", bound=BaseModel)

_FLAGS = {
    ("prometheus", "url"): "--prometheus",
    ("loki", "url"): "--loki",
    ("alertmanager", "url"): "--alertmanager",
    ("timeout",): "--timeout",
}


def load_settings(
    flags: dict[str, Any], context: str | None = None, schema: Schema | None = None
) -> Settings:
    """`flags` has the shape of the TOML file."""
    schema = schema or Schema()
    dotenv, environment = read_dotenv(), variables.read_environment()
    toml = TomlFile(toml_path(dotenv), schema)
    stronger = [*(variables.layer_of(v, schema) for v in (dotenv, environment)), _flag_layer(flags)]
    named = secret_names([toml.layer, *toml.contexts.values(), *stronger], schema.servers)
    variables.check_dotenv(dotenv, named, schema)
    variables.check_environment(environment, named, schema)
    defaults = Layer({"skills": toml.path.with_name("skills")})
    settings = merged([defaults, *with_context(toml, stronger, context)], schema.servers)
    given = dotenv | {name: variable for name, variable in environment.items() if variable.value}
    for source in schema.servers:
        fetch_secrets(settings, source, given)

    def checked(model: type[_TableModel], values: object, under: Key = ()) -> _TableModel:
        try:
            return model.model_validate(values)
        except ValidationError as error:
            raise _invalid(error, under, settings, toml) from None

    tables = {
        name: checked(model, values, (name,))
        if (values := settings.values.get(name, {})) != {} or name not in OCCASIONAL
        else model.model_construct()
        for name, model in schema.tables.items()
    }
    loaded = checked(Settings, settings.values | {"file": toml.path, "tables": tables})
    for source in schema.servers:
        if loaded.context and toml.contexts[loaded.context].source(source).get("url"):
            server: Any = tables.get(source) or getattr(loaded, source)
            server.note_context(loaded.context)
    return loaded


def _flag_layer(flags: dict[str, Any]) -> Layer:
    layer = Layer(dict(flags))
    for key, flag in _FLAGS.items():
        if key[-1] in (layer.source(key[0]) if len(key) > 1 else flags):
            layer.places[key] = flag
    return layer


def _invalid(error: ValidationError, under: Key, settings: Layer, toml: TomlFile) -> UsageError:
    """Never repeats the value, which may be a credential."""
    first = error.errors()[0]
    whole = (*under, *map(str, first["loc"]))
    key = whole[: 2 if isinstance(toml.schema.keys.get(whole[0]), dict) else 1]
    # A whole header, value and all, may have been written as its name.
    shown = ".".join(key if "headers" in key else whole)
    place = settings.places.get(key) or settings.places.get(key[:1])
    flag = f"{_FLAGS[key]}, " if key in _FLAGS else ""
    reason = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return UsageError(
        f"The setting {shown} is wrong: {reason}{f' ({place})' if place else ''}.",
        f"Check {flag}{variables.variable_for(key)}, and {toml.path}.",
    )
