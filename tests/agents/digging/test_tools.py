"""Whatever a worker's tool finds is evidence, even if it is a line, a count or nothing."""

import pytest

from opsagent.domain.logs import LogLine
from tests.support.scripted_model import calling, sound_finding

LOGS, METRICS = "log-agent", "metric-agent"
SECRET = "hunter2-Zq8Lw4Xv"


@pytest.fixture
def found_by(investigate, telemetry, model):
    telemetry.service("api", error_ratio=0.2).service("web").call("web", "api")
    telemetry.metric("api", "error_ratio", 0.001, days_ago=1)
    telemetry.metric("api", "orders_per_minute", 100, 50)
    telemetry.log("api", "INFO ok tenant=b", 10).log("api", "INFO ok tenant=a", 10, until=0)
    telemetry.log("api", "ERROR no stock tenant=a", 10, since=0).log("web", "INFO ok", 5)
    line = f"INFO switched to the new pool, password={SECRET}"
    telemetry.lines.append(LogLine(telemetry.onset - 65, "web", line))

    def run(role, tool, **arguments):
        model.script(role, calling(tool, **arguments), sound_finding)
        report = investigate("why is api failing?", *telemetry.flags()).report
        assert not report["degraded"]
        facts = [fact for fact in report["evidence"] if fact["tool"] == tool]
        assert all(fact["query"] for fact in facts)
        return "\n".join(fact["statement"] for fact in facts)

    return run


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        (
            "search_logs",
            {"service": "api", "keyword": "no stock"},
            '300 lines with "no stock" from 11:',
        ),
        ("search_logs", {"service": "api", "keyword": "quota"}, "logged 0 lines with"),
        ("search_logs", {"service": "web", "keyword": "pool"}, "at 11:58:55: INFO switched to"),
        ("search_logs", {"service": "web", "keyword": SECRET[:9]}, "logged 0 lines with"),
        ("find_rare_lines", {"service": "web"}, "the new pool, password=[masked]"),
        ("find_rare_lines", {"service": "api"}, "no rare line was found"),
        ("break_down_logs", {"service": "web"}, "no value of a log field holds"),
        ("get_log_patterns", {"service": "web"}, "none of its lines is new"),
    ],
)
def test_a_log_tool_gives_evidence(found_by, tool, arguments, expected):
    statements = found_by(LOGS, tool, **arguments)

    assert expected in statements
    assert SECRET not in statements


@pytest.mark.parametrize(
    ("tool", "arguments", "expected"),
    [
        ("list_metrics", {"contains": "order"}, '1 metric with "order": orders_per_minute'),
        ("measure_metric", {"metric": "orders"}, "orders_per_minute fell from"),
        ("measure_metric", {"metric": "refunds"}, 'no metric of "refunds"'),
        ("break_down_metrics", {"service": "api"}, "have no label to split by"),
        ("compare", {"service": "api"}, "against 0.1% at the time 24 h earlier"),
        ("compare", {"service": "api", "label": "version"}, 'no label "version"'),
        ("get_neighbours", {"service": "api"}, "it is called by web, and calls no known"),
    ],
)
def test_a_metric_tool_gives_evidence(found_by, tool, arguments, expected):
    assert expected in found_by(METRICS, tool, **arguments)
