"""prometheus-api-client, sending through `QueryAdapter`."""

import json

import pytest
import requests

from opsagent.domain.events import Context, Queried
from opsagent.errors import SourceError
from opsagent.http.client import QueryAdapter
from opsagent.sources.prometheus.api import PrometheusApi
from opsagent.util.concurrency import Deadline
from opsagent.util.units import Span
from tests.http.helpers import FINE, in_turn, server_at
from tests.support.stand_ins import serving


def test_the_response_is_the_servers_own():
    with serving(in_turn((200, FINE, {"X-Mark": "1"}))[0]) as url, requests.Session() as session:
        session.mount(url, QueryAdapter(server_at(url), Context("task", Deadline(30))))
        response = session.get(f"{url}/api/v1/labels")

    assert (type(response), response.headers["X-Mark"]) == (requests.Response, "1")
    assert response.json() == json.loads(response.content) == FINE


def test_a_query_is_signed_reported_and_parsed_once(monkeypatch):
    parsed, events, loads = [], [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **_: parsed.append(text) or loads(text))
    respond, seen = in_turn((200, FINE))
    with serving(respond) as url:
        context = Context("task", Deadline(30), emit=events.append)
        api = PrometheusApi(server_at(f"{url}/%7Eops", token="t"), context)
        assert api.metric_names(Span(0, 60), ['{a="+ &é"}']) == {"fine"}

    [query] = [event.input for event in events if isinstance(event, Queried)]
    assert query == """/api/v1/label/__name__/values start=0 end=60 match[]=['{a="+ &é"}']"""
    assert seen[0].path.startswith("/~ops/api/v1/label/")
    assert (seen[0].headers["Authorization"], len(parsed)) == ("Bearer t", 1)


def test_the_library_adds_no_retries():
    respond, seen = in_turn((503, ""))
    with serving(respond) as url, pytest.raises(SourceError, match="answered 503"):
        PrometheusApi(server_at(url), Context("task", Deadline(30))).label_names(Span(0, 60))

    assert len(seen) == 3
