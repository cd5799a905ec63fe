"""Weighs a cause that the user proposes, such as "the database", against a report's evidence.

"No" needs a measurement that would have shown the cause. Without one, the answer is "not measured".
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.causes import CAUSE_ENTRIES
from opsagent.domain.diagnosis import Confidence, Kind, Suspect, Verdict
from opsagent.domain.evidence import ChangeKind, Evidence
from opsagent.domain.products import PRODUCTS, product_called_in, product_named
from opsagent.domain.report import Report
from opsagent.domain.signals import CAUSES, DETAILS, VITAL_SIGNS, Signal, Subtype
from opsagent.util.units import listed


@dataclass(frozen=True, slots=True)
class _Component:
    """A sort of server, which people name without knowing what its service is called."""

    name: str
    words: str  # in a question, or in a service's name
    products: tuple[str, ...]
    client_signals: tuple[Signal, ...] = ()  # what its clients show when it is in trouble

    def includes(self, service: str, product: str | None = None) -> bool:
        known = product or ((named := product_named(service)) and named.name)
        return known in self.products if known else _has(self.words, re.sub("[-_/.]", " ", service))


_DATABASE = _Component(
    "the database",
    r"\b(?:databases?|dbs?|sql|rds|data ?stores?|(?:slow|bad) quer(?:y|ies))\b|数据库|慢查询",
    ("postgres", "mysql", "mongodb", "pgbouncer"),
    (Signal.CONNECTION_POOL, Signal.LOCKS, Signal.PEER_TIME),
)
_COMPONENTS = (
    _DATABASE,
    _Component("the cache", r"\b(?:caches?|memcached?)\b|缓存", ("redis",), (Signal.PEER_TIME,)),
    _Component(
        "the queue",
        r"\b(?:queues?|brokers?|mq)\b|队列",
        ("kafka", "rabbitmq"),
        (Signal.QUEUE_LAG,),
    ),
    _Component(
        "the proxy",
        r"\b(?:proxy|load ?balancer|lb|ingress)\b|负载均衡|代理",
        tuple(name for name, product in PRODUCTS.items() if product.role == "proxy"),
    ),
)
_DEPENDENCY = r"\b(?:downstream|upstream|dependenc\w+|third.party|external)\b|下游|上游|依赖|第三方"
# What people say for a kind, beyond the `words` of causes.toml.
_MORE_WORDS = {
    Kind.CHANGE: r"\b(?:releases?|rolled out|changes?|version|upgrade|commit|push|build|shipped)\b"
    r"|上线|发版|变更",
    Kind.CONFIG: r"\b(?:flags?|toggles?|reload\w*|migrations?)\b|开关",
    Kind.TRAFFIC: r"\b(?:surge|bots?|attack|capacity)\b",
    Kind.CERTIFICATE: r"\b(?:certs?|ssl)\b",
    Kind.CRASH: r"\brestart|重启",
    Kind.NETWORK: r"\bpacket",
}
# Traffic is context to the diagnosis, so causes.toml gives it no signal.
_MORE_SIGNALS = {Kind.TRAFFIC: (Signal.TRAFFIC,)}
_KIND_NAMES = {
    Kind.CPU: "a CPU problem",
    Kind.DNS: "a DNS problem",
    Kind.TRAFFIC: "a rise in traffic",
}


class Judgement(NamedTuple):
    text: str  # begins with "Yes", "Possibly", "No" or "Not measured"
    facts: Sequence[Evidence] = ()


def names_a_cause(text: str) -> bool:
    return bool(_components_in(text) or _kinds_in(text) or _has(_DEPENDENCY, text))


def names_a_component(text: str) -> bool:
    """Tell whether the text speaks of a server itself, and not of a pool of connections to it."""
    return bool(_components_in(text)) and Kind.CONNECTION_POOL not in _kinds_in(text)


def details_of(report: Report, subtype: Subtype) -> list[Evidence]:
    """Return the report's breakdowns or its rare lines."""
    return [fact for fact in report.evidence if fact.subtype is subtype and fact.abnormal]


def judge(question: str, report: Report, names: ServiceNames) -> list[Judgement]:
    """Return a judgement for each cause that the question puts forward."""
    weigher, kinds = _Weigher(report), _kinds_in(question)
    services = names.named_in(question, plurals=False)
    services += names.unknown_in(question)
    if not (services or names_a_cause(question)):  # "could it be payments?"
        services = names.named_in(question)
    if kinds and services:  # "the release of user-service"
        return [weigher.kind(kind, services) for kind in kinds]
    judged = [weigher.services(name, [name]) for name in services]
    if names_a_component(question) and not services:
        judged += map(weigher.component, _components_in(question))
    judged += [weigher.kind(kind, ()) for kind in kinds]
    if not judged and _has(_DEPENDENCY, question):
        judged = [weigher.dependency()]
    return judged or [
        Judgement("Not measured: the report has nothing on that, so it cannot be ruled out.")
    ]


