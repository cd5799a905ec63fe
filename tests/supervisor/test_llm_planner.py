import pytest

from tests.support.scripted_model import plan, sound_finding

LOGS, METRICS = "log-agent", "metric-agent"


@pytest.fixture
def planned(failing_api, model):
    def run(proposal, about="what broke?"):
        model.script("planner", proposal)
        return failing_api("--dry-run", about=about)

    return run


def shape(run):
    return [(t["id"], t["agent"], t["depends_on"], t["sweeps"]) for t in run.report["tasks"][:-1]]


def test_the_planner_has_no_tools_and_its_instructions_reach_the_workers(failing_api, model):
    model.script("planner", plan(("locks", LOGS), ("rates", METRICS)))

    run = failing_api()

    assert run.report["repairs"] == []
    assert not model.asked("planner")[0].tools
    assert "Your task: Look into locks." in model.asked(LOGS)[0].text
    assert "locks" not in model.asked(METRICS)[0].text


def test_a_plan_cannot_lose_coverage(planned):
    run = planned(plan(("a", LOGS), ("b", "shell-agent"), ("c", METRICS, "b")))

    assert [(agent, sweeps) for _, agent, _, sweeps in shape(run)] == [
        (LOGS, True),
        (METRICS, True),
    ]
    assert "Added a task for metric-agent, which the plan left out." in run.report["repairs"]


def test_each_worker_sweeps_once_and_further_tasks_follow_up(failing_api, model):
    model.script("planner", plan(("a", LOGS), ("b", LOGS), ("m", METRICS, "a")))
    model.script(LOGS, sound_finding, sound_finding)

    run, by_rules = failing_api(), failing_api("--no-model")

    assert shape(run) == [
        ("a", LOGS, [], True),
        ("b", LOGS, ["a"], False),
        ("m", METRICS, ["a"], True),
    ]
    assert run.report["usage"]["queries"] == by_rules.report["usage"]["queries"]
    assert run.report["suspects"] == by_rules.report["suspects"]
    assert "log-agent: In api," in model.asked(METRICS)[0].text


@pytest.mark.parametrize(
    "proposal",
    [plan(), plan(("a", "shell-agent")), plan(("a", LOGS, "b"), ("b", METRICS, "a"))],
    ids=["empty", "nothing usable", "cycle"],
)
def test_an_unusable_plan_falls_back_to_the_rules(planned, proposal):
    run = planned(proposal)

    assert shape(run) == [("task-1", LOGS, [], True), ("task-2", METRICS, [], True)]
    assert run.report["repairs"][0].startswith("Planned by rules")


def test_an_unrelated_question_ends_after_the_plan(failing_api, model):
    model.script("planner", plan())

    run = failing_api(about="tell me a joke")

    assert (run.code, run.report["verdict"], len(model.requests)) == (2, "out_of_scope", 1)


def test_it_may_map_words_to_known_services_only_and_take_up_other_languages(planned):
    proposal = plan(("a", LOGS), ("b", METRICS), services=["Mail", "invented"])

    run = planned(proposal, about="pourquoi les courriels traînent ?")

    assert (run.code, run.report["scope"]["services"]) == (0, ["mail"])
