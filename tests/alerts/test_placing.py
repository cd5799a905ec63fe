"""Which services an alert's labels are matched to."""

from types import SimpleNamespace

import pytest

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.scope import Place
from opsagent.supervisor.alerts import AlertMatcher


@pytest.mark.parametrize(("instance", "services"), [("db2:9187", {"db2"}), ("", {"db1", "db2"})])
def test_the_instance_tells_two_servers_of_one_product_apart(instance, services):
    places = {name: Place(name, {}, "postgres", (f"{name}:9187",)) for name in ("db1", "db2")}
    names = ServiceNames(places, {}, other_names={name: {"postgres"} for name in places})
    alert = SimpleNamespace(labels={"job": "postgres", "instance": instance})

    assert set(AlertMatcher(names, places, ()).services(alert)) == services
