"""What the report says of a scenario, beyond who is to blame."""

import pytest

pytestmark = pytest.mark.slow


def test_a_shared_database_is_not_told_to_scale_out(setting):
    advice = " ".join(action.text for action in setting.ask("shared-database").actions)

    assert "heaviest queries" in advice
    assert "Add replicas" not in advice


def test_a_nightly_job_is_shown_where_it_runs(setting):
    assert "; in inventory-service, " in setting.ask("nightly-job").summary


def test_a_crash_is_not_summed_up_by_its_latency(setting):
    assert "latency" not in setting.ask("crash-loop").summary


def test_a_callee_whose_traffic_stopped_is_not_both_suspected_and_cleared(investigate, telemetry):
    telemetry.service("orders", error_ratio=0.9).service("stock", requests_per_second=0.01)
    telemetry.service("mail").call("orders", "stock").call("orders", "mail")

    report = investigate("what broke?", *telemetry.flags()).report

    assert [suspect["service"] for suspect in report["suspects"]] == ["orders", "stock"]
    assert "What it calls: mail stayed normal." in [item["text"] for item in report["ruled_out"]]
