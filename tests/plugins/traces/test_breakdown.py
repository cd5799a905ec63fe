"""The value of a span attribute that holds the harm is named."""

import pytest

from opsagent_traces.model import ROOT, SpanKind, Trace, TraceSpan
from tests.plugins.traces.synthetic import write_otlp
from tests.support.telemetry import ONSET

TENANTS = ("acme", "globex", "hooli", "initech", "umbrella")


def sample(is_harmed, how):
    for n, offset in enumerate(range(-4500, 1800, 3)):
        tenant = TENANTS[n * 7 % 11 % 5]
        harmed = offset >= 0 and is_harmed(tenant, n)
        seconds = (2 if harmed and how == "slow" else 0.05) + n % 7 / 1000
        span = TraceSpan(
            "api", "GET /", ROOT, 0, seconds, harmed and how == "failed", SpanKind.SERVER
        )
        attributes = {"api": {"app.tenant": tenant, "user.email": f"{tenant}@example.com"}}
        yield Trace(time=ONSET + offset, id=f"{n + 1:032x}", spans=(span,), attributes=attributes)


@pytest.mark.parametrize("how", ["failed", "slow"])
def test_one_tenant_is_named(investigate, tmp_path, how):
    flags = write_otlp(sample(lambda tenant, _: tenant == "acme", how), tmp_path / "spans")

    run = investigate("what is wrong with api?", *flags, "--record", tmp_path / "kept")

    expected = f"Only app.tenant acme is affected: 100% of the {how} requests in a sample"
    assert expected in run.report["summary"]
    assert "user.email" not in run.out
    assert expected in investigate("what is wrong with api?", "--from", tmp_path / "kept").out


def test_harm_that_is_spread_evenly_names_nobody(investigate, tmp_path):
    flags = write_otlp(sample(lambda _, n: n % 3 == 0, "failed"), tmp_path / "spans")

    report = investigate("what is wrong with api?", *flags).report

    assert (report["verdict"], "affected" in report["summary"]) == ("incident", False)
