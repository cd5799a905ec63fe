import json
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.errors import UsageError
from opsagent.masking import Masker
from opsagent.sources.alerts import MAX_WEBHOOK_BYTES, read_webhook, subject_of
from tests.support.alerts import NEVER, alert, body
from tests.support.telemetry import ONSET

NOW = ONSET + 600
SLOW = alert("Slow", ONSET, service="cart")
LEGACY = {
    "ruleId": 7,
    "ruleName": "Cart is slow",
    "state": "alerting",
    "message": "p99 is high",
    "tags": {"team": "shop"},
    "evalMatches": [{"value": 2, "metric": "p99", "tags": {"app": "cart"}}, {"tags": None}],
}


def read(content):
    raw = content if isinstance(content, bytes) else json.dumps(content).encode()
    return read_webhook(raw, "the body", Masker(), NOW)


def test_a_webhook_gives_its_alerts_and_which_of_them_fire():
    group = read(body(alert("Down", ONSET, ONSET + 90, "no answer", job="mail"), SLOW))

    down, slow = group.alerts
    assert (down.name, down.summary, down.ended) == ("Down", "no answer", ONSET + 90)
    assert (slow.started, slow.labels["service"], group.firing) == (ONSET, "cart", (slow,))


def test_in_a_list_an_alert_fires_whatever_its_end_and_muted_ones_are_left_out():
    def listed(name, state):
        return alert(name, ONSET, ONSET + 240) | {"status": {"state": state}}

    muted = listed("Muted", "suppressed")

    assert [one.name for one in read([listed("Slow", "active"), muted]).firing] == ["Slow"]
    assert [one.name for one in read([muted]).firing] == ["Muted"]


def test_legacy_grafana_gives_an_alert_for_each_series_from_now():
    group, over = read(LEGACY), read(LEGACY | {"state": "ok", "evalMatches": []})

    assert [one.labels.get("app") for one in group.firing] == ["cart", None]
    assert {(one.name, one.started, one.labels["team"]) for one in group.alerts} == {
        ("Cart is slow", NOW, "shop")
    }
    assert (over.firing, over.key) == ((), group.key)


@pytest.mark.parametrize(
    "same",
    [
        {},
        {"groupKey": "", "orgId": 1, "groupLabels": {"alertname": "Slow"}},
        {"groupKey": "", "orgId": 1, "groupLabels": {}},
    ],
)
def test_a_group_keeps_its_key_as_alerts_join_and_end(same):
    pod = alert("Slow", ONSET + 60, ONSET + 99, service="cart", pod="cart-1")

    later = body(pod, SLOW, **same, externalURL="the other replica")

    assert read(body(SLOW, **same)).key == read(later).key


def test_groups_have_keys_of_their_own_which_tell_nothing():
    bodies = [
        *(body(SLOW, groupKey=f'{{}}:{{user="{who}@example.com"}}') for who in ("ann", "bob")),
        *(body(SLOW, orgId=org) for org in (1, 2)),
        *(body(SLOW, groupKey="", groupLabels={"token": token}) for token in ("a" * 9, "b" * 9)),
        *(body(alert("Slow", ONSET, service=name), groupKey="") for name in ("cart", "mail")),
        *(LEGACY | {"ruleId": number} for number in (1, 2)),
    ]

    keys = {read(one).key for one in bodies}

    assert len(keys) == len(bodies)
    assert all(key.isalnum() for key in keys)


