"""Saves, lists, compares and searches past investigations, within the caller's transaction."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import date
from sqlite3 import Connection
from typing import Any, NamedTuple

from pydantic import ValidationError

from opsagent.analysis.service_names import fold, search_terms
from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.report import DiagnosedFindings, PastIncident, Report
from opsagent.util.units import MINUTE

_LOG_SIGN = "log "
_ID = re.compile(r"(?:INC-?)?(\d{8})-(\d{1,9})", re.IGNORECASE | re.ASCII)
_MAX_SIGNS = 20

_NUMBER_FOR_ID = "(SELECT number FROM incidents WHERE id = ?)"

# Runs see only their own windows, so trouble with a shorter pause than this counts as one.
_MAX_PAUSE = 30 * MINUTE
# Errors and latency rise in most incidents, so similar ones must share a third signal.
_MIN_SIGNALS, _MIN_SIGN_OVERLAP = 3, 2 / 3

# Filler words that any question about past incidents may contain.
_FILLER_WORDS = re.compile(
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
_MIN_TERM_COVERAGE = 0.5

# What replaces an enum value that this release does not know, by field.
_FALLBACKS = {"kind": "unknown", "unit": "unknown", "signal": "other", "verdict": "inconclusive"}


class HistoryEntry(NamedTuple):
    """One row of the `incidents` table. Verdict and kind are text, as a release may add values."""

    id: str
    context: str  # empty for none
    asked: float
    began: float
    ended: float
    verdict: str
    service: str | None
    kind: str | None
    question: str
    summary: str
    services: str  # one a line: those that were blamed, hurt or asked about
    signs: str  # one a line: the signals that moved at the first suspect, and its log templates
    cause: str | None = None
    fix: str | None = None
    resolved: float | None = None

    @classmethod
    def of(cls, report: Report | DiagnosedFindings, context: str, asked: float) -> "HistoryEntry":
        """Make the entry of a report, or of findings that are to be compared with the history."""
        id_, summary = (report.id, report.summary) if isinstance(report, Report) else (None, "")
        scope, first = report.scope, next(iter(report.suspects), None)
        facts = [f for f in report.evidence if first and f.id in first.evidence and f.abnormal]
        signs = [_LOG_SIGN + f.pattern.template if f.pattern else f.signal.value for f in facts]
        named = [first.who, first.service, *first.affects] if first else []
        return cls(
            id=id_ or "",
            context=context,
            asked=asked,
            began=report.onset or scope.start,
            ended=(first and first.ended) or scope.end,
            verdict=report.verdict.value,
            service=first.who if first else None,
            kind=first.kind.value if first else None,
            question=report.question,
            summary=summary,
            services=_lines([*named, *scope.services]),
            signs=_lines(signs[:_MAX_SIGNS]),
        )

    def concerns(self, service: str) -> bool:
        return service.casefold() in self.services.casefold().split("\n")

    def with_logs(self) -> PastIncident:
        """Return `as_past()` with the first suspect's log templates added."""
        signs = self.signs.split("\n")
        logs = tuple(sign.removeprefix(_LOG_SIGN) for sign in signs if sign.startswith(_LOG_SIGN))
        return self.as_past().model_copy(update={"logs": logs})

    def as_past(self) -> PastIncident:
        return PastIncident(
            id=self.id,
            time=self.began,
            verdict=next(
                (verdict for verdict in Verdict if verdict == self.verdict), Verdict.INCONCLUSIVE
            ),
            service=self.service,
            kind=Kind.named(self.kind) if self.kind else None,
            summary=self.summary,
            cause=self.cause,
            fix=self.fix,
        )


_COLUMNS = ", ".join(HistoryEntry._fields)


def _lines(texts: list[str]) -> str:
    return "\n".join(dict.fromkeys(" ".join(text.split()) for text in texts))


def incident_id(day: str, number: int, simulated: bool = False) -> str:
    """Format an id. Demo ids have their own prefix, so no command takes one for a real id."""
    return f"{'DEMO' if simulated else 'INC'}-{day}-{number:02}"


def parse_id(text: str) -> str | None:
    """Parse an id in any case, with or without its prefix and leading zero. None if it is no id."""
    match = _ID.fullmatch(text.strip())
    return incident_id(match[1], int(match[2])) if match else None


def next_id(connection: Connection, day: date, simulated: bool = False) -> str:
    key = f"{day:%Y%m%d}"
    connection.execute("INSERT OR IGNORE INTO days (day, last) VALUES (?, 0)", [key])
    connection.execute("UPDATE days SET last = last + 1 WHERE day = ?", [key])
    (last,) = connection.execute("SELECT last FROM days WHERE day = ?", [key]).fetchone()
    return incident_id(key, last, simulated)


