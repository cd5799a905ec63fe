"""Loki's own parser, in logcli, checks every form that can be sent."""

import subprocess

import pytest

from opsagent.domain.logs import LineFilter, LineKind
from opsagent.sources.loki import api
from opsagent.sources.matchers import any_of
from tests.support import servers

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

    assert parses(api.lines(matchers, line_filter))
    assert parses(api.counts(["app", "namespace"], matchers, line_filter, 60))
    assert parses(api.counts(["app"], matchers, line_filter, 60, "severity_text"))
    assert parses(api.sizes(["app"], matchers, 60))
