"""The answer of `opsagent services`."""

from collections.abc import Callable, Sequence

from opsagent.doctor.shown import shown_check, shown_service
from opsagent.doctor.sources import problems, unseen_namespaces
from opsagent.doctor.survey import SourceSurvey
from opsagent.domain.checks import Listing
from opsagent.errors import UsageError


def listing_of(
    survey: SourceSurvey, mask: Callable[[str], str], namespaces: Sequence[str], narrowed: bool
) -> Listing:
    # Where a source failed, the namespace may be in that one.
    if not any(probe.error for probe in survey.probes):
        for unseen in unseen_namespaces(survey, namespaces):
            raise UsageError(unseen.text, unseen.fix)
    checks = (one for probe in survey.probes for one in problems(probe, survey.scope, narrowed))
    return Listing(
        survey.scope,
        tuple(shown_service(service, mask) for service in survey.services),
        tuple(shown_check(check, mask) for check in dict.fromkeys(checks)),
        any(probe.error or any(gap.partial for gap in probe.gaps) for probe in survey.probes),
    )