def add(
    connection: Connection, entry: HistoryEntry, report_json: str, quoted: Sequence[str] = ()
) -> None:
    """Save an investigation. `quoted` holds the ids of the incidents that its report cites."""
    places = ", ".join("?" * len(entry))
    added = connection.execute(f"INSERT INTO incidents ({_COLUMNS}) VALUES ({places})", entry)
    number = added.lastrowid
    connection.execute("INSERT INTO reports (number, json) VALUES (?, ?)", [number, report_json])
    connection.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", [number, _terms(entry)])
    connection.executemany(
        "INSERT INTO quotes (quoted, number) VALUES (?, ?)", [(id_, number) for id_ in quoted]
    )


def entries(connection: Connection, context: str | None) -> list[HistoryEntry]:
    """Return a context's entries, latest first. None means every context."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM incidents WHERE :context IS NULL OR context = :context "
        "ORDER BY asked DESC, number DESC",
        {"context": context},
    )
    return list(map(HistoryEntry._make, rows))


def page(
    connection: Connection, context: str, before: str | None, limit: int
) -> list[HistoryEntry]:
    """Return the latest entries, or the latest that were saved before the id `before`."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM incidents WHERE +context = ? "  # the plus avoids a sort
        f"AND (? IS NULL OR number < {_NUMBER_FOR_ID}) ORDER BY number DESC LIMIT ?",
        [context, before, before, limit],
    )
    return list(map(HistoryEntry._make, rows))


def entry_of(connection: Connection, id_: str) -> HistoryEntry | None:
    row = connection.execute(f"SELECT {_COLUMNS} FROM incidents WHERE id = ?", [id_]).fetchone()
    return HistoryEntry._make(row) if row else None


def report_json_of(connection: Connection, id_: str) -> str:
    """Return a report's JSON as it was saved."""
    (text,) = connection.execute(f"SELECT json FROM reports WHERE number = {_NUMBER_FOR_ID}", [id_])
    return str(text[0])


def _ids_with_term(connection: Connection, term: str) -> set[str]:
    """Return the ids of the entries that contain this term from `search_terms`."""
    rows = connection.execute(
        "SELECT id FROM incidents WHERE number IN (SELECT rowid FROM words WHERE words MATCH ?)",
        [f'"{term}"'],
    )
    return {id_ for (id_,) in rows}


def resolve(connection: Connection, entry: HistoryEntry) -> None:
    """Save an entry's cause and fix, and index them for search."""
    connection.execute(
        "UPDATE incidents SET cause = ?, fix = ?, resolved = ? WHERE id = ?",
        [entry.cause, entry.fix, entry.resolved, entry.id],
    )
    connection.execute(
        f"UPDATE words SET terms = ? WHERE rowid = {_NUMBER_FOR_ID}", [_terms(entry), entry.id]
    )


def delete(connection: Connection, ids: Sequence[str]) -> None:
    for id_ in ids:
        for table, key in (("reports", "number"), ("quotes", "number"), ("words", "rowid")):
            connection.execute(f"DELETE FROM {table} WHERE {key} = {_NUMBER_FOR_ID}", [id_])
        connection.execute("DELETE FROM incidents WHERE id = ?", [id_])
    for id_ in ids:
        _remove_citations(connection, id_)
    # Until its segments are merged, the index only marks a word as deleted.
    connection.execute("INSERT INTO words (words) VALUES ('optimize')")


def _remove_citations(connection: Connection, id_: str) -> None:
    """Remove a deleted incident from the reports that cite it, so that none of its text remains."""
    quoting = "SELECT number, json FROM reports JOIN quotes USING (number) WHERE quoted = ?"
    for number, report_json in connection.execute(quoting, [id_]).fetchall():
        report = json.loads(report_json)
        report["similar"] = [cited for cited in report["similar"] if cited["id"] != id_]
        text = json.dumps(report, indent=2, ensure_ascii=False) + "\n"
        connection.execute("UPDATE reports SET json = ? WHERE number = ?", [text, number])
    connection.execute("DELETE FROM quotes WHERE quoted = ?", [id_])


def _terms(entry: HistoryEntry) -> str:
    signs = [sign.removeprefix(_LOG_SIGN) for sign in entry.signs.split("\n")]
    texts = [entry.question, entry.summary, entry.service, entry.kind, entry.cause, entry.fix]
    return " ".join(search_terms("\n".join(filter(None, [*texts, *signs]))))


def similar(current: HistoryEntry, past: Iterable[HistoryEntry], limit: int) -> list[HistoryEntry]:
    """Return past incidents like this one: resolved ones first, then the most alike."""
    if current.verdict == Verdict.HEALTHY or not current.service:
        return []
    signs = _signs(current)
    scored = [
        (score, entry)
        for entry in past
        if entry.verdict != Verdict.HEALTHY
        and not _coincide(current, entry)
        and (score := _similarity(current, signs, entry))
    ]
    scored.sort(key=lambda pair: (pair[1].resolved is None, -pair[0]))
    return _distinct((entry for _, entry in scored), limit)


