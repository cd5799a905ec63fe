"""The call graph, and the failed calls that error lines name. Log text is untrusted input."""

import heapq
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.causes import kind_in_log
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Call, Evidence

# The regexes for a failed call, in the order they are tried. `errors` is the catch-all.
_CALL_FAILURES = {
    kind: kind.cause.callee.logs
    for kind in sorted(Kind, key=lambda kind: kind is Kind.ERRORS)
    if isinstance(kind.cause.callee.logs, str)
}
_RESOLVER_FAILS = re.compile(r"(?i)timed? ?out|refused|temporar|EAI_AGAIN|misbehaving|SERVFAIL")
_QUIET_LEVELS = ("info", "debug")
_NAME = r"(?P<host>[A-Za-z][\w-]{0,62}+(?:\.[A-Za-z0-9][\w-]{0,62}+){0,8}+)(?![\w@(])"
_ARTICLE = r"(?:(?:the|host|service|upstream|server|database):? )?[\"'\[]?"
_ADDRESSED = (
    re.compile(rf"(?:\b[a-z][a-z\d+]{{1,15}}://(?:[^\s/@]{{1,200}}@)?|:thin:@/*){_NAME}"),
    re.compile(rf"(?<![\w./@:-]){_NAME}(?:/<?[\w.]{{7,15}}>?)?:\d{{2,5}}(?!\w|[.:]\d)"),
    re.compile(rf"\bhost=['\"]{_NAME}['\"], port="),
)
_NAMED_IN_PROSE = (
    re.compile(
        r"(?i:\bcalling|\b(?:call|request|connect|connecting|connection|talking)s? to"
        r"|\b(?:refused|timeout|timed out) (?:to|by|from)|\bto (?:reach|call)|\bavailable for"
        r"|(?:\b5\d\d|unavailable|gateway|server error|response|reply) from|\blookup"
        r"|(?:not|n't|\bto) resolve(?: hostname)?|\bENOTFOUND|UnknownHostException"
        r"|\bresolution failed for|\bcertificate (?:of|for)|\bhandshake with|\bserver at"
        r"|\b(?:upstream|target|dependency|callee|peer.service)\"?(?=[=:]))"
        rf"[=: ] ?{_ARTICLE}{_NAME}"
    ),
    re.compile(
        rf"(?<![\w./@:-]){_NAME} (?:(?:returned|answered|responded with) (?:HTTP |status )?5\d\d\b"
        r"|is (?:unavailable|unreachable|down)\b)"
    ),
)
# Words that precede the address of a client, of the service itself, or of a help page.
_NO_TARGET = re.compile(
    r"(?i)(?:\b(?:client|caller|remote|referr?er|origin|source|src|listen(?:ing)?|bind(?:ing)?"
    r"|see|visit|docs?|documentation|info(?:rmation)?)(?:[ _.-]?(?:addr(?:ess)?|host|on|at|to))?"
    r"|\b(?:request|connection|call|message|login)s?(?: \w+)? from|\breset by(?: peer)?)\W{0,4}$"
)
_SOURCE_FILE = re.compile(r"\.(?:java|kt|scala|go|py|rb|[cm]?[jt]s|cs|php|rs|cc?|cpp|h|exs?)$")
_IN_CLUSTER = re.compile(r"(?:[^.]+-\d+\.)?([^.]+)\.([^.]+)\.svc(?:\..*)?")
# Only in private domains does the first label name a service: api.example.com is not `api`.
_PRIVATE_DOMAIN = re.compile(r"([^.]+)\.(?:(?:.+\.)?(?:local|internal|consul|lan)|([^.]{4,}))")
_HOST = re.compile(r"[a-z][a-z\d_-]*[a-z\d](?:\.[a-z\d][a-z\d-]*)*")
_MAX_HOST_LENGTH = 100
_LOCALHOST = re.compile(r"localhost(?:\..*)?|ip6-\w+")
# Ordinary words that may stand where a host name would.
_COMMON_WORDS = re.compile(
    r"an?|the|its?|this|that|any|all|my|our|be|to|for|on|at|of|in|with|after|is|was|has|null|none"
    r"|nil|unknown|undefined|(?:up|down)stream|remote|external|(?:back|front)-?end|third-party"
    r"|(?:server|service|host|peer|client|database|db|endpoint|api|url|address|port|socket|node"
    r"|method|function|handler|callback|hook|request|response|connection|dependency|target|cache"
    r"|broker|proxy|leader|master|primary|replica|cluster|pool|user|line|error|status|code|tcp"
    r"|udp|https?|grpc|timeout|retry|attempt|resource|system|application|worker|thread)s?"
    r"|failed|timed|refused|closed|aborted"
)
# These common words are also usual container names in Compose files.
_USUAL_HOSTS = ("db", "database", "cache", "broker", "backend", "api", "proxy")


