"""When it began and ended, and what else was going on."""

import pytest

from opsagent.util.units import HOUR, MINUTE
from tests.support.simulated import FAULT, blamed

pytestmark = pytest.mark.slow


def test_it_looks_back_for_what_began_hours_before_the_window(setting):
    report = setting.ask("began-earlier")

    blamed(
        report, "inventory-service", kinds={"latency"}, onset=FAULT - 5 * HOUR, within=10 * MINUTE
    )


def test_what_recovered_has_an_end_and_a_duration(setting):
    report = setting.ask("recovered")

    first = blamed(report, "cart-service", kinds={"errors"})
    assert first.ended == pytest.approx(FAULT + 12 * MINUTE, abs=MINUTE)
    assert f"{round((first.ended - first.onset) / MINUTE)} min" in report.summary


def test_two_unrelated_incidents_are_both_reported(setting):
    report = setting.ask("two-incidents")

    assert report.verdict == "incident"
    assert {
        (suspect.service, suspect.kind) for suspect in (report.suspects[0], *report.elsewhere)
    } == {
        ("payment-service", "certificate"),
        ("catalog-service", "cpu"),
    }


def test_a_healthy_service_stays_healthy_while_another_fails(setting):
    report = setting.ask("certificate", "is it ok last night at 22:00?", ("user-service",))

    assert (report.verdict, report.suspects) == ("healthy", ()), report.summary
    assert [suspect.service for suspect in report.elsewhere][:1] == ["payment-service"]