def _distinct(ranked: Iterable[HistoryEntry], limit: int) -> list[HistoryEntry]:
    """Keep only the first of several runs about one incident, and any that has a resolution."""
    kept: list[HistoryEntry] = []
    for entry in ranked:
        if len(kept) >= limit:
            break
        repeats = any(entry.service == other.service and _coincide(entry, other) for other in kept)
        if entry.resolved is not None or not repeats:
            kept.append(entry)
    return kept


def _coincide(first: HistoryEntry, second: HistoryEntry) -> bool:
    return first.began <= second.ended + _MAX_PAUSE and second.began <= first.ended + _MAX_PAUSE


def _signs(entry: HistoryEntry) -> set[str]:
    return set(entry.signs.split("\n")) - {""}


def _similarity(current: HistoryEntry, signs: set[str], other: HistoryEntry) -> float:
    other_signs = _signs(other)
    shared = signs & other_signs
    share = len(shared) / max(1, len(signs | other_signs))
    like_evidence = any(sign.startswith(_LOG_SIGN) for sign in shared) or (
        len(shared) >= _MIN_SIGNALS and share >= _MIN_SIGN_OVERLAP
    )
    same_kind = current.kind == other.kind != Kind.UNKNOWN
    matches = (current.service == other.service) + same_kind + like_evidence
    return matches + share if matches else 0


def search(
    connection: Connection,
    context: str,
    words: str,
    services: Sequence[str],
    kind: Kind | None,
    limit: int,
) -> list[HistoryEntry]:
    """Return the entries that match the kind, half of the words, or a service and some words.

    With nothing to match, return the latest.
    """
    past = [entry for entry in entries(connection, context) if _was_trouble(entry)]
    terms = _query_terms(words, services)
    kind = None if kind is Kind.UNKNOWN else kind
    if not (terms or services or kind):
        return _distinct(past, limit)
    hits = Counter(id_ for term in terms for id_ in _ids_with_term(connection, term))

    def score(entry: HistoryEntry) -> float:
        coverage = hits[entry.id] / max(1, len(terms))
        # If the question has search terms, the service alone is not a match.
        in_service = any(map(entry.concerns, services)) and (coverage > 0 or not terms)
        matches = in_service + (kind is not None and entry.kind == kind)
        return matches + coverage if matches or coverage >= _MIN_TERM_COVERAGE else 0

    ranked = sorted(filter(score, past), key=lambda entry: (-score(entry), entry.resolved is None))
    return _distinct(ranked, limit)


def _was_trouble(entry: HistoryEntry) -> bool:
    blamed = entry.verdict != Verdict.HEALTHY and entry.service is not None
    return blamed or entry.resolved is not None


def _query_terms(words: str, services: Sequence[str]) -> list[str]:
    """Return a question's search terms, without filler words and service names."""
    text = fold(words)
    for service in services:
        text = re.sub(rf"(?a)\b{re.escape(fold(service))}\b", " ", text)
    terms = dict.fromkeys(search_terms(_FILLER_WORDS.sub(" ", text)))
    return [term for term in terms if term not in ("service", "服务")][:_MAX_TERMS]


def read_report(report_json: str) -> Report | None:
    """Read a report from any release, leaving out what this release does not know.

    Return None if even its question, verdict, summary and scope cannot be read.
    """
    try:
        data = json.loads(report_json)
    except ValueError:
        return None
    while True:
        try:
            return _without_dangling_ids(Report.model_validate(data))
        except ValidationError as error:
            faults = error.errors()
        unknown = [fault for fault in faults if fault["type"] == "extra_forbidden"]
        # Any other repair may move the items of a list, and with them the other faults.
        for fault in unknown or faults[:1]:
            place = fault["loc"][:-1] if fault["type"] == "missing" else fault["loc"]
            if not place:
                return None
            _repair(data, place, fault["type"] == "enum")


def _repair(data: Any, place: tuple[int | str, ...], unknown_value: bool) -> None:
    *path, last = place
    for step in path:
        data = data[step]
    fallback = _FALLBACKS.get(str(last)) if unknown_value else None
    if fallback and data[last] != fallback:
        data[last] = fallback
    else:
        del data[last]


def _without_dangling_ids(report: Report) -> Report:
    """Drop the suspects' references to evidence that could not be read."""
    known = {fact.id for fact in report.evidence}
    suspects = tuple(
        suspect.model_copy(
            update={
                "evidence": tuple(id_ for id_ in suspect.evidence if id_ in known),
                "trigger": suspect.trigger if suspect.trigger in known else None,
            }
        )
        for suspect in report.suspects
    )
    return report.model_copy(update={"suspects": suspects})
