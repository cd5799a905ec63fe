"""Roles, and the datastores and proxies of products.toml, which describes each key below."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from importlib.resources import files


class Role(StrEnum):
    """What a service is, which says how its signals are read."""

    APPLICATION = "application"
    DATASTORE = "datastore"
    PROXY = "proxy"
    HOST = "host"
    PROBE = "probe"
    EXPORTER = "exporter"


@dataclass(frozen=True, slots=True)
class Product:
    name: str
    role: Role
    names: Sequence[str] = ()
    ports: Sequence[int] = ()
    own_log: str = ""
    client: str = ""
    reloaded: str = ""
    slow: str = ""


_TABLES = tomllib.loads(files(__package__).joinpath("products.toml").read_text("utf-8"))
PRODUCTS = {
    name: Product(name, **table | {"role": Role(table["role"])}) for name, table in _TABLES.items()
}
# These are known by their metrics alone.
PRODUCTS |= {"node": Product("node", Role.HOST), "blackbox": Product("blackbox", Role.PROBE)}

_BY_WORD = {word: PRODUCTS[name] for name in _TABLES for word in (name, *PRODUCTS[name].names)}
_PRODUCT_WORD = re.compile(
    rf"(?<![a-z])(?:{'|'.join(sorted(_BY_WORD, key=len, reverse=True))})(?![a-z])", re.IGNORECASE
)
# With one of these in its name, a service uses or manages the product, and is not the product.
_USER_OF_PRODUCT = re.compile(
    r"(?i)operator|backup|client|consumer|producer|worker|admin|express|connect|sync|migrat|writer"
    r"|reader|indexer|gateway|\b(?:ui|api|app|job)\b"
)
_EXPORTER = r"exporter(?=(?:[-_]\d+)?$)"  # Compose numbers its containers
_EXPORTER_AFFIX = re.compile(rf"(?i)(?:^|(?<=[-_]))prometheus[-_]|[-_]?{_EXPORTER}|[-_]metrics$")
_MAX_TEXT_LENGTH = 1000


@lru_cache(maxsize=4096)
def product_named(service: str) -> Product | None:
    """Return the product that a service's name speaks of, as `orders-postgresql` does."""
    match = _PRODUCT_WORD.search(name := service.rpartition("/")[2])
    if not match or is_exporter(name) or _USER_OF_PRODUCT.search(name.replace("_", "-")):
        return None
    return _BY_WORD[match[0].lower()]


def with_usual_product_name(name: str) -> str:
    """Spell a product one way, so that `postgresql` and `postgres` compare equal."""
    return _PRODUCT_WORD.sub(lambda match: _BY_WORD[match[0].lower()].name, name)


def is_exporter(name: str) -> bool:
    """Return whether a name is a known exporter's. An `invoice-exporter` is an application."""
    known = _PRODUCT_WORD.search(name) or re.search(r"(?i)\bnode|blackbox|prometheus", name)
    return bool(known and re.search(_EXPORTER, name, re.I))


def without_exporter(name: str) -> str:
    """Return the server's name in its exporter's, as `redis` in `prometheus-redis-exporter`."""
    return _EXPORTER_AFFIX.sub("", name)


def product_that_logged(line: str) -> Product | None:
    """Return the product whose own log has lines like this one."""
    text = line[:_MAX_TEXT_LENGTH]
    return next((p for p in PRODUCTS.values() if p.own_log and re.search(p.own_log, text)), None)


@lru_cache(maxsize=1024)
def product_called_in(text: str) -> Product | None:
    """Return the datastore whose error a client reports in this text."""
    text = text[:_MAX_TEXT_LENGTH]
    clients = (p for p in PRODUCTS.values() if p.client and re.search(p.client, text, re.I))
    called = next(clients, None)
    return None if called is product_that_logged(text) else called
