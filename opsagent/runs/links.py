"""Links each piece of evidence to Grafana's Explore."""

from opsagent.domain.report import Report
from opsagent.runs.desk import Runtime
from opsagent.settings.schema import GrafanaSettings


def with_links(report: Report, desk: Runtime) -> Report:
    """A plugin's own link stays, if it is a safe one. No server is asked."""
    grafana = desk.settings.table("grafana", GrafanaSettings)
    linking = bool(grafana.url or grafana.public_url) and not report.simulated
    if not linking and all(fact.link is None for fact in report.evidence):
        return report
    from opsagent.render.shared import safe_link
    from opsagent.runs.explore import explore_link

    facts = []
    for fact in report.evidence:
        link = safe_link(fact.link)
        if linking and not link:
            link = safe_link(explore_link(fact, report.scope, desk.settings))
        facts.append(fact.model_copy(update={"link": link}))
    return report.model_copy(update={"evidence": tuple(facts)})
