"""Which service a host name stands for, or under what name an unknown one goes."""

import re
from collections.abc import Collection

from opsagent.analysis.service_names import ServiceNames

_IN_CLUSTER = re.compile(r"(?:[^.]+-\d+\.)?([^.]+)\.([^.]+)\.svc(?:\..*)?")
# Elsewhere the first label says nothing: api.example.com is not the service called api.
_PRIVATE = re.compile(r"([^.]+)\.(?:(?:.+\.)?(?:local|internal|consul|lan)|([^.]{4,}))")
_HOST = re.compile(r"[a-z][a-z\d_-]*[a-z\d](?:\.[a-z\d][a-z\d-]*)*")
_LONGEST_HOST = 100
_ITSELF = re.compile(r"localhost(?:\..*)?|ip6-\w+")
# What a sentence has in the place of a name.
_COMMON_WORDS = re.compile(
    r"an?|the|its?|this|that|any|all|my|our|be|to|for|on|at|of|in|with|after|is|was|has|null|none"
    r"|nil|unknown|undefined|(?:up|down)stream|remote|external|(?:back|front)-?end|third-party"
    r"|(?:server|service|host|peer|client|database|db|endpoint|api|url|address|port|socket|node"
    r"|method|function|handler|callback|hook|request|response|connection|dependency|target|cache"
    r"|broker|proxy|leader|master|primary|replica|cluster|pool|user|line|error|status|code|tcp"
    r"|udp|https?|grpc|timeout|retry|attempt|resource|system|application|worker|thread)s?"
    r"|failed|timed|refused|closed|aborted"
)
# Compose files do call their containers this.
_USUAL_HOSTS = ("db", "database", "cache", "broker", "backend", "api", "proxy")


class Hosts:
    def __init__(self, services: Collection[str]) -> None:
        plain = {name: name.rpartition("/")[2] for name in services}
        self._names = ServiceNames(services, {}, plain)

    def service_at(self, host: str, caller: str) -> str | None:
        """Of namesakes, the one in the host's namespace, or else in the caller's."""
        inside = _IN_CLUSTER.fullmatch(host) or _PRIVATE.fullmatch(host)
        name, namespace = inside.groups() if inside else (host, None)
        spellings = (host, name, re.sub(r"-\d+$", "", name))
        found = next(filter(None, map(self._names.resolve, spellings)), [])
        if len(found) > 1:
            where = namespace or caller.rpartition("/")[0]
            found = [one for one in found if f"/{where}/" in f"/{one}"]
        return found[0] if len(found) == 1 else None

    def has_namesakes(self, name: str) -> bool:
        return len(self._names.resolve(name)) > 1

    def named_in(self, text: str) -> list[str]:
        return self._names.named_in(text, plurals=False)


def stranger_at(host: str, addressed: bool) -> str | None:
    """The name for a host that is no known service. None where it does not look like a host."""
    if len(host) > _LONGEST_HOST or not _HOST.fullmatch(host) or _ITSELF.fullmatch(host):
        return None
    if _COMMON_WORDS.fullmatch(host) and not (addressed and host in _USUAL_HOSTS):
        return None
    return inside[1] if (inside := _IN_CLUSTER.fullmatch(host)) else host