@dataclass(frozen=True)
class _Weigher:
    report: Report

    @property
    def _facts(self) -> list[Evidence]:
        facts = (
            f for f in self.report.evidence if not f.model_written and f.subtype not in DETAILS
        )
        return sorted(facts, key=lambda fact: not fact.abnormal)

    @property
    def _first(self) -> Suspect | None:
        return next(iter(self.report.suspects), None)

    def services(self, name: str, services: Sequence[str]) -> Judgement:
        first = self._first
        facts = [f for f in self._facts if f.who in services and f.signal is not Signal.CHANGE]
        if first and first.who in services:
            return self._yes(f"{first.who} is the first suspect", self._cited(first))
        if logged := self._rare_lines(services):
            return logged
        if first and self._is_sure and set(services) <= set(first.affects):
            text = f"No: {name} was affected, but the evidence points past it to {first.who}."
            return Judgement(text, facts)
        if rivals := [one for one in self.report.suspects if one.who in services]:
            text = f"Possibly: {rivals[0].who} is a suspect, but not the first."
            return Judgement(text, self._cited(rivals[0]))
        if any(fact.abnormal for fact in facts):
            return Judgement(f"Possibly: {name} changed too, but is not a suspect.", facts)
        if any(fact.signal in VITAL_SIGNS | CAUSES for fact in facts):
            return Judgement(f"No, as far as it was measured: {name} stayed normal.", facts)
        text = f"Not measured: the report has no vital sign of {name}, so it cannot be ruled out."
        return Judgement(f'{text} To look, ask "was {services[0]} ok then?".', facts)

    def _rare_lines(self, services: Sequence[str]) -> Judgement | None:
        """A change that was only logged leaves a service's own signals as they were."""
        rare = details_of(self.report, Subtype.RARE_LINE)
        if not (lines := [fact for fact in rare if fact.who in services or not services]):
            return None
        text = f"Possibly: {lines[0].who} logged a rare line as the trouble came"
        return Judgement(f"{text}, which may mark a change. That rests on the timing.", lines)

    def component(self, component: _Component) -> Judgement:
        members = {
            one.who for one in self.report.suspects if component.includes(one.who, one.product)
        }
        members |= {fact.who for fact in self._facts if component.includes(fact.who)}
        signs = [fact for fact in self._facts if fact.abnormal and _is_sign_of(component, fact)]
        if members:
            own = self.services(listed(sorted(members)), sorted(members))
            if not (signs and own.text.startswith("No")):
                return own
            text = f"Possibly: nothing changed in {listed(sorted(members))}, but its clients show"
            return Judgement(
                f"{text} signs that {component.name} can cause.", [*signs[:3], *own.facts]
            )
        text = f"Not measured: the report has no data from {component.name} itself"
        if signs:
            return Judgement(
                f"{text}. It is possible, as it can cause what its clients show.", signs
            )
        return Judgement(f"{text}, so it cannot be ruled out. Nothing in the report points to it.")

    def dependency(self) -> Judgement:
        first, asked = self._first, self.report.scope.services
        if first and (first.who not in asked if asked else first.affects):
            return self._yes(f"{first.who} is the first suspect", self._cited(first))
        own = {*asked, *((first.who, *first.affects) if first else ())}
        others = [f for f in self._facts if f.who not in own and f.signal in VITAL_SIGNS]
        text = "Not measured in full: a dependency with no telemetry cannot be ruled out."
        return Judgement(text + " These other services were measured." * bool(others), others)

    def kind(self, kind: Kind, services: Sequence[str]) -> Judgement:
        if kind is Kind.CHANGE:
            return self._change(services)
        first, name = self._first, _name_of(kind)
        for suspect in self.report.suspects:
            if suspect.kind == kind and (suspect.who in services or not services):
                if suspect is first:
                    return self._yes(
                        f"{name} is the cause found in {suspect.who}", self._cited(suspect)
                    )
                return Judgement(
                    f"Possibly: {suspect.who} shows it, but is not the first suspect.",
                    self._cited(suspect),
                )
        if kind is Kind.CONFIG and (rare := self._rare_lines(services)):
            return rare
        # A normal figure elsewhere says nothing about the service that broke.
        where = services or ([first.who] if first else self.report.scope.services)
        facts = [fact for fact in self._facts if _shows(kind, fact)]
        own = [fact for fact in facts if fact.who in where or not where]
        signs = (fact for fact in (own if services else facts) if fact.moved or fact.change)
        if moved := [fact for fact in signs if kind is not Kind.TRAFFIC or _rose(fact)]:
            text = f"Possibly: there are signs of {name}, but it is not the cause found."
            return Judgement(text, moved)
        if measured := [fact for fact in own if not fact.pattern]:
            return Judgement(
                f"No, as far as it was measured: there is no sign of {name}.", measured
            )
        whose = f" for {listed(list(where))}" if where else ""
        text = f"Not measured: nothing in the report would show {name}{whose}"
        logged = ", apart from error lines, and none of those names it" * bool(
            kind.cause.logs and self._has_logs(where)
        )
        return Judgement(f"{text}{logged}. It cannot be ruled out.", own)

    def _change(self, services: Sequence[str]) -> Judgement:
        first = self._first
        facts = [
            f
            for f in self._facts
            if f.signal is Signal.CHANGE and (f.who in services or not services)
        ]
        if trigger := [
            fact for fact in facts if first and fact.id == first.trigger and fact.change
        ]:
            what = trigger[0].change.name if trigger[0].change else "a change"
            text = f"Yes, probably: {what} of {trigger[0].who} came just before the trouble."
            return Judgement(f"{text} That rests on the timing.", trigger)
        if logged := self._rare_lines(services):
            return logged
        cleared = {id_ for statement in self.report.ruled_out for id_ in statement.evidence}
        where = services or ([first.who] if first else self.report.scope.services)
        own = [fact for fact in facts if fact.who in where or not where]
        if not own:
            whose = f" of {listed(list(where))}" if where else ""
            return Judgement(
                f"Not measured: the report has no record of the changes{whose}.", facts
            )
        if first and (open_ := [f for f in own if f.change and f.id not in cleared]):
            return Judgement(
                "Possibly: there was a change, but it is not named as the trigger.", open_
            )
        return Judgement("No, as far as changes are recorded: none fits the trouble.", own)

    @property
    def _is_sure(self) -> bool:
        first = self._first
        return bool(
            first
            and self.report.verdict is Verdict.INCIDENT
            and first.confidence is not Confidence.LOW
        )

    def _yes(self, reason: str, facts: Sequence[Evidence]) -> Judgement:
        first = self.report.suspects[0]
        answer = "Yes" if self._is_sure else "Possibly"
        text = f"{answer}: {reason}, with {first.confidence} confidence."
        unseen = " It has no telemetry, so this rests on what its callers saw." * (
            not first.measured
        )
        return Judgement(text + unseen, facts)

    def _cited(self, suspect: Suspect) -> list[Evidence]:
        return [fact for fact in self.report.evidence if fact.id in suspect.evidence]

    def _has_logs(self, services: Sequence[str]) -> bool:
        return any("logs" in one.checked for one in self.report.coverage if one.service in services)


