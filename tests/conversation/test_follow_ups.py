"""Follow-ups to a report, through the real router. It is 09:00 on 11 March."""

import json
from dataclasses import replace
from functools import cache

import pytest

from opsagent.conversation.state import InMemoryStore
from tests.support.talking import talk

INCIDENT = "22:03–22:42 UTC, that of the incident"
QUESTIONS = {
    "pool": "why was order-service slow last night?",
    "shared-database": "why was gateway slow last night at 22:00?",
    "traffic-surge": "why was gateway slow last night at 22:00?",
    "memory-leak": "what went wrong last night at 22:00?",
}


@cache
def _investigated(scenario):
    chat = talk(scenario=scenario, model="", tz="UTC")
    return chat.ask(QUESTIONS[scenario]).parts[0].report, chat.memory_store.texts


def after(scenario="pool"):
    store = InMemoryStore(dict(_investigated(scenario)[1]))
    return replace(talk(scenario=scenario, tz="UTC"), memory_store=store)


@pytest.mark.parametrize(
    "question",
    [
        "how many orders failed?",
        "有多少订单失败了？",
        "how many failed?",
        "how many requests did we drop?",
    ],
)
def test_a_count_is_the_incidents_even_after_a_question_about_now(question):
    failed = next(f for f in _investigated("pool")[0].evidence if f.signal == "errors").counts.count
    (chat := after()).ask("what is the error rate now?")
    answer = chat.ask(question)
    assert answer.parts[0].measurements[0].figures[0].value == pytest.approx(failed, rel=0.05)
    assert "22:00–22:45 UTC, that of the incident with a margin" in answer.answer
    assert "22:00–22:45" in chat.ask("and the gateway?").answer
    assert INCIDENT in chat.ask("and its p99?").answer


@pytest.mark.parametrize(
    ("question", "window"),
    [("how many orders failed today?", "00:00–09:00"), ("what is the p99 now?", "08:55:00–09:00")],
)
def test_a_time_of_its_own_comes_first(question, window):
    assert window in after().ask(question).answer


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("what would stop this happening again?", "leak detection"),
        ("how do we prevent this?", "leak detection"),
        ("怎么避免再次发生？", "leak detection"),
        ("what can we do so we don't get paged for this again?", "leak detection"),
        ("any way to stop a repeat?", "leak detection"),
        ("is the database ok?", "Not measured"),
        ("数据库有问题吗？", "Not measured"),
        ("which tenants were hit?", "It names no tenant"),
        ("do you think a cert expired?", "Not measured"),
        ("is the pool shared with anything?", "From the report"),
        ("what's the root cause?", "ran out of connections"),
        ("why is the pool exhausted?", "ran out of connections"),
        ("what is the impact?", "requests failed"),
        ("did we lose any data?", "does not cover that"),
    ],
)
def test_the_report_answers_even_after_another_role_has(question, expected):
    (chat := after()).ask("what was the p99?")
    answer = chat.ask(question)
    assert expected in answer.answer
    assert answer.usage.queries == 0


def test_a_past_tense_is_investigated_in_the_reports_window():
    scope = after().ask("was cart slow?").parts[0].report.scope
    assert (scope.services, scope.window) == (
        ("cart-service",),
        _investigated("pool")[0].scope.window,
    )


def test_an_old_all_clear_does_not_answer_for_the_present():
    assert (chat := talk()).ask("is gateway ok?").parts[0].report.verdict == "healthy"
    assert chat.ask("is it slow?").parts[0].report


def test_a_healthy_present_says_that_it_leaves_the_incident_out():
    answer = after().ask("is it fixed?")
    assert answer.parts[0].report.verdict == "healthy"
    assert "leaves out the incident of Tue 10 Mar 2026, 22:03" in answer.gaps[0].text


