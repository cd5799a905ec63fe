"""Finds past incidents by service, kind and words."""

import re
from collections import Counter
from collections.abc import Sequence
from sqlite3 import Connection

from opsagent.analysis.service_names import fold, search_terms
from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.store import incidents
from opsagent.store.entry import HistoryEntry
from opsagent.store.likeness import distinct

# What a question about the past says whatever it is about.
_FRAMING = re.compile(
    r"\b(?:a|about|again|ago|all|an|and|any|anything|are|at|be|been|before|by|can|cause[ds]?|d"
    r"|did|do|does|earlier|ever|fix(?:e[ds])?|for|from|ha[dsv]e?|happen(?:ed|s)?|history|how|i|in"
    r"|incidents?|is|issues?|it|last|latest|like|list|many|me|of|often|on|or|our|outages?|past"
    r"|please|previous(?:ly)?|problems?|recent(?:ly)?|resolved?|s|same|saw|see|seen|show|similar"
    r"|solved?|something|t|tell|that|the|there|these|this|times?|to|trouble|us|ve|was|we|were"
    r"|what|when|which|why|with|you)\b"
    "|以前|之前|过去|曾经|历史|上一?次|最近|发生|出现|遇到|见过|类似|相似|同样|事故|故障|事件|问题"
    "|情况|记录|怎么|如何|什么|时候|哪些|解决|修复|处理|原因|我们|是否|有没有|这[个种样]?"
    "|[的了吗呢过有是]",
    re.ASCII,
)
_MAX_TERMS = 40
_MIN_COVERAGE = 0.5


def search(
    connection: Connection,
    context: str,
    words: str,
    services: Sequence[str],
    kind: Kind | None,
    most: int,
) -> list[HistoryEntry]:
    """Each has the kind, half of the words, or a service and some of them.

    With nothing to match, the latest.
    """
    past = [one for one in incidents.entries(connection, context) if _was_trouble(one)]
    terms = _telling_terms(words, services)
    kind = None if kind is Kind.UNKNOWN else kind
    if not (terms or services or kind):
        return distinct(past, most)
    hits = Counter(id_ for term in terms for id_ in incidents.holding(connection, term))

    def score(one: HistoryEntry) -> float:
        coverage = hits[one.id] / max(1, len(terms))
        # Trouble of that service is no answer to a question about some other trouble of it.
        there = any(map(one.concerns, services)) and (coverage > 0 or not terms)
        matches = there + (kind is not None and one.kind == kind)
        return matches + coverage if matches or coverage >= _MIN_COVERAGE else 0

    ranked = sorted(filter(score, past), key=lambda one: (-score(one), one.resolved is None))
    return distinct(ranked, most)


def _was_trouble(entry: HistoryEntry) -> bool:
    blamed = entry.verdict != Verdict.HEALTHY and entry.service is not None
    return blamed or entry.resolved is not None


def _telling_terms(words: str, services: Sequence[str]) -> list[str]:
    """Without the services' names, of which "service" alone would match every other one."""
    text = fold(words)
    for service in services:
        text = re.sub(rf"(?a)\b{re.escape(fold(service))}\b", " ", text)
    terms = dict.fromkeys(search_terms(_FRAMING.sub(" ", text)))
    return [term for term in terms if term not in ("service", "服务")][:_MAX_TERMS]
