import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.store import queue
from opsagent.store.database import in_memory
from opsagent.util.units import DAY, MINUTE
from tests.support.notifying import alert, alert_group
from tests.support.telemetry import ONSET


def notify(connection, *alerts, now=0, **more):
    return queue.enqueue(connection, "", 0, alert_group(*alerts, **more), now)


def parse_alert(word):
    """`b5` is the pod b, firing since minute 5; `B5` is that alert resolved."""
    started = ONSET + float(word[1:]) * MINUTE
    return alert(word[0].lower(), started, started + 1 if word[0].isupper() else None)


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("a0, a0, A0", "queued known resolved"),
        ("A0", "resolved"),
        ("a0, a0 b5, A0 b5, b5 c20, c20", "queued known known known known"),
        ("a0, A0, a5", "queued resolved queued"),
        ("a0, A0, b5", "queued resolved queued"),
        ("a0, A0, a0", "queued resolved known"),  # a slow replica
        ("a0, a5, a0", "queued queued known"),  # resolved ones are not sent
        ("a0, a0.5", "queued known"),
        ("a0, b5", "queued known"),
        ("a0, b60", "queued queued"),
        ("a0, a0 b600, a0 b600 c601, a0 B600 C601, a0 b610", "queued queued known known queued"),
    ],
)
def test_what_counts_as_a_new_episode(story, expected):
    with in_memory() as connection:
        results = [
            notify(connection, *map(parse_alert, step.split())) for step in story.split(", ")
        ]

    assert results == expected.split()


def test_a_heartbeat_makes_no_episode_and_is_no_part_of_one():
    heartbeat = alert(started=ONSET - DAY) | {"labels": {"alertname": "Watchdog"}}
    with in_memory() as connection:
        assert (notify(connection, heartbeat), queue.count_waiting(connection, "")) == (
            "ignored",
            0,
        )

        assert notify(connection, heartbeat, alert()) == "queued"
        group = queue.read_group(queue.next_due(connection, "", 0, 0).alerts)
        assert [saved.name for saved in group.alerts] == ["HighErrorRate"]
        assert notify(connection, heartbeat, alert(ended=ONSET + 60)) == "resolved"


@given(st.lists(st.sets(st.integers(0, 20), min_size=1), min_size=1, max_size=8))
def test_a_storm_is_one_episode_with_every_alert_in_whatever_order(notifications):
    with in_memory() as connection:
        for pods in notifications:
            notify(connection, *(alert(pod, ONSET + pod * MINUTE) for pod in pods))
        group = queue.read_group(queue.next_due(connection, "", 0, 0).alerts)

        assert queue.count_waiting(connection, "") == 1
    assert len(group.alerts) == len(set().union(*notifications))


def test_an_episode_is_remembered_for_as_long_as_it_is_repeated():
    with in_memory() as connection:
        notify(connection)
        queue.set_destinations(connection, 1, ())

        results = [notify(connection, now=day * DAY) for day in (20, 40, 80)]

    assert results == ["known", "known", "queued"]


def test_a_full_queue_refuses_only_what_is_new_and_forgets_that_it_did():
    with in_memory() as connection:
        for number in range(queue.MAX_WAITING):
            notify(connection, group=number)

        assert (notify(connection), notify(connection, group=7)) == ("refused", "known")
        queue.set_destinations(connection, 1, ())
        assert notify(connection) == "queued"
