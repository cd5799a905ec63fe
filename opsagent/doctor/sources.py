"""Says of each source whether it works, and what it holds."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from opsagent.analysis.service_names import ServiceNames
from opsagent.doctor.probes import SourceProbe
from opsagent.doctor.survey import SIGNAL_ORDER, SourceSurvey
from opsagent.domain.checks import Check, Status, Subject
from opsagent.domain.evidence import Gap
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Signal
from opsagent.util.units import MINUTE, counted, duration, listed

ADD_A_FAMILY = "add a family under [catalogue] in config.toml (see opsagent's docs/catalogue.md)"
# Silence counts once it has lasted this long, and for this share of the window.
_STALE_SECONDS, _STALE_SHARE = 10 * MINUTE, 0.1


def found(probe: SourceProbe) -> Iterator[Check]:
    if not probe.has_data:
        return
    answers, names = probe.answers, sorted(probe.answers.signals)
    details = [f"{counted(len(names), 'service')}: {listed(names, 6)}", *_labels(probe)]
    if probe.subject is Subject.METRICS:
        counts = Counter(signal for own in answers.signals.values() for signal in own)
        signals = (f"{signal} ({counts[signal]:,})" for signal in SIGNAL_ORDER if counts[signal])
        details.append(f"Signals: {', '.join(signals)}")
    else:
        details.append(f"{counted(answers.lines, 'line')} counted")
    text = f"{probe.source.name} answered{_for_tenant(probe)} in {duration(probe.seconds)}."
    yield Check(probe.subject, Status.OK, text, details=tuple(details), services=tuple(names))


def problems(probe: SourceProbe, scope: Scope, narrowed: bool) -> Iterator[Check]:
    """`narrowed` says that --namespace or --label may be why there is nothing."""
    subject, answers = probe.subject, probe.answers
    if probe.error:
        whose = f"Tenant {probe.mask(probe.tenant)}: " if probe.tenant else ""
        yield Check(subject, Status.FAULT, whose + probe.error.problem, probe.error.fix)
    elif not probe.has_data:
        text = f"{probe.source.name} has no data{_for_tenant(probe)} in the window."
        yield Check(subject, Status.FAULT, text, _where_data_may_be(probe, narrowed))
    elif answers.newest and _is_stale(answers.newest, scope) and probe.is_server:
        last = scope.clock(answers.newest)
        text = f"{probe.source.name} has nothing{_for_tenant(probe)} after {last}."
        fix = "Check that data still reaches it, and this machine's clock."
        yield Check(subject, Status.WARNING, text, fix)
    if skipped := answers.over_budget:
        yield Check(
            subject,
            Status.WARNING,
            f"The logs of {counted(len(skipped), 'service')} are over the scan budget, and were "
            f"not counted: {listed(skipped)}.",
            "Raise OPSAGENT_LOKI_SCAN_BUDGET, or investigate with --service or a shorter window.",
            services=tuple(skipped),
        )
    yield from (_gap(probe, gap) for gap in probe.gaps)


def unseen_namespaces(survey: SourceSurvey, wanted: Sequence[str]) -> Iterator[Check]:
    if not any(probe.answers.listed for probe in survey.probes):
        return
    seen = ServiceNames(survey.namespaces, {})
    for namespace in (name for name in wanted if name not in survey.namespaces):
        nearest = seen.nearest(namespace, 5)
        yield Check(
            Subject.SERVICES,
            Status.FAULT,
            f"No service in the namespace {namespace} has data in the window.",
            f"The nearest names for --namespace: {', '.join(map(survey.probes[0].mask, nearest))}."
            if nearest
            else "The sources have no namespace label; narrow with --label instead.",
        )


def _for_tenant(probe: SourceProbe) -> str:
    return f" for tenant {probe.mask(probe.tenant)}" if probe.tenant else ""


def _is_stale(newest: float, scope: Scope) -> bool:
    return scope.end - newest > max(_STALE_SECONDS, scope.window.seconds * _STALE_SHARE)


def _labels(probe: SourceProbe) -> Iterator[str]:
    families = defaultdict(list)
    for family, labels in probe.answers.labels.items():
        families[", ".join(labels)].append(family)
    for shared, names in families.items():
        whose = f" (in {listed(names)})" if probe.subject is Subject.METRICS else ""
        yield f"Labels: {shared}{whose}"


def _where_data_may_be(probe: SourceProbe, narrowed: bool) -> str:
    if not probe.is_server:
        return "Give a time that the data covers, or none."
    suspects = ["the tenant's name"] if probe.tenant else []
    suspects += ["the address", *(["--namespace", "--label"] if narrowed else [])]
    fix = f"Check {listed(suspects)}, or look further back with --since 1d."
    if probe.subject is Subject.METRICS:
        fix += f" If it has metrics under names of your own, {ADD_A_FAMILY}."
    return fix


def _gap(probe: SourceProbe, gap: Gap) -> Check:
    if gap.partial:
        fix = (
            "Investigations will be degraded. Check the server and its limits, or shorten --since."
        )
        return Check(probe.subject, Status.FAULT, gap.text, fix)
    unread = probe.sources.metrics and probe.is_server and gap.signal is Signal.OTHER
    fix = f"If any of them matters, {ADD_A_FAMILY}." if unread else ""
    return Check(probe.subject, Status.WARNING, gap.text, fix)
