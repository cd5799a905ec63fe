"""Saves, lists and searches past investigations."""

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
from opsagent.domain.report import PastIncident, Report
from opsagent.util.units import MINUTE

LOG_SIGN = "log "
_ID = re.compile(r"(?:INC-?)?(\d{8})-(\d{1,9})", re.IGNORECASE | re.ASCII)
_MAX_SIGNS = 20

_NUMBER = "(SELECT number FROM incidents WHERE id = ?)"

# Runs see only their own windows, so trouble with a shorter pause than this counts as one.
_PAUSE = 30 * MINUTE
# Errors and latency rise in most incidents; it takes a third signal for a likeness to tell.
_MIN_SIGNALS, _MIN_SHARE = 3, 2 / 3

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

# Where a value is new, the word that this release has for "something else".
_STAND_INS = {"kind": "unknown", "unit": "unknown", "signal": "other", "verdict": "inconclusive"}


class HistoryEntry(NamedTuple):
    """Named as the columns are. Verdict and kind are text, which a later release may add to."""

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
    def of(cls, report: Report, context: str, asked: float) -> "HistoryEntry":
        scope, first = report.scope, next(iter(report.suspects), None)
        facts = [f for f in report.evidence if first and f.id in first.evidence and f.abnormal]
        signs = [LOG_SIGN + f.pattern.template if f.pattern else f.signal.value for f in facts]
        named = [first.who, first.service, *first.affects] if first else []
        return cls(
            id=report.id or "",
            context=context,
            asked=asked,
            began=report.onset or scope.start,
            ended=(first and first.ended) or scope.end,
            verdict=report.verdict.value,
            service=first.who if first else None,
            kind=first.kind.value if first else None,
            question=report.question,
            summary=report.summary,
            services=_lines([*named, *scope.services]),
            signs=_lines(signs[:_MAX_SIGNS]),
        )

    def concerns(self, service: str) -> bool:
        return service.casefold() in self.services.casefold().split("\n")

    def with_logs(self) -> PastIncident:
        signs = self.signs.split("\n")
        logs = tuple(one.removeprefix(LOG_SIGN) for one in signs if one.startswith(LOG_SIGN))
        return self.as_past().model_copy(update={"logs": logs})

    def as_past(self) -> PastIncident:
        return PastIncident(
            id=self.id,
            time=self.began,
            verdict=next((one for one in Verdict if one == self.verdict), Verdict.INCONCLUSIVE),
            service=self.service,
            kind=next((k for k in Kind if k == self.kind), Kind.UNKNOWN) if self.kind else None,
            summary=self.summary,
            cause=self.cause,
            fix=self.fix,
        )


def _lines(texts: list[str]) -> str:
    return "\n".join(dict.fromkeys(" ".join(text.split()) for text in texts))


def incident_id(day: str, number: int, simulated: bool = False) -> str:
    """A simulated report's id is never that of a real one, which a command could act on."""
    return f"{'DEMO' if simulated else 'INC'}-{day}-{number:02}"


def read_id(text: str) -> str | None:
    """In any case, and with or without the prefix and the leading zero."""
    found = _ID.fullmatch(text.strip())
    return incident_id(found[1], int(found[2])) if found else None


_COLUMNS = ", ".join(HistoryEntry._fields)


def next_id(connection: Connection, day: date, simulated: bool = False) -> str:
    key = f"{day:%Y%m%d}"
    connection.execute("INSERT OR IGNORE INTO days (day, last) VALUES (?, 0)", [key])
    connection.execute("UPDATE days SET last = last + 1 WHERE day = ?", [key])
    (last,) = connection.execute("SELECT last FROM days WHERE day = ?", [key]).fetchone()
    return incident_id(key, last, simulated)


