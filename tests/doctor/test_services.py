import pytest

from opsagent.util.units import DAY, HOUR
from tests.support.telemetry import ONSET as NOW


def test_lists_a_service_a_line(opsagent, stack):
    run = opsagent("services", *stack)

    assert run.code == 0
    assert run.out.splitlines() == [
        "batch        namespace=jobs  cpu",
        "cart         namespace=shop  latency errors rejections traffic logs",
        "checkout     namespace=shop  latency errors rejections traffic",
        "checkout-v2  namespace=shop  logs",
        "search       namespace=shop  latency errors rejections traffic logs",
    ]


def test_json_of_one_namespace(opsagent, prometheus):
    flags = ("--prometheus", prometheus, "--now", NOW, "--namespace", "jobs", "--format", "json")

    document = opsagent("services", *flags).document

    assert list(document) == ["schema_version", "scope", "degraded", "services", "gaps"]
    assert document["services"] == [
        {"name": "batch", "labels": {"namespace": "jobs"}, "signals": ["cpu"]}
    ]


def test_lists_all_of_600(opsagent, prometheus):
    run = opsagent("services", "--prometheus", prometheus, "--now", NOW + DAY)

    assert run.out.splitlines() == [f"svc-{number:03}  cpu" for number in range(600)]


def test_a_dead_source_degrades_the_list(opsagent, prometheus, dead):
    run = opsagent(
        "services", "--prometheus", prometheus, "--loki", dead, "--now", NOW, "--format", "json"
    )

    assert (run.code, run.document["degraded"], len(run.document["services"])) == (0, True, 4)
    assert dead in run.err


def test_an_empty_tenant_says_so(opsagent, tenanted_loki, monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_TENANT", "nobody")

    run = opsagent("services", "--loki", tenanted_loki, "--now", NOW)

    assert (run.code, run.out) == (3, "")
    assert "no data for tenant nobody" in run.err


def test_a_wrong_namespace_is_wrong_usage(opsagent, stack):
    run = opsagent("services", *stack, "--namespace", "shpo")

    assert run.code == 2
    assert "--namespace: shop" in run.err


def test_lists_files(opsagent, telemetry):
    telemetry.service("api").log("api", "INFO ok", 2).metric("odd", "widgets_painted", 3)
    files = telemetry.flags()[:2]

    run = opsagent("services", *files)

    assert run.out.splitlines() == [
        "api  latency errors traffic cpu memory logs",
        "odd  -",
    ]
    assert "widgets_painted" in run.err
    assert opsagent("services", *files, "--at", NOW + 5 * HOUR).code == 3


def test_lists_the_demo(opsagent):
    lines = opsagent("services", "--demo", "--since", "5m").out.splitlines()

    [order] = [line for line in lines if line.startswith("order-service")]
    assert {"latency", "connection-pool", "logs"} < set(order.split())


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ((), "no source"),
        (("--demo", "--from", "."), "different places"),
        (("--demo", "--label", "a=b"), "narrow"),
        (("--demo", "--since", "soon"), "--since"),
    ],
)
def test_wrong_usage(opsagent, words, error):
    run = opsagent("services", *words)

    assert (run.code, run.out) == (2, "")
    assert error in run.err


def test_lists_a_recording_as_its_servers_were(opsagent, stack, tmp_path):
    opsagent("investigate", "what broke?", *stack, "--record", tmp_path / "kept")

    run = opsagent("services", "--from", tmp_path / "kept")

    assert (run.code, run.out) == (0, opsagent("services", *stack).out)
    assert "The recording" not in run.err
    assert opsagent("services", "--from", tmp_path / "kept", "--at", NOW - DAY).code == 3
