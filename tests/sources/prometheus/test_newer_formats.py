"""Native histograms, and the dotted names of Prometheus 3."""

import pytest
import requests

from tests.support.scenes import Scenes

NATIVE, DOTTED = Scenes(), Scenes()


@NATIVE.add()
def native(out, step):
    name = "http_server_request_duration_seconds"
    out.native(name, {"job": "cart", "http_response_status_code": "200"}, 40, 0.1)
    out.native(name, {"pod": "mail-0"}, 40, 0.1)
    for status, rate in (("200", 38), ("503", 2)):
        labels = {"job": "checkout", "http_response_status_code": status}
        for twin in ("a", "b"):
            out.native(name, labels | {"prometheus_replica": twin}, rate, step(0.1, 2))


def dotted(name):
    def write(out, step):
        for service, failing, p99 in (("cart", 0, 0.1), ("checkout", step(0, 2), step(0.1, 2))):
            for status, rate in (("200", 40 - failing), ("503", failing)):
                labels = {"service.name": service, "k8s.namespace.name": "shop"}
                out.requests(name, labels | {"http.response.status_code": status}, rate, p99)

    return write


DOTTED.add("with units")(dotted("http.server.request.duration_seconds"))
UNTRANSLATED = Scenes()
UNTRANSLATED.add("untranslated")(dotted("http.server.request.duration"))


@pytest.mark.parametrize(
    ("scenes", "scene", "program"),
    [
        (NATIVE, "native", "prometheus"),
        (NATIVE, "native", "prometheus3"),
        (DOTTED, "with units", "prometheus3"),
        (UNTRANSLATED, "untranslated", "prometheus3"),
        (NATIVE, "native", "cortex"),
        (DOTTED, "with units", "cortex"),
        (UNTRANSLATED, "untranslated", "cortex"),
    ],
)
def test_traffic_errors_and_latency_are_read(investigate, tmp_path, scenes, scene, program):
    with scenes.served(tmp_path, program) as url:
        run = investigate("what broke?", "--prometheus", url, "--at", scenes.onset(scene))
        flags = ("--prometheus", url, "--at", scenes.onset(scene), "--service", "mail")
        by_pod = investigate("is it ok?", *flags)
        [latency] = run.facts("checkout", "latency")
        params = {"query": latency["query"], "time": scenes.onset(scene) + 600}
        pasted = requests.get(f"{url}/api/v1/query", params, timeout=30).json()["data"]["result"]

    assert (run.cause[0], run.report["degraded"]) == ("checkout", False)
    assert (latency["before"], latency["during"]) == pytest.approx((0.1, 2), rel=0.15)
    assert [float(row["value"][1]) for row in pasted] == [pytest.approx(latency["during"], 0.01)]
    assert scene != "native" or by_pod.report["verdict"] == "healthy"
    # The first rates of the trouble also cover some time before it.
    assert run.facts("checkout", "errors")[0]["during"] == pytest.approx(0.05, rel=0.01)
    assert run.facts("checkout", "traffic")[0]["during"] == pytest.approx(40)