class CallGraph:
    def __init__(self, calls: Iterable[Call]) -> None:
        self._callees: defaultdict[str, set[str]] = defaultdict(set)
        self._callers: defaultdict[str, set[str]] = defaultdict(set)
        self._below: dict[str, frozenset[str]] = {}
        self.calls = tuple(calls)
        for caller, callee in self.calls:
            if caller != callee:
                self._callees[caller].add(callee)
                self._callers[callee].add(caller)

    def __contains__(self, service: str) -> bool:
        return bool(self._callees.get(service) or self._callers.get(service))

    def callers(self, service: str) -> set[str]:
        return self._callers.get(service, set())

    def callees(self, service: str) -> set[str]:
        return self._callees.get(service, set())

    def below(self, service: str) -> frozenset[str]:
        """Return every service that this one calls, directly or indirectly."""
        if service not in self._below:
            reached: set[str] = set()
            frontier = {service}
            while frontier:
                frontier = {c for name in frontier for c in self._callees.get(name, ())} - reached
                reached |= frontier
            self._below[service] = frozenset(reached - {service})
        return self._below[service]

    def path_to(
        self, origin: str, harm: Mapping[str, float], asked: Sequence[str]
    ) -> tuple[str, ...]:
        """Return the chain of calls from where the trouble was felt down to `origin`.

        `harm` holds the services that were hurt with the origin. The path is empty if none calls
        it.
        """
        routes = self._routes(origin, harm)
        starts = [name for name in routes if name in harm and name != origin]
        fronts = [a for a in starts if not any(a in self.below(b) for b in starts)] or starts
        choices = [name for name in starts if name in asked] or fronts
        start = max(choices, key=lambda name: (len(routes[name]), harm[name], name), default=None)
        return routes[start] if start else ()

    def _routes(self, origin: str, harm: Mapping[str, float]) -> dict[str, tuple[str, ...]]:
        """Return each caller's route to `origin`: fewest unharmed services, then shortest."""
        routes: dict[str, tuple[str, ...]] = {}
        queue: list[tuple[int, int, float, tuple[str, ...]]] = [(0, 1, 0.0, (origin,))]
        while queue:
            calm, length, relief, route = heapq.heappop(queue)
            if route[0] not in routes:
                routes[route[0]] = route
                for caller in self.callers(route[0]) - routes.keys():
                    cost = calm + (caller not in harm), length + 1, relief - harm.get(caller, 0.0)
                    heapq.heappush(queue, (*cost, (caller, *route)))
        return routes


class FailedCall(NamedTuple):
    fact: Evidence  # the caller's line
    callee: str
    failure: Kind


class Target(NamedTuple):
    host: str
    kind: Kind
    addressed: bool  # in a URL or with a port, so that even a plain word is a host


