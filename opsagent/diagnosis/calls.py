"""Finds the failed calls that error lines name. Log text is untrusted input."""

import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from opsagent.analysis.logs.locations import NO_TARGET, SOURCE_FILE
from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.causes import kind_in_log
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.diagnosis import Kind
from opsagent.domain.evidence import Call, Evidence, LogPattern
from opsagent.domain.products import PRODUCTS, product_called_in

# The regexes for a failed call, in the order they are tried. `errors` is the catch-all.
_CALL_FAILURES = {
    kind: kind.cause.callee.logs
    for kind in sorted(Kind, key=lambda kind: kind is Kind.ERRORS)
    if isinstance(kind.cause.callee.logs, str)
}
_RESOLVER_FAILS = re.compile(r"(?i)timed? ?out|refused|temporar|EAI_AGAIN|misbehaving|SERVFAIL")
_NO_ANSWER = (Kind.CRASH, Kind.NETWORK, Kind.CERTIFICATE)
_QUIET_LEVELS = ("info", "debug")
_NAME = r"(?P<host>[A-Za-z][\w-]{0,62}+(?>(?:\.[A-Za-z0-9][\w-]{0,62}+){0,8}))(?![\w@(])"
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


class FailedCall(NamedTuple):
    fact: Evidence  # the caller's line
    callee: str
    failure: Kind


class Target(NamedTuple):
    host: str
    kind: Kind
    addressed: bool  # in a URL or with a port, so that even a plain word is a host


def failed_calls(facts: Sequence[Evidence], inputs: Inputs) -> Iterator[FailedCall]:
    """Yield the failed call that each error line names, at most one for a line."""
    hosts = _Hosts({*inputs.services, *(name for call in inputs.graph.calls for name in call)})
    troubled = {fact.service for fact in facts}
    for fact in facts:
        if not (line := fact.pattern) or not (
            line.speaks_of_failure or line.level not in _QUIET_LEVELS
        ):
            continue
        failure = failure_of_call(line.cause) or failure_of_call(line.example)
        named = _named_callee(line, fact.service, hosts)
        callee = named and named[0]
        if failure and failure is not Kind.DNS and callee not in inputs.services:
            callee = _callee_behind(line, failure, callee, troubled, inputs)
        if callee and callee != fact.service and (failure := named[1] if named else failure):
            yield FailedCall(fact, callee, failure)


def upstream_calls(inputs: Inputs) -> Iterator[Call]:
    """Yield a call from each proxy to the upstream that its failed or slow requests went to."""
    for fact in inputs.evidence:
        address = fact.labels.get("upstream")
        if address and (backend := inputs.components.service_at(address)):
            yield Call(fact.service, backend)


def _named_callee(line: LogPattern, caller: str, hosts: "_Hosts") -> tuple[str, Kind] | None:
    for host, failure, addressed in targets_in(line.template, line.cause, line.example):
        callee = hosts.service_at(host, caller)
        if failure is Kind.DNS and _RESOLVER_FAILS.search(line.text):
            break
        # An unknown name that does not resolve is no evidence against the host behind it.
        may_be_new = failure is not Kind.DNS or _is_named_as_a_service(host)
        if not callee and may_be_new and (name := name_for_unknown_host(host, addressed)):
            callee = None if hosts.has_namesakes(name) else hosts.expand_prefix(name)
        if callee and callee != caller:
            return callee, failure
    return None


def _callee_behind(
    line: LogPattern,
    failure: Kind,
    unknown_host: str | None,
    troubled: Collection[str],
    inputs: Inputs,
) -> str | None:
    """Return the service at a line's address, or else the datastore that its driver is for."""
    if line.address and (service := inputs.components.service_at(line.address)):
        return service
    port = line.address.rpartition(":")[2]
    by_port = (product for product in PRODUCTS.values() if port in map(str, product.ports))
    if not (product := product_called_in(line.text) or next(by_port, None)):
        return unknown_host
    servers = inputs.components.running(product)
    if len(hurt := [name for name in servers if name in troubled]) == 1:
        return hurt[0]
    if unknown_host or servers:
        return unknown_host or (None if servers[1:] else servers[0])
    # If nothing answered, the address may as well be wrong, and there is no server to look at.
    return None if failure.cause.symptom or failure in _NO_ANSWER else product.name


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
                if not NO_TARGET.search(text[max(0, match.start() - 40) : match.start()])
                if not SOURCE_FILE.search(match["host"])
            ]
            yield from (
                target for target in targets if _is_in_every_line(target.host, template, cause)
            )


@lru_cache(maxsize=1024)
def failure_of_call(text: str) -> Kind | None:
    """Return how a call failed, or None if the text does not describe a failed call."""
    logged = kind_in_log(text, "")
    if logged and logged.cause.callee.logs is True:
        return logged
    if logged is Kind.CONFIG:  # read-only mode is the server's fault, but a password is not
        return logged if re.search(_CALL_FAILURES[logged], text, re.I) else None
    failure = next((k for k, regex in _CALL_FAILURES.items() if re.search(regex, text, re.I)), None)
    # A timeout on its own pool, or for lack of memory, is not a failed call.
    own = logged and failure and failure.cause.symptom
    return None if own else failure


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