@pytest.mark.parametrize(
    ("scenario", "question", "opening"),
    [
        ("pool", "could it be the database?", "Not measured"),
        ("pool", "是不是数据库的问题？", "Not measured"),
        ("pool", "could it be DNS?", "Not measured"),
        ("pool", "could it be the disk?", "Not measured"),
        ("pool", "could it be catalog-service?", "Not measured"),
        ("pool", "was it the deploy?", "Yes, probably: release 2.14.0"),
        ("pool", "was it the release of user-service?", "No"),
        ("pool", "is it a memory leak?", "No, as far"),
        ("pool", "is payment-service to blame?", "No, as far"),
        ("pool", "could it be the gateway?", "No: gateway was affected"),
        ("memory-leak", "is it a memory leak?", "Yes"),
        ("traffic-surge", "maybe a traffic spike?", "Yes"),
        ("shared-database", "could it be the database?", "Yes"),
    ],
)
def test_a_proposed_cause_is_weighed_against_the_evidence(scenario, question, opening):
    assert after(scenario).ask(question).answer.startswith(opening)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("what version is running?", "order-service: 2.14.0, released at 22:00 (was 2.13.4)"),
        ("what version was running at 21:00?", "order-service: 2.13.4. Since then: 2.14.0"),
        ("which version of cart is deployed?", "cart-service is not known"),
        ("how full is the disk?", "no data on disk use"),
        ("how full was the pool?", "peak pool use: 100%"),
        ("what was the pool use at 22:05?", "latest pool use: 100%"),
        ("pool_usage_ratio at 22:05", "latest pool_usage_ratio: 1."),
        ("sum(rate(a_total[5m]))", "needs a Prometheus server"),
    ],
)
def test_versions_gauges_and_names(question, expected):
    assert expected in after().ask(question).answer


def test_files_give_a_version_and_the_total_of_a_rate(tmp_path):
    start, header = 1773216000, "time,service,version,metric,value"
    rows = [
        f"{start + 60 * n},api,{'1.1' if n < 30 else '1.2'},{metric},10"
        for n in range(60)
        for metric in ("requests_per_second", "invoices_sent_per_minute")
    ]
    (tmp_path / "metrics.csv").write_text("\n".join([header, *rows]))
    chat = talk(demo=False, paths=(tmp_path,))
    assert "api: 1.2, by its metrics" in chat.ask("what version is api running?").answer
    [figure] = chat.ask("how many invoices were sent?").parts[0].measurements[0].figures
    assert figure.value == pytest.approx(600, rel=0.02)


def test_a_focus_stored_without_the_onset_gives_the_reports_window():
    chat = after()
    focus = json.loads(chat.memory_store.load("focus"))
    for subject in (focus["subject"], focus["trouble"]):
        del subject["onset"], subject["ended"]
    chat.memory_store.save({"focus": json.dumps(focus)})
    assert "18:00 – Wed 11 Mar 2026, 06:00" in chat.ask("how many orders failed?").answer


def routed(model, question, **fields):
    model.script("router", {"parts": [{"question": "is order ok today?", **fields}]})
    part = after().ask(question).parts[0]
    assert question in (part.question, part.report and part.report.question)
    return part


def test_a_model_chooses_the_report_but_cannot_reword_the_question(model):
    model.script("investigator", {"answer": []})
    part = routed(model, "is order-service sound?", role="investigator", use_last_report=True)
    assert not part.report
    assert "From the report on" in part.text


@pytest.mark.parametrize(
    ("question", "window", "expected"),
    [
        ("error rate of order?", "present", "08:55:00–09:00"),
        ("error rate of order?", "incident", INCIDENT),
        ("error rate of order today?", "incident", "00:00–09:00"),
    ],
)
def test_a_model_chooses_the_window_unless_the_question_has_one(model, question, window, expected):
    assert expected in routed(model, question, role="query", window=window).text


def test_a_model_can_ask_for_the_incidents_window_to_be_investigated(model):
    fields = {"role": "investigator", "window": "incident", "use_last_report": False}
    scope = routed(model, "is cart-service ok?", **fields).report.scope
    assert scope.window == _investigated("pool")[0].scope.window


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("could it be tax?", "Possibly: tax logged a rare line"),
        ("could it be a feature flag?", "Possibly: tax logged a rare line"),
        ("what changed?", 'may mark a change:\n- tax: "feature flag'),
        ("which tenants were hit?", "Who has the harm:\n- web: only tenant acme"),
    ],
)
def test_the_breakdown_and_the_rare_line_answer_too(telemetry, question, expected):
    telemetry.service("web", error_ratio=0.2).service("tax").call("web", "tax")
    for tenant in ("acme", "bolt", "cog", "dyno"):
        telemetry.log("web", f"INFO served tenant={tenant}", 20)
    telemetry.log("web", "ERROR no tax rate tenant=acme", 30, since=0).log("tax", "INFO ok {n}", 5)
    telemetry.log("tax", "INFO feature flag rates_v2 switched on", 1, since=-60, until=0).flags()
    chat = talk(demo=False, paths=[telemetry.folder], now=None)
    chat.ask("why does web fail?")

    assert expected in chat.ask(question).answer