def add(
    connection: Connection, entry: HistoryEntry, written: str, quoted: Sequence[str] = ()
) -> None:
    """`written` is the report's JSON, and `quoted` the ids of the incidents that it cites."""
    places = ", ".join("?" * len(entry))
    added = connection.execute(f"INSERT INTO incidents ({_COLUMNS}) VALUES ({places})", entry)
    number = added.lastrowid
    connection.execute("INSERT INTO reports (number, json) VALUES (?, ?)", [number, written])
    connection.execute("INSERT INTO words (rowid, terms) VALUES (?, ?)", [number, _terms(entry)])
    connection.executemany(
        "INSERT INTO quotes (quoted, number) VALUES (?, ?)", [(id_, number) for id_ in quoted]
    )


def entries(connection: Connection, context: str | None) -> list[HistoryEntry]:
    """The latest first. None is every context."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM incidents WHERE :context IS NULL OR context = :context "
        "ORDER BY asked DESC, number DESC",
        {"context": context},
    )
    return list(map(HistoryEntry._make, rows))


def page(connection: Connection, context: str, before: str | None, most: int) -> list[HistoryEntry]:
    """The last that were saved, or the last before the one with that id."""
    rows = connection.execute(
        f"SELECT {_COLUMNS} FROM incidents WHERE +context = ? "  # the plus spares a sort
        f"AND (? IS NULL OR number < {_NUMBER}) ORDER BY number DESC LIMIT ?",
        [context, before, before, most],
    )
    return list(map(HistoryEntry._make, rows))


def entry_of(connection: Connection, id_: str) -> HistoryEntry | None:
    row = connection.execute(f"SELECT {_COLUMNS} FROM incidents WHERE id = ?", [id_]).fetchone()
    return HistoryEntry._make(row) if row else None


def written_of(connection: Connection, id_: str) -> str:
    (text,) = connection.execute(f"SELECT json FROM reports WHERE number = {_NUMBER}", [id_])
    return str(text[0])


def holding(connection: Connection, term: str) -> set[str]:
    """The ids of those whose text has this term of `search_terms`."""
    rows = connection.execute(
        "SELECT id FROM incidents WHERE number IN (SELECT rowid FROM words WHERE words MATCH ?)",
        [f'"{term}"'],
    )
    return {id_ for (id_,) in rows}


def resolve(connection: Connection, entry: HistoryEntry) -> None:
    connection.execute(
        "UPDATE incidents SET cause = ?, fix = ?, resolved = ? WHERE id = ?",
        [entry.cause, entry.fix, entry.resolved, entry.id],
    )
    connection.execute(
        f"UPDATE words SET terms = ? WHERE rowid = {_NUMBER}", [_terms(entry), entry.id]
    )


def delete(connection: Connection, ids: Sequence[str]) -> None:
    for id_ in ids:
        for table, key in (("reports", "number"), ("quotes", "number"), ("words", "rowid")):
            connection.execute(f"DELETE FROM {table} WHERE {key} = {_NUMBER}", [id_])
        connection.execute("DELETE FROM incidents WHERE id = ?", [id_])
    for id_ in ids:
        _unquote(connection, id_)
    # Until its segments are merged, the index only marks a word as deleted.
    connection.execute("INSERT INTO words (words) VALUES ('optimize')")


def _unquote(connection: Connection, id_: str) -> None:
    """The one edit that a stored report ever gets: it would keep the deleted text alive."""
    quoting = "SELECT number, json FROM reports JOIN quotes USING (number) WHERE quoted = ?"
    for number, written in connection.execute(quoting, [id_]).fetchall():
        report = json.loads(written)
        report["similar"] = [one for one in report["similar"] if one["id"] != id_]
        text = json.dumps(report, indent=2, ensure_ascii=False) + "\n"
        connection.execute("UPDATE reports SET json = ? WHERE number = ?", [text, number])
    connection.execute("DELETE FROM quotes WHERE quoted = ?", [id_])


def _terms(entry: HistoryEntry) -> str:
    signs = [sign.removeprefix(LOG_SIGN) for sign in entry.signs.split("\n")]
    texts = [entry.question, entry.summary, entry.service, entry.kind, entry.cause, entry.fix]
    return " ".join(search_terms("\n".join(filter(None, [*texts, *signs]))))


def similar(this: HistoryEntry, past: Iterable[HistoryEntry], most: int) -> list[HistoryEntry]:
    """Resolved ones first, then the most alike. Equals keep their order."""
    if this.verdict == Verdict.HEALTHY or not this.service:
        return []
    signs = _signs(this)
    scored = [
        (score, one)
        for one in past
        if one.verdict != Verdict.HEALTHY
        and not _coincide(this, one)
        and (score := _likeness(this, signs, one))
    ]
    scored.sort(key=lambda pair: (pair[1].resolved is None, -pair[0]))
    return distinct((one for _, one in scored), most)


def distinct(ranked: Iterable[HistoryEntry], most: int) -> list[HistoryEntry]:
    """Of several runs about one incident, only the first, unless another has a resolution."""
    kept: list[HistoryEntry] = []
    for one in ranked:
        if len(kept) >= most:
            break
        repeats = any(one.service == other.service and _coincide(one, other) for other in kept)
        if one.resolved is not None or not repeats:
            kept.append(one)
    return kept


def _coincide(one: HistoryEntry, other: HistoryEntry) -> bool:
    return one.began <= other.ended + _PAUSE and other.began <= one.ended + _PAUSE


def _signs(entry: HistoryEntry) -> set[str]:
    return set(entry.signs.split("\n")) - {""}


def _likeness(this: HistoryEntry, signs: set[str], other: HistoryEntry) -> float:
    theirs = _signs(other)
    shared = signs & theirs
    share = len(shared) / max(1, len(signs | theirs))
    like_evidence = any(sign.startswith(LOG_SIGN) for sign in shared) or (
        len(shared) >= _MIN_SIGNALS and share >= _MIN_SHARE
    )
    same_kind = this.kind == other.kind != Kind.UNKNOWN
    matches = (this.service == other.service) + same_kind + like_evidence
    return matches + share if matches else 0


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
    past = [one for one in entries(connection, context) if _was_trouble(one)]
    terms = _telling_terms(words, services)
    kind = None if kind is Kind.UNKNOWN else kind
    if not (terms or services or kind):
        return distinct(past, most)
    hits = Counter(id_ for term in terms for id_ in holding(connection, term))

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


def read_report(written: str) -> Report | None:
    """None where not even its question, verdict, summary and scope can be read."""
    try:
        data = json.loads(written)
    except ValueError:
        return None
    while True:
        try:
            return _without_loose_ends(Report.model_validate(data))
        except ValidationError as error:
            faults = error.errors()
        unknown = [fault for fault in faults if fault["type"] == "extra_forbidden"]
        # Any other repair may move the items of a list, and with them the other faults.
        for fault in unknown or faults[:1]:
            place = fault["loc"][:-1] if fault["type"] == "missing" else fault["loc"]
            if not place:
                return None
            _repair(data, place, fault["type"] == "enum")


def _repair(data: Any, place: tuple[int | str, ...], new_word: bool) -> None:
    *path, last = place
    for step in path:
        data = data[step]
    stand_in = _STAND_INS.get(str(last)) if new_word else None
    if stand_in and data[last] != stand_in:
        data[last] = stand_in
    else:
        del data[last]


def _without_loose_ends(report: Report) -> Report:
    """The views look up the evidence of a suspect, some of which may have been left out."""
    known = {fact.id for fact in report.evidence}
    suspects = tuple(
        one.model_copy(
            update={
                "evidence": tuple(id_ for id_ in one.evidence if id_ in known),
                "trigger": one.trigger if one.trigger in known else None,
            }
        )
        for one in report.suspects
    )
    return report.model_copy(update={"suspects": suspects})
