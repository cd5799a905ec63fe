"""Finds the evidence that some words are about."""

import re

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.evidence import Evidence
from opsagent.domain.report import Report
from opsagent.domain.signals import LOG_SIGNALS, Signal

_SIGNALS = {
    r"\b(?:latenc|slow|p\d\d)|延迟|耗时|慢": {Signal.LATENCY},
    r"\b(?:error|fail|5xx)|错|失败": {Signal.ERRORS, Signal.LOG_ERRORS},
    r"\b(?:traffic|load|requests|qps|surge)|流量|负载|请求量": {Signal.TRAFFIC},
    r"\b(?:cpu|throttl)": {Signal.CPU},
    r"\b(?:memory|heap|oom|gc\b)|内存": {Signal.MEMORY},
    r"\b(?:pool|connection|database|db\b)|连接|数据库": {Signal.CONNECTION_POOL},
    r"\b(?:logs?\b|exception)|日志": set(LOG_SIGNALS),
}
_TELLING_WORD = re.compile(
    r"\b(?!wh|were|with|from|have|could|might|about|service|stayed|near|until|much"
    r"|th(?:at|is|e))[a-z]{4,}"
)


def signals_in(words: str) -> set[Signal]:
    found = (some for pattern, some in _SIGNALS.items() if re.search(pattern, words, re.I | re.A))
    return set().union(*found)


def _telling(text: str) -> set[str]:
    return set(_TELLING_WORD.findall(text.lower()))


def facts_about(words: str, report: Report, names: ServiceNames) -> list[Evidence]:
    """The first suspect's and the abnormal come first. None where the words match nothing."""
    services, signals = names.named_in(words, plurals=False), signals_in(words)
    facts = [fact for fact in report.evidence if not services or fact.who in services]
    if signals:
        facts = [fact for fact in facts if fact.signal in signals]
    else:
        said = [f for f in facts if _telling(words) & _telling(f"{f.signal} {f.statement}")]
        facts = said or (facts if services else [])
    first = [suspect.who for suspect in report.suspects[:1]] or report.scope.services
    return sorted(facts, key=lambda fact: (fact.who not in first, not fact.abnormal))
