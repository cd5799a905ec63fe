import json

import pytest

from opsagent.conversation.router import PreviousTurn, by_rules
from opsagent.domain.answer import Role
from tests.support.talking import talk

LINK = "https://grafana.example.com/d/ab/latency?var-service=cart&from=now-12h&to=now-6h"


@pytest.fixture
def planned(investigate):
    def run(question, *more):
        flags = more or ("--demo",)
        done = investigate(question, *flags, "--dry-run", "--now", "2026-12-31T06:50:00Z")
        plan = json.loads(done.out)
        scope = plan["scope"]
        window = f"{scope['start'][8:16]} {scope['end'][8:16]}"
        return scope["services"], window, [gap["text"] for gap in plan["gaps"] if gap["warning"]]

    return run


def test_a_complaint_about_people_names_no_service(planned):
    assert planned("users are seeing a blank page") == ([], "31T05:50 31T06:50", [])


def test_a_link_gives_its_range_and_its_variables(planned):
    assert planned(LINK) == (["cart-service"], "30T18:50 31T00:50", [])
    assert planned("errors?", "--demo", "--at", LINK)[1] == "30T18:50 31T00:50"
    assert [step.role for step in by_rules(LINK, PreviousTurn()).steps] == [Role.INVESTIGATOR]


def test_a_correction_is_a_warning(planned):
    _, window, warnings = planned("why was order-service slow last nigth?")
    assert (window, warnings) == ("30T18:00 31T06:00", ['Read "nigth" as "night".'])


def test_a_service_is_not_a_misspelt_time(planned, tmp_path):
    line = {"time": "2026-12-31T06:{}:00Z", "service": "mondai", "message": "hello"}
    logs = tmp_path / "app.jsonl"
    logs.write_text("\n".join(json.dumps(line).replace("{}", str(m)) for m in range(10, 50)))

    services, window, warnings = planned("why is mondai slow?", "--from", logs)

    assert (services, window[:3], warnings) == (["mondai"], "31T", [])


def test_after_the_deploy_starts_at_the_release_or_says_that_it_does_not(planned):
    _, window, warnings = planned("order-service failed 5 minutes after the deploy")
    assert (window, warnings) == ("30T22:00 31T06:50", [])

    _, window, warnings = planned("cart-service failed after the deploy")
    assert window == "31T05:50 31T06:50"
    assert '"after the deploy"' in warnings[0]


def test_a_follow_up_does_not_take_the_place_of_the_good_time():
    chat = talk()
    chat.ask("order-service was fine at 21:00 yesterday but broke at 22:05, why?")

    scope = chat.ask("what about 23:00?").parts[0].report.scope

    assert (scope.services, scope.clock(scope.focus)) == (("order-service",), "23:00")


@pytest.mark.parametrize(
    ("question", "warned"),
    [("why was api slow yesterday at 22:00?", True), ("api was slow 5 minutes ago", False)],
)
def test_a_flag_that_misses_the_questions_time_is_warned_of(investigate, question, warned):
    run = investigate(
        question, "--demo", "--now", "2026-03-11T09:00Z", "--since", "1h", "--dry-run"
    )

    assert ("time in the question was not looked at" in run.gaps) is warned
