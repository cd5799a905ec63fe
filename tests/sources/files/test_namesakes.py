import pytest

from opsagent.domain.evidence import Call
from opsagent.util.units import DAY
from tests.support.telemetry import ONSET

HEADER = "time,service,metric,value,namespace\n"


@pytest.fixture
def export(telemetry):
    """The api in shop is slow, and the one in dev is not."""
    telemetry.service("shop", latency_p99_seconds=2).service("dev").flags()
    rows = (f"{time},api,{name},{value},{space}\n" for time, space, name, value in telemetry.rows)
    old = f"{ONSET - DAY},gone,cpu_usage_cores,1,shop\n"
    (telemetry.folder / "metrics.csv").write_text(HEADER + old + "".join(rows))
    return "--from", telemetry.folder, "--at", int(ONSET)


def test_json_has_the_plain_name_and_the_namespace(investigate, export):
    report = investigate("what broke?", *export, "--service", "api").report

    [suspect] = report["suspects"]
    assert (suspect["service"], suspect["labels"]) == ("api", {"namespace": "shop"})
    assert report["scope"]["services"] == ["api"]


@pytest.mark.parametrize(
    ("service", "verdict"),
    [("shop/api", "incident"), ("dev/api", "healthy")],
)
def test_each_is_judged_on_its_own(investigate, export, service, verdict):
    assert investigate("what broke?", *export, "--service", service).report["verdict"] == verdict


def test_one_with_no_data_in_the_window_is_unknown(investigate, export):
    assert investigate("what broke?", *export, "--service", "gone").code == 2


def test_calls_by_plain_names_reach_the_namesakes(opened):
    owners = [(name, space) for name in ("api", "db") for space in "ab"] + [("web", "a")]
    rows = "".join(f"{ONSET},{name},cpu_usage_cores,1,{space}\n" for name, space in owners)

    result = opened({"m.csv": HEADER + rows, "c.csv": "caller,callee\nweb,api\napi,db\nb/db,x\n"})

    pairs = ["web a/api", "web b/api", "a/api a/db", "b/api b/db", "b/db x"]
    assert result.sources.calls == {Call(*pair.split()) for pair in pairs}
