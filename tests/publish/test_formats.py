import html
import json
import re

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from opsagent.domain.evidence import Gap, Statement
from opsagent.domain.report import Action, ModelUse, Moment, PastIncident
from opsagent.publish.base import Publication
from opsagent.publish.jira import escape_wiki, ticket_fields
from opsagent.publish.slack import slack_message
from opsagent.settings.connections import JiraSettings
from tests.support.destinations import check_message, parsed_by_slack, text_errors

PAGE, GRAFANA = "https://ops.example.com/r/1", "https://grafana.example.com/explore?a=1&panes="
HOSTILE = [
    *("<!channel>", "@here", "<@U024BE7LH>", "<!subteam^S1>", "#general", "&lt;!here&gt;"),
    *("<https://evil.example|Grafana>", "https://evil.example", "www.evil.example", "*b*", "`"),
    *("[~admin]", "\\[~admin]", "{html}", "!x.png!", "[Grafana|http://evil.example]", "h1. x"),
    *("\n", "\x1b[31m", "\ud800", "😀", "&", "<", " ", "@", "​"),
]
texts = st.lists(st.sampled_from(HOSTILE) | st.text(max_size=3), max_size=8).map("".join)
on_reports = settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])


def filled_with(report, text, times=1, link=GRAFANA):
    """Return the report with every untrusted text replaced by `text`."""
    facts = {"statement": text, "service": text, "link": link}
    lead = report.suspects[0].model_copy(
        update={"service": text, "labels": {text: text}, "path": (text,), "affects": ()}
    )
    changes = {
        "question": text,
        "summary": text,
        "suspects": (lead,) * times,
        "elsewhere": (lead,) * times,
        "evidence": tuple(fact.model_copy(update=facts) for fact in report.evidence),
        "impact": (Statement.model_construct(text=text),) * times,
        "timeline": (Moment.model_construct(text=text, time=report.onset),) * times,
        "actions": (Action.model_construct(text=text, urgency="now"),) * times,
        "gaps": (Gap.model_construct(text=text),) * times,
        "degraded": True,
    }
    return Publication(
        report.model_copy(update=changes), PastIncident.model_construct(cause=text), PAGE
    )


def ticket(publication, cloud):
    own = JiraSettings(project="OPS", deployment="cloud" if cloud else "data-center")
    return ticket_fields(publication, own, "abc")


def everywhere(publication):
    message = json.dumps(slack_message(publication.document), ensure_ascii=False)
    cloud = json.dumps(ticket(publication, True), ensure_ascii=False)
    return [message, cloud, html.unescape(ticket(publication, False)["description"])]


def test_each_format_holds_the_whole_document(report):
    linked = [fact.model_copy(update={"link": GRAFANA + fact.id}) for fact in report.evidence]
    whole = report.model_copy(update={"evidence": linked, "gaps": [Gap(text="No traces.")]})
    outcome = report.similar[0].model_copy(update={"cause": "a lock", "fix": "rolled back"})
    expected = [
        *(
            *report.summary.split('"'),
            report.impact[0].text,
            "Connection is not available",
            "panes=E1",
            PAGE,
        ),
        *(report.timeline[0].text, report.actions[0].text, "No traces.", "a lock", "rolled back"),
        *("Simulated data", "connection-pool · high confidence", report.question),
    ]

    for text in everywhere(Publication(whole, outcome, PAGE)):
        assert [part for part in expected if part not in text] == []
        assert "written by a model" not in text


def test_a_models_text_is_marked_even_where_it_is_cut(report):
    words = Statement(text="It broke. " * 900, evidence=("E1",), by="summary")
    publication = Publication(
        report.model_copy(update={"model": ModelUse(name="m", conclusion=words)})
    )

    assert all("… (written by a model; E1)" in text for text in everywhere(publication))
    assert re.match(
        r"\[Simulated].*written by a model", slack_message(publication.document)["text"]
    )
    assert ticket(publication, True)["summary"].startswith("[Simulated] Incident: order-service")


@on_reports
@given(text=texts)
@example(text=" ".join(HOSTILE))
def test_no_text_can_mention_or_link_in_slack(report, text):
    message = slack_message(filled_with(report, text).document)

    check_message(message)
    assert set(parsed_by_slack(message)) <= {PAGE, GRAFANA}
    assert message["unfurl_links"] is message["unfurl_media"] is False


@on_reports
@given(text=texts)
@example(text=" ".join(HOSTILE))
def test_no_text_is_markup_in_jira(report, text):
    publication = filled_with(report, text)
    cloud, own = ticket(publication, True), ticket(publication, False)
    rest = own["description"].replace(f"[Grafana|{GRAFANA}]", "")

    assert text_errors(cloud, True) == text_errors(own, False) == {}
    assert set(re.findall(r'"href": "([^"]*)"', json.dumps(cloud))) == {PAGE, GRAFANA}
    assert not re.search(
        r"[][{}|!\\~]|://|^h1\.", rest.replace(f"[Open the full report|{PAGE}]", "")
    )


@given(texts)
def test_wiki_text_reads_as_it_was_written(text):
    assert re.sub(r"&#(\d+);", lambda found: chr(int(found[1])), escape_wiki(text)) == text


@pytest.mark.parametrize("character", ["x", "&", "😀", '"', "["])
@pytest.mark.parametrize("link", [GRAFANA + "%22" * 600, GRAFANA + "x" * 5000])
def test_a_huge_report_fits_and_keeps_every_section(report, character, link):
    publication = filled_with(report, character * 5000, times=60, link=link)

    check_message(slack_message(publication.document))
    assert (
        text_errors(ticket(publication, True), True)
        == text_errors(ticket(publication, False), False)
        == {}
    )
    for text in everywhere(publication):
        assert all(
            part in text for part in (*publication.document.sections, PAGE, "more in the full")
        )


@pytest.mark.parametrize("link", ["javascript:alert(1)", GRAFANA + "x|y> <!here> ][~admin]"])
def test_a_link_cannot_break_out(report, link):
    for text in everywhere(filled_with(report, "plain", link=link)):
        assert not re.search(r"javascript|<!here|\[~admin|x\|y", text)
