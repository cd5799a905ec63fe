"""The charts move, and nothing is wrong."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "when"),
    [
        ("nightly-job", "last night at 22:00"),
        ("morning-ramp", "today at 07:10"),
        ("rolling-restart", "last night at 22:00"),
        ("idle-service", "last night at 22:00"),
        ("steady-errors", "last night at 22:00"),
    ],
)
def test_it_stays_quiet(setting, name, when):
    report = setting.ask(name, f"was anything wrong {when}?")

    assert (report.verdict, report.suspects, report.elsewhere) == ("healthy", (), ()), (
        report.summary
    )


def test_a_single_spike_with_a_minute_of_error_lines_is_a_doubt(setting):
    report = setting.ask("single-spike", "was anything wrong last night at 22:00?")

    assert report.verdict == "inconclusive", report.summary
    assert report.suspects[0].ended - report.suspects[0].onset <= 120
