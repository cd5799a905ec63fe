"""Calls that the evidence speaks of: in a caller's error lines, or in a metric's name."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opsagent.analysis.blame.hosts import Hosts, stranger_at
from opsagent.analysis.blame.targets import targets_in
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Evidence
from opsagent.domain.signals import SYMPTOMS, Signal

_OUTBOUND = re.compile(r"(?i)(?<![a-z])(client|outbound|outgoing|upstream|calls?.to)(?![a-z])")


class Mention(NamedTuple):
    fact: Evidence  # the caller's
    callee: str
    failure: Kind | None = None  # None where it shows only that there is a call


def mentions(evidence: Sequence[Evidence], hosts: Hosts) -> Iterator[Mention]:
    for fact in evidence:
        if fact.pattern and fact.abnormal and fact.pattern.level not in ("info", "debug"):
            yield from _in_line(fact, hosts)
        elif fact.signal in SYMPTOMS | {Signal.CLIENT_LATENCY}:
            yield from _in_metric(fact, hosts)


def _in_line(fact: Evidence, hosts: Hosts) -> Iterator[Mention]:
    """A failed call has one target."""
    line = fact.pattern
    assert line
    for host, failure, addressed in targets_in(line.template, line.cause, line.example):
        callee = hosts.service_at(host, fact.service)
        if not callee and (name := stranger_at(host, addressed)):
            callee = None if hosts.has_namesakes(name) else name
        if callee and callee != fact.service:
            yield Mention(fact, callee, failure)
            return


def _in_metric(fact: Evidence, hosts: Hosts) -> Iterator[Mention]:
    if _OUTBOUND.search(fact.measure):
        for name in hosts.named_in(_OUTBOUND.sub(" ", fact.measure)):
            callee = hosts.service_at(name.rpartition("/")[2], fact.service)
            if callee and callee != fact.service:
                yield Mention(fact, callee)