def failed_calls(
    facts: Iterable[Evidence], services: Collection[str], graph: CallGraph
) -> Iterator[FailedCall]:
    """Yield the failed call that each error line names, at most one for a line."""
    hosts = _Hosts({*services, *(name for call in graph.calls for name in call)})
    for fact in facts:
        if not (line := fact.pattern) or not (
            line.speaks_of_failure or line.level not in _QUIET_LEVELS
        ):
            continue
        for host, failure, addressed in targets_in(line.template, line.cause, line.example):
            callee = hosts.service_at(host, fact.service)
            if failure is Kind.DNS and _RESOLVER_FAILS.search(f"{line.cause} {line.example}"):
                break
            # An unknown name that does not resolve is no evidence against the host behind it.
            may_be_new = failure is not Kind.DNS or _is_named_as_a_service(host)
            if not callee and may_be_new and (name := name_for_unknown_host(host, addressed)):
                callee = None if hosts.has_namesakes(name) else hosts.expand_prefix(name)
            if callee and callee != fact.service:
                yield FailedCall(fact, callee, failure)
                break


def _is_named_as_a_service(host: str) -> bool:
    return bool(_IN_CLUSTER.fullmatch(host) or re.fullmatch(r"[\w-]+(?:service|-svc)", host))


def targets_in(template: str, cause: str, example: str) -> Iterator[Target]:
    """Yield the hosts that a line says it failed to call, those in the root exception first."""
    for text in (cause, example):
        if kind := failure_of_call(cause) or failure_of_call(text):
            targets = [
                Target(match["host"], kind, form in _ADDRESSED)
                for form in (*_ADDRESSED, *_NAMED_IN_PROSE)
                for match in form.finditer(text)
                if not _NO_TARGET.search(text[max(0, match.start() - 40) : match.start()])
                if not _SOURCE_FILE.search(match["host"])
            ]
            yield from (
                target for target in targets if _is_in_every_line(target.host, template, cause)
            )


def failure_of_call(text: str) -> Kind | None:
    """Return how a call failed, or None if the text does not describe a failed call."""
    logged = kind_in_log(text, "")
    if logged and logged.cause.callee.logs is True:
        return logged
    failure = next((k for k, regex in _CALL_FAILURES.items() if re.search(regex, text, re.I)), None)
    # A timeout on its own pool, or for lack of memory, is not a failed call.
    return None if logged and failure and failure.cause.symptom else failure


def _is_in_every_line(host: str, template: str, cause: str) -> bool:
    """Return whether all lines of a template name this host. A crawler's would not.

    Templates lose their digits, and long ones lose their end, so neither is compared.
    """
    shared = f"{template} {cause}"
    words = [word for word in re.split(r"[._-]", host) if word.isalpha()]
    return template.endswith("…") or all(word in shared for word in words)


class _Hosts:
    """Maps host names to known services."""

    def __init__(self, services: Collection[str]) -> None:
        plain = {name: name.rpartition("/")[2] for name in services}
        self._services, self._names = services, ServiceNames(services, {}, plain)

    def service_at(self, host: str, caller: str) -> str | None:
        """Return the service at a host. Among namesakes, use the host's or caller's namespace."""
        inside = _IN_CLUSTER.fullmatch(host) or _PRIVATE_DOMAIN.fullmatch(host)
        name, namespace = inside.groups() if inside else (host, None)
        spellings = (host, name, re.sub(r"-\d+$", "", name))
        matches = next(filter(None, map(self._names.resolve, spellings)), [])
        if len(matches) > 1:
            where = namespace or caller.rpartition("/")[0]
            matches = [match for match in matches if f"/{where}/" in f"/{match}"]
        return matches[0] if len(matches) == 1 else None

    def expand_prefix(self, name: str) -> str:
        """Expand a name such as "redis" to "redis-cart", if only one service starts that way."""
        matches = [service for service in self._services if service.startswith(f"{name}-")]
        return matches[0] if len(matches) == 1 else name

    def has_namesakes(self, name: str) -> bool:
        return len(self._names.resolve(name)) > 1


def name_for_unknown_host(host: str, addressed: bool) -> str | None:
    """Return a service name for an unknown host, or None if it does not look like a host."""
    if len(host) > _MAX_HOST_LENGTH or not _HOST.fullmatch(host) or _LOCALHOST.fullmatch(host):
        return None
    if _COMMON_WORDS.fullmatch(host) and not (addressed and host in _USUAL_HOSTS):
        return None
    return inside[1] if (inside := _IN_CLUSTER.fullmatch(host)) else host
