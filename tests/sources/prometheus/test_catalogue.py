import re
from pathlib import Path
from types import SimpleNamespace

import promql_parser
import pytest

from opsagent.sources.prometheus.catalogue import load_catalogue
from opsagent.sources.prometheus.promql import WORKLOAD, Dialect, QueryShape
from opsagent.sources.prometheus.templates import family_queries
from opsagent.sources.prometheus.uncatalogued import named_queries
from tests.support.stand_ins import serving

UNKNOWN = {
    *("a_duration_seconds_bucket", "a_duration_seconds_sum", "a_duration_seconds_count"),
    *("b_latency_seconds_sum", "b_latency_seconds_count", "b_latency_seconds_max"),
    *("requests_total", "cpu_seconds_total", "success_ratio", "wait_duration_seconds_total"),
    *("job:errors:ratio_rate5m", "job:errors:ratio_rate3d", "job:latency_seconds_bucket:rate1m"),
}


def test_each_unknown_metric_is_queried_as_its_type_demands():
    shapes = SimpleNamespace(dialect=Dialect(UNKNOWN, ["job"]), with_http_status=(), with_peer=())

    query_sets, unread = named_queries(UNKNOWN, shapes)

    meanings = [probe.meaning for queries in query_sets for probe in queries.probes]
    assert {meaning.measure: meaning.unit for meaning in meanings} == {
        "p99 of a_duration_seconds": "seconds",
        "rate of a_duration_seconds": "per_second",
        "mean of b_latency_seconds": "seconds",
        "rate of b_latency_seconds": "per_second",
        "rate of requests_total": "per_second",
        "rate of cpu_seconds_total": "cores",
        "error rate": "ratio",
        "job:errors:ratio_rate5m": "ratio",
        "p99 of job:latency_seconds_bucket:rate1m": "seconds",
    }
    assert unread == {"wait_duration_seconds_total", "job:errors:ratio_rate3d"}


@pytest.mark.parametrize("name", load_catalogue({}, ""))
def test_every_query_parses_and_narrows_each_of_its_selectors(name):
    family = load_catalogue({}, "")[name]
    needed = [label for rule in family.signals.values() for label in rule.needs]
    labels = ["replica", "code", "protocol", *needed]
    dialect = Dialect([*family.metrics, family.found_by or "up"], labels)
    shape = QueryShape([f"{WORKLOAD}pod"], ['team="a}$by"'], 60, 30)

    probes = [
        probe for queries in family_queries(name, family, dialect) for probe in queries.probes
    ]

    assert len(probes) >= max(1, len(family.signals))
    for query in (dialect.render(probe.query, shape) for probe in probes):
        nodes = []
        promql_parser.walk(promql_parser.parse(query), pre_visit=nodes.append)

        selectors = sum(isinstance(node, promql_parser.VectorSelector) for node in nodes)
        assert query.count('team="a}$by"') == selectors
        # Copies of a native histogram do not move its quantile.
        if "quantile" not in query or "_bucket" in query:
            assert query.count("without (replica)") == selectors


def test_the_docs_say_how_each_family_was_checked():
    page = (Path(__file__).parents[3] / "docs/reference/sources.md").read_text()
    rows = re.findall(r"(?m)^\| (.+?) \|.*\| (?:running exporter|source|neither).*\|$", page)

    assert load_catalogue({}, "").keys() <= set(re.findall("`(.+?)`", " ".join(rows)))


def test_a_users_family_is_not_mixed_with_a_later_one_of_the_same_name():
    rule = {"signal": "disk", "unit": "ratio", "query": "max by ($by) (used{$where})"}
    own = {"signals": {"mine": rule}}

    families = load_catalogue({"volumes": own, "kafka": own, "kong": {"where": 'a="b"'}}, "")

    assert next(iter(families)) == "volumes"
    assert (list(families["volumes"].signals), families["volumes"].service[-1]) == (["mine"], "job")
    assert families["built-in volumes"].service == ("persistentvolumeclaim",)
    assert families["kafka"].service == ("consumergroup",)
    assert (families["kong"].product, families["kong"].where) == ("kong", 'a="b"')


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("[catalogue.micrometr]\nwhere = 'a=\"b\"'", "Did you mean micrometer?"),
        ("[catalogue.mine]\nrequest = 'x_total'", "catalogue.mine.request.\nTry: requests"),
        ("[catalogue.mine]\nrequests = 'x'\nfailed = 'code=5'", "catalogue.mine.failed in"),
        ("[catalogue.jvm.signals.memory]\nunit = 'kg'", "catalogue.jvm.signals.memory.unit in"),
        ("[catalogue.jvm.signals.memory]\nquery = 'x'", "it needs $by and {$where}"),
        ("[catalogue.jvm.signals.memory]\nquery = 'sum by ($by) (x{$where}'", "memory.query in"),
        ("[catalogue.mysql.collectors.status]\nfailed = 'x'", "collectors.status.failed in"),
        ("[catalogue.mysql.collectors.status]\nneded = 'x'", "Try: needed"),
        ("catalogue.mine = 3", "catalogue.mine in"),
    ],
)
def test_a_wrong_addition_is_refused_with_its_key(investigate, home, toml, message):
    (home / "config.toml").write_text(toml)

    with serving(lambda request: request.answer(500, "")) as url:
        run = investigate("what broke?", "--prometheus", url)

    assert run.code == 2
    assert message in run.err
    assert "config.toml" in run.err
