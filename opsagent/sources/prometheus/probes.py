"""Chooses the queries that suit a server's metric names: known conventions first, then words."""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from string import Template

from opsagent.domain.signals import Signal
from opsagent.domain.units import Unit
from opsagent.sources.metric_names import Meaning, meaning_of

_PLAIN_NAME = re.compile(r"[A-Za-z_:][A-Za-z0-9_:]*")
_PARTS = ("_bucket", "_sum", "_count", "_max", "_created")
_LATENCIES = (Signal.LATENCY, Signal.CLIENT_LATENCY)
_ADDITIVE = (Signal.TRAFFIC, Signal.THROUGHPUT, Signal.CRASH)


@dataclass(frozen=True, slots=True)
class Probe:
    meaning: Meaning
    query: str
    needs: tuple[str, ...]
    slot: str
    where: str = ""
    keep: tuple[str, ...] = ()
    supplement: bool = False

    def promql(self, by: Sequence[str], matchers: Sequence[str], window: int, step: int) -> str:
        text = Template(" ".join(self.query.split())).substitute(
            by=", ".join([*by, *self.keep]),
            where=",".join(filter(None, [*matchers, self.where])) or "\0",
            range=f"{window}s",
            step=f"{step}s",
        )
        return text.replace("{\0}", "").replace("\0,", "")


@dataclass(frozen=True, slots=True)
class Conventions:
    service_labels: tuple[str, ...]
    not_generic: tuple[str, ...]
    probes: tuple[Probe, ...]


@cache
def conventions() -> Conventions:
    data = tomllib.loads(files(__package__).joinpath("conventions.toml").read_text("utf-8"))
    probes = tuple(
        Probe(
            Meaning(Signal(entry["signal"]), entry["measure"], Unit(entry["unit"])),
            entry["query"],
            tuple(entry["needs"]),
            entry.get("slot", entry["signal"]),
            entry.get("where", ""),
            tuple(entry.get("keep", ())),
            entry.get("supplement", False),
        )
        for entry in data["probe"]
    )
    return Conventions(tuple(data["service_labels"]), tuple(data["not_generic"]), probes)


def known_probes(names: set[str]) -> list[Probe]:
    return [probe for probe in conventions().probes if names.issuperset(probe.needs)]


def generic_probes(names: set[str]) -> tuple[list[Probe], set[str]]:
    """Probes for the other metrics, the most telling signals first; and the names left unread."""
    probes: list[Probe] = []
    unread = set()
    for name in sorted(names - {"up", "target_info"}):
        if name.startswith(conventions().not_generic):
            continue
        base = next((name.removesuffix(part) for part in _PARTS if name.endswith(part)), name)
        distribution = {f"{base}_sum", f"{base}_count"} <= names or f"{base}_bucket" in names
        meaning = meaning_of(base if distribution else name)
        if not (meaning and _PLAIN_NAME.fullmatch(name)):
            unread.add(base if distribution else name)
        elif distribution:
            probes += _distribution_probes(name, base, meaning, names)
        elif not name.endswith("_total"):
            probes.append(_gauge_probe(name, meaning))
        elif meaning.signal in _LATENCIES or meaning.good:
            unread.add(name)  # a total time means nothing without its count
        else:
            probes.append(_counter_probe(name, meaning))
    order = list(Signal)
    return sorted(probes, key=lambda probe: order.index(probe.meaning.signal)), unread


def _rate(name: str, by: str = "$by") -> str:
    return f"sum by ({by}) (rate({name}{{$where}}[$range]))"


def _distribution_probes(
    name: str, base: str, meaning: Meaning, names: set[str]
) -> Iterator[Probe]:
    if name == f"{base}_bucket":
        query = f"histogram_quantile(0.99, {_rate(name, 'le, $by')})"
        yield Probe(replace(meaning, measure=f"p99 of {base}"), query, (name,), base)
    elif name == f"{base}_sum" and f"{base}_bucket" not in names:
        query = f"{_rate(name)} / {_rate(f'{base}_count')}"
        yield Probe(replace(meaning, measure=f"mean of {base}"), query, (name,), base)
    elif name == f"{base}_count" and meaning.signal is Signal.LATENCY:
        traffic = Meaning(Signal.TRAFFIC, f"rate of {base}", Unit.PER_SECOND)
        yield Probe(traffic, _rate(name), (name,), Signal.TRAFFIC)


def _gauge_probe(name: str, meaning: Meaning) -> Probe:
    worst = "sum" if meaning.signal in _ADDITIVE else "min" if meaning.good else "max"
    # Unlike a bare selector, this does not repeat a last value for five minutes.
    return Probe(
        meaning, f"{worst} by ($by) (last_over_time({name}{{$where}}[$step]))", (name,), name
    )


def _counter_probe(name: str, meaning: Meaning) -> Probe:
    if meaning.unit is Unit.SECONDS:
        unit = Unit.CORES if meaning.signal is Signal.CPU else Unit.UNKNOWN
    else:
        unit = Unit.BYTES_PER_SECOND if meaning.unit is Unit.BYTES else Unit.PER_SECOND
    slot = Signal.TRAFFIC if meaning.signal is Signal.TRAFFIC else name
    return Probe(replace(meaning, measure=f"rate of {name}", unit=unit), _rate(name), (name,), slot)
