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
_PER_PERIOD = re.compile(r"\bper (\d*) ?(s|sec|second|m|min|minute|h|hour)\b")
_SYMBOLS = (
    (re.compile("%"), " percent "),
    (re.compile(r"/ ?(?=(?:s|sec|m|min|h)\b)"), " per "),
    (re.compile(r"(?i)(?<!\d)([1-5])xx"), r" \1xx "),
    (re.compile(r"^\W*1(?:00)?\s*[-−]\s"), "not "),  # as in "1 - error rate"
)
_REMARK = re.compile(r"[(\[=,]| [-–] ")
_PERIOD_SECONDS = {"s": 1, "m": 60, "h": 3600}
_QUANTILE = re.compile(r"p\d{2,3}")
_COUNTED_SIGNALS = {Signal.CONNECTION_POOL, Signal.QUEUE_LAG, Signal.CRASH}
_LIMIT_WORDS = {"limit", "limits", "capacity", "quota", "max"}
_LEVEL_WORDS = {"rate", "avg", "average", "mean", "median", "max", "min", "score", "info", "up"}
_SERVER_WORDS = {"server", "http", "grpc", "rpc", "api"}
_REQUEST_WORDS = {"request", "requests", "call", "calls", "handled", "duration", "latency"}
_NON_SERVER_WORDS = {"client", "size", "bytes", "body", "msg", "message", "messages", "started"}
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
    """What a metric measures, and how to convert its values to the unit."""

    signal: Signal
    measure: str
    unit: Unit
    factor: float = 1.0
    good: bool = False  # it measures success, so the failure rate is one minus the value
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
def meaning_of(name: str) -> Meaning | None:
    """Return what the words in a metric's name say that it measures, or None."""
    words = _outcome_words(name)
    present = set(words)
    ignored = present.intersection(_vocabulary()["ignore"])
    for rule in _vocabulary()["rule"]:
        if ignored.difference(rule.get("despite", ())):
            continue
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


def words_in(name: str) -> list[str]:
    for symbol, spelled in _SYMBOLS:
        name = symbol.sub(spelled, name)
    return [word.lower() for word in _WORD.findall(name)]


@cache
def known_words() -> frozenset[str]:
    """Return every word that says what a metric measures, or in which unit."""
    vocabulary = _vocabulary()
    lists = [choices for rule in vocabulary["rule"] for choices in rule["words"]]
    return frozenset().union(*lists, vocabulary["units"], *vocabulary["outcomes"].values())


@cache
def words_for(topic: str) -> frozenset[str]:
    """Return one of the lists under `topics` in metric_names.toml."""
    return frozenset(_vocabulary()["topics"][topic])


def seconds_per_unit(name: str) -> float | None:
    """Return the length of the unit of time in a name, or None if it has none."""
    unit, factor = _unit(words_in(name), Signal.OTHER)
    return factor if unit is Unit.SECONDS else None


def outcome_of(word: str) -> bool | None:
    """Return True for a word that means success, False for failure, and otherwise None."""
    outcomes = _vocabulary()["outcomes"]
    return True if word in outcomes["good"] else False if word in outcomes["bad"] else None


def is_liveness(name: str) -> bool:
    """Return whether the name is that of a metric such as `up`, which is 1 while all is well."""
    words = [word for word in words_in(name) if word not in ("status", "state", "check")]
    return bool(words) and words[-1] in _vocabulary()["liveness"] and "not" not in words


def subtype_in(name: str, signal: Signal) -> Subtype | None:
    """Guess the subtype of a measure that comes from outside without one."""
    patterns = _vocabulary()["subtypes"].get(signal, {})
    return next((Subtype(key) for key in patterns if re.search(patterns[key], name, re.I)), None)


def quantile_in(name: str) -> float | None:
    match = re.search(r"(?i)(?<![a-z])p(\d{2,3})(?!\d)", name)
    return float(f"0.{match[1]}") if match else None


def is_counter(name: str) -> bool:
    return name.endswith(("_total", "_count", "_sum"))


def is_additive(name: str) -> bool:
    """Return whether a gauge's series add up, as amounts do and shares and times do not."""
    words = words_in(name)
    is_level = _unit(words, Signal.OTHER)[0] in (Unit.RATIO, Unit.SECONDS)
    return not (is_level or _LEVEL_WORDS.intersection(words))


def unit_in(name: str) -> Unit:
    """Return the unit of a metric of unknown meaning, if its values need no conversion."""
    unit, factor = _unit(words_in(name), Signal.OTHER)
    return unit if factor == 1 and unit in (Unit.BYTES, Unit.SECONDS) else Unit.UNKNOWN


def subtype_of_unknown(name: str) -> Subtype:
    """Classify a metric that no rule matches: a limit, a request counter, or anything else."""
    words = set(words_in(name))
    if words & _LIMIT_WORDS and not is_counter(name):
        return Subtype.UNKNOWN_LIMIT
    is_requests = words & _SERVER_WORDS and words & _REQUEST_WORDS and not words & _NON_SERVER_WORDS
    return Subtype.UNREAD_REQUESTS if is_requests and is_counter(name) else Subtype.UNKNOWN_METRIC


@cache
def _vocabulary() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("metric_names.toml").read_text("utf-8"))


def _outcome_words(name: str) -> list[str]:
    """Return the words, with no failure from a remark as in "Success rate (errors excluded)"."""
    words = _with_negations_resolved(words_in(name))
    subject = _with_negations_resolved(words_in(_REMARK.split(name)[0]))
    if {outcome_of(word) for word in subject} - {None} == {True}:
        return [word for word in words if outcome_of(word) is not False]
    return words


def _with_negations_resolved(words: list[str]) -> list[str]:
    negations, result = _vocabulary()["outcomes"]["negations"], list[str]()
    for previous, word in zip(["", *words], words, strict=False):
        if word == "free" and outcome_of(previous) is False:
            result[-1] = "errorless"
        elif previous in negations and (good := outcome_of(word)) is not None:
            result.append("failure" if good else "errorless")
        else:
            result.append(word)
    return result


def _unit(words: list[str], signal: Signal) -> tuple[Unit, float]:
    if per := _PER_PERIOD.search(" ".join(words)):
        period = (int(per[1] or 1) or 1) * _PERIOD_SECONDS[per[2][0]]
        return Unit.BYTES_PER_SECOND if "bytes" in words else Unit.PER_SECOND, 1 / period
    for word, (unit, factor) in _vocabulary()["units"].items():
        if word in words:
            return Unit(unit), float(factor)
    return Unit.COUNT if signal in _COUNTED_SIGNALS else Unit.UNKNOWN, 1.0


def _measure(name: str, words: list[str], signal: Signal, unit: Unit) -> str:
    """Return a plain phrase for a simple name, and any other name as it is, to be recognised."""
    if len(words) > 3 + (signal is Signal.CLIENT_LATENCY) or "throttled" in words:
        return name
    if signal in (Signal.LATENCY, Signal.CLIENT_LATENCY):
        statistic = next(
            (word for word in words if _QUANTILE.fullmatch(word) or word in ("avg", "mean")), ""
        )
        return f"{statistic} {signal.replace('-', ' ')}" if statistic else name
    return _MEASURES.get((signal, unit), name)
