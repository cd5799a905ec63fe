from graphlib import TopologicalSorter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.domain.plan import REPORT_AGENT, Plan, Task
from opsagent.errors import PlanError
from opsagent.supervisor.planner import validate

AGENTS = ("logs", "metrics")


def task(id_, agent="logs", *needs, instruction=None):
    return Task(id=id_, agent=agent, instruction=instruction or id_, depends_on=needs)


def checked(*tasks, agents=AGENTS):
    plan = validate(Plan(tasks=tasks), agents)
    return {one.id: one.depends_on for one in plan.tasks}, plan.repairs


def test_a_sound_plan_and_an_empty_one_are_left_alone():
    sound = Plan(tasks=(task("a"), task("b", "metrics", "a"), task("r", REPORT_AGENT, "a", "b")))

    assert validate(sound, AGENTS) == sound
    assert validate(Plan(), AGENTS) == Plan()


def test_an_unknown_agent_takes_its_dependents_with_it():
    tasks = (task("a", "shell"), task("b", "logs", "a"), task("c", "logs", "b"), task("d"))

    graph, repairs = checked(*tasks, task("r", REPORT_AGENT, "c"))

    assert graph == {"d": (), "r": ("d",)}
    assert repairs == (
        "Dropped 'a': no agent 'shell' is available.",
        "Dropped 'b': it depends on a dropped task.",
        "Dropped 'c': it depends on a dropped task.",
        "Made 'r' depend on every investigating task.",
    )


def test_duplicates_and_dangling_dependencies_go():
    twins = (task("a"), task("a", "metrics"), task("b", instruction="A "))

    graph, repairs = checked(*twins, task("c", "metrics", "ghost", "a"))

    assert graph == {"a": (), "c": ("a",), "task-1": ("a", "c")}
    assert len(repairs) == 4


@pytest.mark.parametrize(
    "tasks",
    [
        [task("a", "logs", "a")],
        [task("a", "logs", "b"), task("b", "logs", "a")],
        [task("a", "logs", "r"), task("r", REPORT_AGENT)],
    ],
)
def test_cycles_are_refused(tasks):
    with pytest.raises(PlanError, match="wait for each other"):
        checked(*tasks)


def test_a_report_of_nothing_is_refused():
    with pytest.raises(PlanError, match="no task"):
        checked(task("r", REPORT_AGENT))


def test_the_cap_is_four_and_spares_an_agents_only_task():
    graph, _ = checked(*map(task, "abcde"), task("m", "metrics"))

    assert list(graph) == ["a", "b", "c", "m", "task-1"]


def test_the_cap_grows_with_the_workers():
    graph, _ = checked(*(task(name, name) for name in "abcdef"), agents=tuple("abcdef"))

    assert len(graph) == 7


ids = st.sampled_from(["", "task-1", *"abcdefg"])
any_task = st.builds(
    Task,
    id=ids,
    agent=st.sampled_from([*AGENTS, *AGENTS, REPORT_AGENT, "shell"]),
    instruction=st.sampled_from("vwxyz"),
    depends_on=st.lists(ids, max_size=2).map(tuple),
)


@settings(max_examples=400)
@given(st.lists(any_task, min_size=1, max_size=10))
def test_whatever_passes_can_be_run(tasks):
    proposed = Plan(tasks=tuple(tasks))
    try:
        plan = validate(proposed, AGENTS)
    except PlanError:
        return
    *work, report = plan.tasks
    graph = {one.id: one.depends_on for one in plan.tasks}
    assert 1 <= len(work) <= 4
    assert {one.agent for one in work} <= set(AGENTS)
    assert (report.agent, report.depends_on) == (REPORT_AGENT, tuple(one.id for one in work))
    assert len(graph) == len(plan.tasks)
    assert set(TopologicalSorter(graph).static_order()) == set(graph)
    assert plan.repairs or len(plan.tasks) == len(tasks)
    assert validate(plan, AGENTS) == plan