def _components_in(text: str) -> list[_Component]:
    """Return the components that the text names. A product, such as Redis, is one by itself."""
    found = []
    for product in dict.fromkeys(_products_in(text)):
        sort = next((one for one in _COMPONENTS if product in one.products), _DATABASE)
        found.append(_Component(product, sort.words, (product,), sort.client_signals))
    return found or [one for one in _COMPONENTS if _has(one.words, text)]


def _products_in(text: str) -> Iterator[str]:
    named = map(product_named, re.findall(r"[A-Za-z]+", text))
    return (product.name for product in named if product)


def _kinds_in(text: str) -> list[Kind]:
    text = re.sub(r"(?i)load ?balancer|负载均衡", " ", text)
    return [
        kind
        for kind, cause in ((Kind.named(name), cause) for name, cause in CAUSE_ENTRIES.items())
        if not cause.symptom and kind is not Kind.ROUTING
        if _has(cause.words, text) or (kind in _MORE_WORDS and _has(_MORE_WORDS[kind], text))
    ]


def _name_of(kind: Kind) -> str:
    return _KIND_NAMES.get(kind) or f"a {kind.replace('-', ' ')} problem"


def _shows(kind: Kind, fact: Evidence) -> bool:
    """Tell whether the fact is one that this kind of cause would move."""
    cause = kind.cause
    if fact.pattern:
        return bool(cause.logs) and _has(cause.logs, fact.pattern.text)
    if fact.change:
        return kind is Kind.CONFIG and fact.change.kind is ChangeKind.CONFIGURATION
    if fact.fault:
        return fact.fault.kind == kind
    signals = (*cause.signals, *_MORE_SIGNALS.get(kind, ()))
    return fact.signal in signals or (fact.abnormal and fact.subtype in cause.subtypes)


def _rose(fact: Evidence) -> bool:
    return (fact.during or 0) > (fact.before or 0)


def _is_sign_of(component: _Component, fact: Evidence) -> bool:
    if not fact.pattern:
        return fact.signal in component.client_signals
    called = product_called_in(fact.pattern.text)
    return called.name in component.products if called else _has(component.words, fact.pattern.text)


def _has(pattern: str, text: str) -> bool:
    return bool(re.search(pattern, text, re.IGNORECASE | re.ASCII))
