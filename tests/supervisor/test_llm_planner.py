import pytest

from tests.support.scripted_model import plan, sound_finding

LOGS, METRICS = "log-agent", "metric-agent"
SWEEPS = [("task-1", LOGS, True), ("task-2", METRICS, True)]


def shape(run):
    return [(task["id"], task["agent"], task["sweeps"]) for task in run.report["tasks"][:-1]]


def test_it_plans_from_the_diagnosis_and_each_worker_hears_what_the_others_found(
    failing_api, model
):
    model.script("planner", plan(METRICS, LOGS))

    run, by_rules = failing_api(), failing_api("--no-model")

    [planning], [logs], [metrics] = map(model.asked, ("planner", LOGS, METRICS))
    assert not planning.tools
    assert "surging. Tools: get_error_stats, search_logs, " in planning.text
    assert "Verdict: incident\nSuspect 1: api, " in planning.text
    assert planning.id_of("api ABNORMAL: error rate rose")
    assert shape(run) == [*SWEEPS, ("follow-up-1", METRICS, False), ("follow-up-2", LOGS, False)]
    assert "Your task: Dig, 2." in logs.text
    assert "Suspect 1: api, " in logs.text
    assert "error rate rose" in logs.text.partition("The other agents found")[2]
    assert "lock wait" in metrics.text.partition("The other agents found")[2]
    assert run.report["usage"]["queries"] == by_rules.report["usage"]["queries"]
    assert run.report["suspects"] == by_rules.report["suspects"]


@pytest.mark.parametrize(
    "answers",
    [[plan()], [plan(operational=False)], [plan("shell-agent")], ["no", "still no"]],
    ids=["empty", "refusal", "nothing usable", "not JSON"],
)
def test_whatever_it_plans_the_sweeps_have_run(failing_api, model, answers):
    model.script("planner", *answers)

    run = failing_api()

    assert (shape(run), run.report["verdict"]) == (SWEEPS, "incident")
    assert {asked.role for asked in model.requests} == {"planner", "summary"}
    assert run.report["degraded"] is (len(answers) == 2)


def test_the_plan_is_cut_to_size_and_each_cut_is_noted(failing_api, model):
    proposal = plan(LOGS, LOGS, "shell-agent", LOGS, METRICS)
    proposal["tasks"][1]["instruction"] = "dig, 1."
    model.script("planner", proposal)
    model.script(LOGS, sound_finding)

    run = failing_api()

    assert shape(run)[2:] == [("follow-up-1", LOGS, False), ("follow-up-5", METRICS, False)]
    assert run.report["repairs"] == [
        "Dropped 'follow-up-2': it repeats an earlier task.",
        "Dropped 'follow-up-3': no agent 'shell-agent' is available.",
        "Dropped 'follow-up-4': at most 2 tasks may follow up.",
    ]


def test_a_dry_run_shows_the_sweeps_and_says_that_the_model_may_add_to_them(failing_api, model):
    run = failing_api("--dry-run")

    assert (shape(run), run.report["follow_ups"], model.requests) == (SWEEPS, 2, [])
    assert "may add up to 2 tasks" in failing_api("--dry-run", "--format", "terminal").out


def test_an_unrelated_question_ends_after_the_plan(failing_api, model):
    model.script("planner", plan(operational=False))

    run = failing_api(about="tell me a joke")

    assert (run.code, run.report["verdict"], len(model.requests)) == (2, "out_of_scope", 1)


def test_it_may_take_up_another_language_and_still_plans_only_once(failing_api, model):
    model.script("planner", plan(LOGS, services=["Mail", "invented"]))

    run = failing_api(about="pourquoi les courriels traînent ?")

    assert run.report["scope"]["services"] == ["mail"]
    assert [asked.role for asked in model.requests] == ["planner", LOGS, "summary"]
