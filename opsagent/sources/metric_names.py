"""Reads what a metric measures, and in which unit, from the words in its name."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from opsagent.domain.signals import Floats, Signal, Subtype
from opsagent.util.units import Unit

_WORD = re.compile(r"[A-Z]+\d*(?![a-z])|[A-Z]?[a-z\d]+")
_PER = re.compile(r"\bper (\d*) ?(s|sec|second|m|min|minute|h|hour)\b")
_PERIOD_SECONDS = {"s": 1, "m": 60, "h": 3600}
_QUANTILE = re.compile(r"p\d{2,3}")
_COUNTED = {Signal.CONNECTION_POOL, Signal.QUEUE_LAG, Signal.CRASH}
_OF_LIMITS = {"limit", "limits", "capacity", "quota", "max"}
_OF_SERVING = {"server", "http", "grpc", "rpc", "api"}
_OF_REQUESTS = {"request", "requests", "call", "calls", "handled", "duration", "latency"}
_NOT_OF_SERVING = {"client", "size", "bytes", "body", "msg", "message", "messages", "started"}
_MEASURES = {
    (Signal.TRAFFIC, Unit.PER_SECOND): "traffic",
    (Signal.ERRORS, Unit.RATIO): "error rate",
    (Signal.CPU, Unit.CORES): "CPU",
    (Signal.CPU, Unit.RATIO): "CPU",
    (Signal.MEMORY, Unit.BYTES): "memory",
    (Signal.MEMORY, Unit.RATIO): "memory",
    (Signal.CONNECTION_POOL, Unit.RATIO): "pool use",
}


@dataclass(frozen=True, slots=True)
class Meaning:
    signal: Signal
    measure: str
    unit: Unit
    factor: float = 1.0
    good: bool = False  # measures success, so failure is what is left of it
    subtype: Subtype | None = None
    quantile: float | None = None

    def convert(self, values: Floats) -> Floats:
        values = values * self.factor
        if not self.good:
            return values
        # A share of successes above 1 can only be a percentage whose name does not say so.
        whole = 100.0 if values.size and values.max() > 1.5 else 1.0
        return np.clip(1 - values / whole, 0, 1)


@cache
def _vocabulary() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("metric_names.toml").read_text("utf-8"))


@cache
def meaning_of(name: str) -> Meaning | None:
    """None where the name does not say."""
    words = _words(name)
    present = set(words)
    if present.intersection(_vocabulary()["ignore"]):
        return None
    for rule in _vocabulary()["rule"]:
        fits = all(present.intersection(choices) for choices in rule["words"])
        if fits and not present.intersection(rule.get("unless", ())):
            signal, good = Signal(rule["signal"]), rule.get("good", False)
            unit, factor = _unit(words, signal)
            if good and unit is Unit.PER_SECOND:
                return None  # successes a second say nothing about failures
            unit = Unit.RATIO if good else unit
            measure = rule.get("measure") or _measure(name, words, signal, unit)
            subtype, quantile = subtype_in(name, signal), quantile_in(name)
            return Meaning(signal, measure, unit, factor, good, subtype, quantile)
    return None


def subtype_in(name: str, signal: Signal) -> Subtype | None:
    """For a name that comes from outside with no subtype of its own."""
    patterns = _vocabulary()["subtypes"].get(signal, {})
    return next((Subtype(key) for key, one in patterns.items() if re.search(one, name, re.I)), None)


def quantile_in(name: str) -> float | None:
    found = re.search(r"(?i)(?<![a-z])p(\d{2,3})(?!\d)", name)
    return float(f"0.{found[1]}") if found else None


def is_counter(name: str) -> bool:
    return name.endswith(("_total", "_count", "_sum"))


def unit_in(name: str) -> Unit:
    """Of a metric whose meaning is not known. Its values are shown as they are."""
    unit, factor = _unit(_words(name), Signal.OTHER)
    return unit if factor == 1 and unit in (Unit.BYTES, Unit.SECONDS) else Unit.UNKNOWN


def subtype_of_unknown(name: str) -> Subtype:
    """What the name of a metric that no rule reads still gives away."""
    words = set(_words(name))
    if words & _OF_LIMITS and not is_counter(name):
        return Subtype.UNKNOWN_LIMIT
    served = words & _OF_SERVING and words & _OF_REQUESTS and not words & _NOT_OF_SERVING
    return Subtype.UNREAD_REQUESTS if served and is_counter(name) else Subtype.UNKNOWN_METRIC


def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def _unit(words: list[str], signal: Signal) -> tuple[Unit, float]:
    if per := _PER.search(" ".join(words)):
        period = (int(per[1] or 1) or 1) * _PERIOD_SECONDS[per[2][0]]
        return Unit.BYTES_PER_SECOND if "bytes" in words else Unit.PER_SECOND, 1 / period
    for word, (unit, factor) in _vocabulary()["units"].items():
        if word in words:
            return Unit(unit), float(factor)
    return Unit.COUNT if signal in _COUNTED else Unit.UNKNOWN, 1.0


def _measure(name: str, words: list[str], signal: Signal, unit: Unit) -> str:
    """A plain phrase for a plain name. Any other stays as it is, so that it can be recognised."""
    if len(words) > 3 + (signal is Signal.CLIENT_LATENCY) or "throttled" in words:
        return name
    if signal in (Signal.LATENCY, Signal.CLIENT_LATENCY):
        statistic = next((w for w in words if _QUANTILE.fullmatch(w) or w in ("avg", "mean")), "")
        return f"{statistic} {signal.replace('-', ' ')}" if statistic else name
    return _MEASURES.get((signal, unit), name)
