"""The trouble shows in many services, and begins in one."""

import pytest

from tests.support.simulated import blamed

pytestmark = pytest.mark.slow

PATH = ("gateway", "order-service", "payment-service", "fraud-service")
DEEP = [("slow-dependency", "latency"), ("failing-dependency", "errors")]


@pytest.mark.parametrize("variant", ["", "/no-traces"])
@pytest.mark.parametrize(("name", "kind"), DEEP)
def test_a_deep_dependency_is_named_with_the_path_to_it(setting, name, kind, variant):
    report = setting.ask(name + variant, "what was wrong with gateway last night at 22:00?")

    assert tuple(blamed(report, "fraud-service", kinds={kind}).path) == PATH
    assert not report.elsewhere


@pytest.mark.parametrize(("name", "kind"), DEEP)
def test_a_deep_dependency_is_named_with_no_call_graph(setting, name, kind):
    blamed(setting.ask(f"{name}/no-graph"), "fraud-service", kinds={kind})


def test_a_culprit_with_no_telemetry_is_named_from_its_callers_errors(setting):
    report = setting.ask("unmonitored-dependency/no-traces")

    assert tuple(blamed(report, "fraud-service").path) == PATH


@pytest.mark.parametrize(
    "name",
    ["shared-database/no-traces", "unmonitored-database", "unmonitored-database/no-traces"],
)
def test_a_shared_database_is_named_and_not_its_clients_pools(setting, name):
    report = setting.ask(name)

    blamed(report, "shop-db")
    assert not report.elsewhere


def test_a_shared_node_is_named_and_not_its_tenants(setting):
    report = setting.ask("shared-node")

    blamed(report, "node-2", kinds={"cpu"})
    assert not report.elsewhere


def test_a_surge_is_traffic(setting):
    # Where it comes in and what gives way under it are both fair answers.
    report = setting.ask("traffic-surge")

    blamed(report, "catalog-service", "gateway", kinds={"traffic"})
    assert "payment-service" not in [suspect.service for suspect in report.suspects]


def test_a_retry_storm_is_named_where_the_failures_began(setting):
    # The first failures are MySQL's lock timeouts, as inventory-service logs them.
    origin = blamed(setting.ask("retry-storm/no-traces"), "inventory-service", "mysql")

    assert origin.kind != "traffic"
