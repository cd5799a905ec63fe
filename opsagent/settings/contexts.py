"""Puts a named context among the layers, so that no stack gets another's credentials."""

from difflib import get_close_matches

from opsagent.errors import UsageError
from opsagent.settings.destinations import DESTINATIONS
from opsagent.settings.layers import Layer
from opsagent.settings.toml_file import TomlFile

# All else about a source says where it is or who we are.
_INHERITED = ("service_label", "max_in_flight", "scan_budget")
# What a context may say about a destination whose address is not its own.
_ABOUT_THE_TICKET = ("project", "issue_type", "fields")


def with_context(toml: TomlFile, stronger: list[Layer], asked: str | None) -> list[Layer]:
    """`stronger` is .env, the environment and the flags. The result has the weakest first."""
    layers = [toml.layer, *stronger]
    naming = [rank for rank, layer in enumerate(layers) if layer.values.get("context")]
    if asked is None and not naming:
        return layers
    rank = len(layers) - 2 if asked is not None else naming[-1]
    name = _find(toml, str(layers[rank].values["context"]) if asked is None else asked)
    context = toml.contexts[name]
    for source in toml.schema.servers:
        if source in DESTINATIONS and not _url(context, source):
            _share(source, context, layers[: rank + 1])
            continue
        # Only a layer stronger than the one that chose the context can move a source elsewhere.
        own, above = _url(context, source), layers[rank + 1 :]
        urls = [url for layer in above if (url := _url(layer, source))]
        moved = urls and urls[-1] != own
        for layer in [context, *layers[: rank + 1]] if moved else layers:
            table = layer.source(source)
            layer.values[source] = {key: table[key] for key in _INHERITED if key in table}
    return [toml.layer, context, *stronger, Layer({"context": name})]


def _share(destination: str, context: Layer, weaker: list[Layer]) -> None:
    """The top-level destination serves the context, with its own credentials alone."""
    table = context.source(destination)
    own = context.values[destination] = {k: table[k] for k in _ABOUT_THE_TICKET if k in table}
    for layer in weaker:
        for key in own:
            layer.source(destination).pop(key, None)


def _url(layer: Layer, source: str) -> str:
    return str(layer.source(source).get("url") or "").strip().rstrip("/")


def _find(toml: TomlFile, name: str) -> str:
    if name in toml.contexts:
        return name
    alike = [known for known in toml.contexts if known.casefold() == name.casefold()]
    if len(alike) == 1:
        return alike[0]
    near = ", ".join(get_close_matches(name, toml.contexts) or toml.contexts)
    raise UsageError(
        f"{toml.path} has no context {name!r}.",
        f"Try: {near}." if near else "Add a [contexts.NAME.prometheus] table with a url.",
    )