def test_text_is_masked_made_printable_and_bounded():
    summary = "x" * 290 + " ann@example.com"
    given = alert("\x1b[2JSlow\nnow", ONSET, None, summary, password="hunter2", long="y" * 9999)

    (one,) = read(body(given)).alerts

    assert (one.name, one.labels["password"]) == ("Slow now", "[masked]")
    assert "ann" not in one.summary
    assert len(one.labels["long"]) == 300


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b" ", "nothing in the body"),
        (b'{"alerts": [\n{]', "line 2, column 2"),
        (b'{"a": "\xff"}', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (MAX_WEBHOOK_BYTES + 1), "over 16 MiB"),
        ({"text": "hello"}, 'no list of "alerts"'),
        (body(), "is empty"),
        (body(SLOW, "Slow"), "Alert 2 in the body is not a JSON object"),
        (body({"startsAt": NEVER}), 'has no "labels"'),
        (body(SLOW | {"labels": ["a"]}), '"labels" that are not'),
        (body(SLOW | {"startsAt": "2026-02-10T12:00:00"}), "not a time with a zone"),
        (body(SLOW | {"endsAt": 1770724800}), "\"endsAt\": '1770724800'"),
        (body({"labels": SLOW["labels"], "started": "noon"}), "\"started\": 'noon'"),
        (body({"labels": SLOW["labels"], "started": NEVER, "ended": "1"}), "\"ended\": '1'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_body_is_told_what_is_wrong(content, said):
    with pytest.raises(UsageError) as refusal:
        read(content)

    assert said in refusal.value.problem
    assert refusal.value.fix


@pytest.mark.parametrize(
    ("labels", "subject"),
    [
        ("job=spring application=cart instance=node1:80", "cart"),
        ("job=kube-state-metrics service=prom-kube-state-metrics pod=cart-7d9f8b6c5-x2x9z", "cart"),
        ("job=kube-state-metrics pod=kube-state-metrics-0 statefulset=db", "db"),
        ("job=kube-state-metrics instance=10.0.0.1:8080 namespace=shop", ""),
        ("job=node-exporter pod=node-exporter-x2x9z instance=node1:9100", "node1"),
        ("job=blackbox instance=https://cart.shop.svc/health", "cart"),
        ("job=shop/cart", "cart"),
        ("app=front destination_workload=cart", "cart"),
        ("severity=page", ""),
    ],
)
def test_the_subject_is_not_the_exporter(labels, subject):
    assert subject_of(dict(pair.split("=") for pair in labels.split())) == subject


@given(
    st.datetimes(datetime(1980, 1, 1), datetime(2200, 1, 1)),  # noqa: DTZ001
    st.integers(-12 * 4, 14 * 4),
    st.text("0123456789", max_size=9),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_rfc_3339_time_is_read(moment, quarters, digits, encoding):
    local = moment.replace(microsecond=0, tzinfo=timezone(timedelta(minutes=15 * quarters)))
    text, fraction = local.isoformat(), f".{digits}" * bool(digits)
    zone = "Z" if local.tzinfo == UTC else text[19:]
    content = body(SLOW | {"startsAt": text[:19] + fraction + zone})

    (one,) = read(json.dumps(content).encode(encoding)).firing

    assert one.started == pytest.approx(local.timestamp() + float(f"0{fraction}"), abs=1e-5, rel=0)


ANY = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
TIMES = st.datetimes().map(lambda moment: f"{moment.isoformat()}+14:00")


def damaged(whole, values=ANY):
    changes = st.dictionaries(st.sampled_from(sorted(whole)), values, max_size=2)
    return changes.map(lambda some: whole | some)


@given(
    ANY
    | damaged(LEGACY)
    | damaged(body(SLOW, groupKey="", groupLabels={}, orgId=1))
    | damaged(SLOW, ANY | TIMES).map(lambda one: [one])
)
def test_any_json_is_refused_or_gives_alerts_that_can_be_shown(content):
    try:
        group = read(content)
    except UsageError as error:
        assert str(error).isprintable()  # noqa: PT017 - either outcome is right
        return
    assert group.alerts
    assert json.loads(group.model_dump_json())["key"] == read(content).key
    for one in group.alerts:
        assert one.name
        assert one.started <= (one.ended or one.started)
        assert "\x1b" not in "".join([one.name, one.summary, *one.labels, *one.labels.values()])
