"""A saturated node and the pods on it, on a real server."""

import pytest

from tests.support.scenes import Scenes

SCENES = Scenes()
SERVICES = ("cart", "mail", "search")


def cluster(nodes):
    def write(out, step):
        out.gauge("node_memory_MemTotal_bytes", {"node": "n1"}, 8e9)
        out.gauge("node_memory_MemAvailable_bytes", {"node": "n1"}, step(5e9, 1e8))
        for name, node in (nodes or dict.fromkeys(SERVICES)).items():
            pod = {"namespace": "shop", "pod": f"{name}-7d9f8b6c4-x2x9b"}
            if name in SERVICES:
                labels = pod | {"application": name, "status": "200"}
                out.requests("http_server_requests_seconds", labels, 40, step(0.1, 4), False)
            if node:
                out.gauge("kube_pod_info", pod | {"node": node}, 1)

    return write


SCENES.add("on it")(cluster(dict.fromkeys(SERVICES, "n1")))
SCENES.add("elsewhere")(cluster(dict.fromkeys(SERVICES, "n2") | {"backup": "n1"}))
SCENES.add("unknown")(cluster(None))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), "prometheus") as url:
        yield url


@pytest.mark.parametrize(
    ("scene", "confidence", "victims"),
    [("on it", "high", SERVICES), ("unknown", "medium", SERVICES), ("elsewhere", "low", ())],
)
def test_placement_settles_whether_the_node_hurt_them(
    investigate, server, scene, confidence, victims
):
    run = investigate("what broke?", "--prometheus", server, "--at", SCENES.onset(scene))

    [node] = [suspect for suspect in run.report["suspects"] if suspect["service"] == "n1"]
    assert (node["confidence"], tuple(node["affects"])) == (confidence, victims)
    assert not run.report["degraded"]
