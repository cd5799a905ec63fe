"""Reads from a log line which host a call failed to reach, and how. The text is untrusted."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from opsagent.analysis.causes import kind_in_log
from opsagent.domain.diagnosis import Kind

# How a call failed, and what that says of the far end. The first to match wins.
_FAILURES = {
    Kind.CONNECTION_POOL: r"too many (connections|clients)|remaining connection slots"
    r"|max(imum)? number of clients",
    Kind.NETWORK: r"no route to host|(network|host) is unreachable|E(HOST|NET)UNREACH",
    Kind.CRASH: r"refused|no (healthy|live) upstream|no \w+ available for|\bis down\b",
    Kind.LATENCY: r"timed? ?out|deadline ?exceeded|ETIMEDOUT|\b504\b(?! ?ms)",
    Kind.ERRORS: r"(status|code|http|returned|answered|responded|with|got)\W{1,3}5\d\d\b(?! ?ms)"
    r"|\b5\d\d (from|service|internal|bad)|unavailable|unreachable|connection ?(reset|closed|lost)"
    r"|ECONNRESET|link failure|(not|n't|unable to|failed to) (connect|reach|call)"
    r"|(error|failed|failure) (while |when )?(calling|connecting)"
    r"|\b(call|request|connection) to \S+ failed",
}
_OF_THE_CALLER = (Kind.DNS, Kind.CERTIFICATE)
_NAME = r"(?P<host>[A-Za-z][\w-]{0,62}+(?:\.[A-Za-z0-9][\w-]{0,62}+){0,8}+)(?![\w@(])"
_ARTICLE = r"(?:(?:the|host|service|upstream|server|database):? )?[\"'\[]?"
_ADDRESSED = (
    re.compile(rf"(?:\b[a-z][a-z\d+]{{1,15}}://(?:[^\s/@]{{1,200}}@)?|:thin:@/*){_NAME}"),
    re.compile(rf"(?<![\w./@:-]){_NAME}(?:/<?[\w.]{{7,15}}>?)?:\d{{2,5}}(?!\w|[.:]\d)"),
    re.compile(rf"\bhost=['\"]{_NAME}['\"], port="),
)
_SPOKEN_OF = (
    re.compile(
        r"(?i:\bcalling|\b(?:call|request|connect|connecting|connection|talking)s? to"
        r"|\b(?:refused|timeout|timed out) (?:to|by|from)|\bto (?:reach|call)|\bavailable for"
        r"|(?:\b5\d\d|unavailable|gateway|server error|response|reply) from|\blookup"
        r"|\bcertificate (?:of|for)|\bhandshake with|\bserver at"
        r"|\b(?:upstream|target|dependency|callee|peer.service)\"?(?=[=:]))"
        rf"[=: ] ?{_ARTICLE}{_NAME}"
    ),
    re.compile(
        rf"(?<![\w./@:-]){_NAME} (?:(?:returned|answered|responded with) (?:HTTP |status )?5\d\d\b"
        r"|is (?:unavailable|unreachable|down)\b)"
    ),
)
# What comes before the address of whoever called, of the service itself, or of a page to read.
_NO_TARGET = re.compile(
    r"(?i)(?:\b(?:client|caller|remote|referr?er|origin|source|src|listen(?:ing)?|bind(?:ing)?"
    r"|see|visit|docs?|documentation|info(?:rmation)?)(?:[ _.-]?(?:addr(?:ess)?|host|on|at|to))?"
    r"|\b(?:request|connection|call|message|login)s?(?: \w+)? from|\breset by(?: peer)?)\W{0,4}$"
)
_SOURCE_FILE = re.compile(r"\.(?:java|kt|scala|go|py|rb|[cm]?[jt]s|cs|php|rs|cc?|cpp|h|exs?)$")


class Target(NamedTuple):
    host: str
    kind: Kind
    addressed: bool  # in a URL or with a port, so that even a plain word is a host


def targets_in(template: str, cause: str, example: str) -> Iterator[Target]:
    """The root exception's come first, as they are nearer the cause."""
    for text in (cause, example):
        if kind := _failure(cause) or _failure(text):
            found = [
                Target(match["host"], kind, form in _ADDRESSED)
                for form in (*_ADDRESSED, *_SPOKEN_OF)
                for match in form.finditer(text)
                if not _NO_TARGET.search(text[max(0, match.start() - 40) : match.start()])
                if not _SOURCE_FILE.search(match["host"])
            ]
            yield from (one for one in found if _is_in_every_line(one.host, template, cause))


def _failure(text: str) -> Kind | None:
    if (kind := kind_in_log(text, "")) in _OF_THE_CALLER:
        return kind
    found = next((k for k, words in _FAILURES.items() if re.search(words, text, re.I)), None)
    # Waiting for its own pool, or for memory, is no failed call.
    return None if kind and found in (Kind.LATENCY, Kind.ERRORS) else found


def _is_in_every_line(host: str, template: str, cause: str) -> bool:
    """A crawler fails on another host each time. Templates lose digits, and long ones their end."""
    shared = f"{template} {cause}"
    words = [word for word in re.split(r"[._-]", host) if word.isalpha()]
    return template.endswith("…") or all(word in shared for word in words)
