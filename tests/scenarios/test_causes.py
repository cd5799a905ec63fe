"""One service is at fault, and the report says how."""

import pytest

from opsagent.util.units import HOUR, MINUTE
from tests.support.simulated import FAULT, blamed

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "service", "kind"),
    [
        ("cpu-throttling/no-traces", "catalog-service", "cpu"),
        ("crash-loop", "payment-service", "crash"),
        ("consumer-lag", "notification-service", "queue-lag"),
        ("dns/no-traces", "payment-service", "dns"),
        ("certificate", "payment-service", "certificate"),
    ],
)
def test_the_kind_is_named(setting, name, service, kind):
    report = setting.ask(name)

    assert blamed(report, service, kinds={kind}).trigger is None
    assert not report.elsewhere


def test_a_bad_release_is_named_by_its_version(setting):
    report = setting.ask("bad-release")

    assert blamed(report, "cart-service", kinds={"change"}).trigger
    assert "1.9.0" in report.actions[0].text


@pytest.mark.parametrize(
    ("name", "service", "kind", "hours"),
    [("memory-leak", "cart-service", "memory", 11), ("full-disk", "order-service", "disk", 5)],
)
def test_what_filled_up_for_hours_is_named(setting, name, service, kind, hours):
    # It may be dated from the harm, or from a line fitted to hours of noisy growth.
    half = hours * HOUR / 2
    report = setting.ask(name)

    blamed(report, service, kinds={kind}, onset=FAULT - half, within=half + 30 * MINUTE)
    assert not report.elsewhere
