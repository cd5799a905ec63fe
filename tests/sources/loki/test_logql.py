"""Loki's own parser, in logcli, checks every form that can be sent."""

import subprocess

import pytest

from opsagent.analysis.logs.access import learn_access_layout
from opsagent.analysis.logs.layouts import learn_level_layout
from opsagent.domain.logs import LineFilter, LineKind
from opsagent.sources.loki import logql
from opsagent.sources.matchers import STRING_LITERAL, any_of
from tests.support import servers
from tests.support.log_layouts import LEVELS, REQUESTS, with_errors, with_requests
from tests.support.telemetry import ONSET

HOSTILE = ('"} |= "x', "a\\b`c", "(.*|[", "订单 \t\x7f😀")


def parses(query):
    command = [servers.required("logcli"), "fmt"]
    return subprocess.run(command, input=query.encode(), capture_output=True).returncode == 0


def test_the_check_can_fail():
    assert not parses('{app="a"} |= unquoted')


@pytest.mark.parametrize("kind", LineKind)
@pytest.mark.parametrize("services", [(), HOSTILE[:1], HOSTILE], ids=["all", "one", "many"])
@pytest.mark.parametrize("contains", [(), HOSTILE], ids=["any", "containing"])
def test_every_form_parses(kind, services, contains):
    line_filter = LineFilter(kind, services, contains)

    matchers = [any_of("app", services) if services else 'app=~".+"']

    assert parses(logql.lines(matchers, line_filter))
    assert parses(logql.counts(["app", "namespace"], matchers, line_filter, 60))
    assert parses(logql.counts(["app"], matchers, line_filter, 60, logql.Levels("severity_text")))
    assert parses(logql.sizes(["app"], matchers, 60))


@pytest.mark.parametrize("name", LEVELS)
def test_every_learnt_level_parses(name):
    layout = learn_level_layout([line.text for line in with_errors(name, ONSET)[:20]])
    errors = LineFilter(LineKind.ERROR)

    assert parses(logql.counts(["app"], ['app="a"'], errors, 60, logql.Levels("priority", layout)))


@pytest.mark.parametrize("name", REQUESTS)
def test_every_learnt_access_log_parses(name):
    layout = learn_access_layout(
        [line.text for line in with_requests(REQUESTS[name][0], ONSET)[:9]]
    )

    assert parses(logql.statuses(["app"], ['app="a"'], layout, 60))
    assert parses(logql.durations(["app"], ['app="a"'], layout, 0.99, 60))


@pytest.mark.parametrize("kind", LineKind)
def test_no_line_filter_has_the_or_that_loki_2_refuses(kind):
    query = logql.lines(['app="a"'], LineFilter(kind, contains=HOSTILE, excludes=HOSTILE))

    assert " or " not in STRING_LITERAL.sub("", query)
