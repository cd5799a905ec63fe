"""The figure that a question asks about is found by its words, and is never assumed to be fine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.asked_figure import asked_figure

METRICS = [
    *("shop_orders_placed_total", "shop_orders_failed_total", "order_queue_size"),
    *("order_duration_seconds_count", "orders_refunded_total", "user_sign_ups_total"),
    *("cart_items_total", "checkout_conversion_ratio", "revenue_dollars_total"),
    *("emails_sent_total", "cache_hit_ratio", "http_requests_total", "logins_per_minute"),
]


def figure_in(question):
    return asked_figure(question, {"checkout", "payments", "cache"}.__contains__)


@pytest.mark.parametrize(
    ("question", "direction", "metrics"),
    [
        ("why did orders drop?", -1, ["shop_orders_placed_total"]),
        ("why has the number of orders fallen so suddenly", -1, ["shop_orders_placed_total"]),
        ("we deployed, and checkout orders are down", -1, ["shop_orders_placed_total"]),
        ("what caused the dip in sales?", -1, ["shop_orders_placed_total"]),
        ("why did failed orders spike?", 1, ["shop_orders_failed_total"]),
        ("why did orders refunded jump", 1, ["orders_refunded_total"]),
        ("why are there fewer signups?", -1, ["user_sign_ups_total"]),
        ("what happened to sign-ups?", 0, ["user_sign_ups_total"]),
        ("are logins ok?", 0, ["logins_per_minute"]),
        ("why is the conversion rate so low?", -1, ["checkout_conversion_ratio"]),
        ("why is revenue down", -1, ["revenue_dollars_total"]),
        ("why did emails sent stop?", -1, ["emails_sent_total"]),
        ("why did the cache hit rate fall?", -1, ["cache_hit_ratio"]),
        ("为什么订单下降了？", -1, ["shop_orders_placed_total"]),
        ("why did cart abandonment rise?", 1, []),
        ("why did bookings collapse?", -1, []),
    ],
)
def test_a_figure_is_found_by_its_words(question, direction, metrics):
    figure = figure_in(question)

    assert (figure.direction, figure.metrics_among(METRICS)) == (direction, metrics)
    assert figure.is_certain


@pytest.mark.parametrize(
    "question",
    [
        *("why is checkout slow?", "is checkout down?", "are payments down?", "is redis down"),
        *("why did latency spike?", "why did the error rate jump?", "why did traffic drop?"),
        *("why did 5xx go up", "is everything ok?", "what changed?", "why did the pods stop"),
        *("why did the connection drop?", "what happened to checkout?", "is the release ok?"),
        *("why did it slow down?", "what is wrong with the site?", "why are things down"),
    ],
)
def test_a_service_or_a_usual_signal_is_no_such_figure(question):
    assert figure_in(question) is None


@given(st.lists(st.sampled_from(["orders", "drop", "in", "of", "no", "rate", "is", ",", "_", "9"])))
def test_any_words_give_a_figure_from_those_words_or_none(words):
    figure = figure_in(" ".join(words))

    assert figure is None or (figure.noun in figure.words and {*figure.words} <= {*words})


def ask(investigate, telemetry, question="why did orders drop?"):
    return investigate(question, *telemetry.service("checkout").flags())


@pytest.mark.parametrize(
    ("during", "verdict"),
    [(0, "incident"), (60, "incident"), (78, "incident"), (96, "healthy"), (150, "healthy")],
)
def test_a_marked_change_in_the_asked_direction_is_harm(investigate, telemetry, during, verdict):
    run = ask(investigate, telemetry.metric("checkout", "orders_per_minute", 100, during))

    assert run.report["verdict"] == verdict
    assert "orders_per_minute" in run.report["summary"]


def test_the_same_change_is_no_harm_when_nobody_asks_about_it(investigate, telemetry):
    telemetry.metric("checkout", "orders_per_minute", 100, 70)

    assert ask(investigate, telemetry, "is checkout ok?").report["verdict"] == "healthy"


def test_a_metric_can_be_asked_about_by_its_name(investigate, telemetry):
    run = ask(investigate, telemetry.metric("checkout", "x_widgets", 100, 150), "check x_widgets")

    assert run.report["summary"].startswith("In checkout, x_widgets rose from ")


def test_a_fall_that_comes_every_day_is_excused(investigate, telemetry):
    for days_ago in (0, 1):
        telemetry.metric("checkout", "orders_per_minute", 100, 60, days_ago=days_ago)

    run = ask(investigate, telemetry)

    assert run.report["verdict"] == "healthy"
    assert "as it did a day earlier" in run.report["summary"]


def test_a_fall_from_before_the_baseline_is_not_healthy(investigate, telemetry):
    telemetry.metric("checkout", "orders_per_minute", 100, days_ago=1)
    run = ask(investigate, telemetry.metric("checkout", "orders_per_minute", 50))

    assert run.report["verdict"] == "inconclusive"
    assert "a day earlier" in run.report["summary"]


def test_a_figure_that_is_no_longer_reported_is_not_healthy(investigate, telemetry):
    telemetry.metric("checkout", "orders_per_minute", 100, end=telemetry.onset)

    assert ask(investigate, telemetry).report["verdict"] == "inconclusive"


@pytest.mark.parametrize("has_metrics", [True, False])
def test_a_figure_with_no_metric_is_not_healthy(investigate, telemetry, has_metrics):
    telemetry.log("checkout", "INFO served {n}", 20)
    if has_metrics:
        telemetry.service("checkout").metric("checkout", "order_queue_size", 5)

    report = investigate("why did orders drop?", *telemetry.flags()).report

    assert report["verdict"] == "inconclusive"
    assert report["summary"].startswith('Cannot tell: No metric of "orders" was found.')


def test_a_steady_total_does_not_clear_a_part_of_it(investigate, telemetry):
    telemetry.metric("checkout", "orders_per_minute", 100)

    run = ask(investigate, telemetry, "why did mobile orders drop?")

    assert run.report["verdict"] == "inconclusive"
    assert "not only what is mobile" in run.report["summary"]


@pytest.mark.parametrize(
    ("question", "verdict"),
    [
        ("why are there fewer bookings?", "inconclusive"),
        ("are refunds up?", "inconclusive"),
        ("为什么订单下降了？", "inconclusive"),
        ("why are there fewer bees?", "out_of_scope"),
    ],
)
def test_a_business_figure_alone_is_a_question_about_operations(
    investigate, telemetry, question, verdict
):
    assert investigate(question, *telemetry.service("api").flags()).report["verdict"] == verdict


@pytest.mark.parametrize(
    ("question", "verdict"),
    [("why did payments drop?", "inconclusive"), ("is payments dropping calls?", "healthy")],
)
def test_a_service_does_not_stand_in_for_the_figure_of_its_name(
    investigate, telemetry, question, verdict
):
    run = investigate(question, *telemetry.service("payments").flags())

    assert run.report["verdict"] == verdict
