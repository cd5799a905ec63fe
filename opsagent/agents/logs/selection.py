"""Which of the patterns that stood out are worth having the source count."""

from collections import Counter, defaultdict

from opsagent.agents.logs.patterns import PatternCandidate
from opsagent.diagnosis.graph import stranger_at, targets_in
from opsagent.domain.events import Context
from opsagent.domain.scope import Scope
from opsagent.util.units import counted

# These bound the number of queries, however many services there are.
_MAX_PATTERNS = 8
_PATTERNS_A_SERVICE = 3
_MAX_WITNESSES = 6
_READ = 500  # characters of a line: the evidence keeps no more


def strongest(
    found: list[PatternCandidate], rising: set[str], scope: Scope, context: Context
) -> list[PatternCandidate]:
    """`rising` are the services whose failing lines rose, and not just as they often do."""

    def interest(one: PatternCandidate) -> tuple[bool, bool, float]:
        return one.troubling, one.telling or one.series.service in rising, one.shift.strength

    ranked = sorted(found, key=interest, reverse=True)
    chosen, taken = [], Counter[str]()
    for candidate in ranked:
        taken[candidate.series.service] += 1
        if taken[candidate.series.service] <= _PATTERNS_A_SERVICE:
            chosen.append(candidate)
    chosen.sort(key=lambda one: (one.series.service not in scope.services, not one.troubling))
    del chosen[_MAX_PATTERNS:]
    kept = set(map(id, chosen))
    chosen += [one for one in _naming_one_host(ranked) if id(one) not in kept][:_MAX_WITNESSES]
    if left_out := sum(one.troubling for one in found) - sum(one.troubling for one in chosen):
        context.note_gap(f"Did not count {counted(left_out, 'weaker warning or error pattern')}.")
    return chosen


def _naming_one_host(ranked: list[PatternCandidate]) -> list[PatternCandidate]:
    """A line from each service that blames the most blamed host, such as a shared database.

    Those are often quieter than the lines that only say that a request failed.
    """
    by_host: defaultdict[str, dict[str, PatternCandidate]] = defaultdict(dict)
    for candidate in (one for one in ranked if one.troubling):
        event = candidate.example
        targets = targets_in(candidate.template.text, event.cause[:_READ], event.line[:_READ])
        hosts = (stranger_at(one.host, one.addressed) for one in targets)
        if host := next(filter(None, hosts), None):
            by_host[host].setdefault(candidate.series.service, candidate)
    return list(max(by_host.values(), key=len, default={}).values())
