"""Links each piece of evidence to Grafana's Explore."""

import json
import math
import re
from urllib.parse import urlencode, urlsplit

import promql_parser

from opsagent.domain.evidence import Evidence
from opsagent.domain.scope import Scope
from opsagent.settings.connections import ServerSettings
from opsagent.settings.schema import GrafanaSettings, Settings
from opsagent.util.text import MASK
from opsagent.util.units import MINUTE

# Loki's counts are always cited in this form. It is tried first, as it can parse as PromQL too.
_LOGQL = re.compile(r"sum by \([^)]*\) \(count_over_time\(\{.* \[\d+s\]\)\)", re.DOTALL)
_TRACE_SERVER = re.compile(r"(Tempo|Jaeger) at (http\S+?)[:,]?\s")
# In any other pane, Explore drops a query that names only the type of its data source.
_MIXED = "-- Mixed --"
_LEAD_SECONDS = 5 * MINUTE  # so that what came before an early change shows too


_Query = dict[str, object]


def explore_link(fact: Evidence, scope: Scope, settings: Settings) -> str | None:
    """Return the Explore link of a fact, or None if no data source could run its query."""
    if not (source_query := _source_query(fact)):
        return None
    kind, query = source_query
    grafana = settings.table("grafana", GrafanaSettings)
    uid = getattr(grafana, f"{kind}_uid") or _proxied_uid(kind, grafana, settings)
    # Grafana documents only links with a UID. Without one, it opens a default source.
    source = {"type": kind, "uid": uid} if uid else {"type": kind}
    start = min(
        scope.baseline_start,
        fact.curve.start if fact.curve else math.inf,
        fact.onset - _LEAD_SECONDS if fact.onset else math.inf,
    )
    pane = {
        "datasource": uid or _MIXED,
        "queries": [{"refId": "A", "datasource": source, **query}],
        "range": {"from": str(math.floor(start * 1000)), "to": str(math.ceil(scope.end * 1000))},
    }
    panes = json.dumps({"a": pane}, separators=(",", ":"))
    org = {"orgId": grafana.org_id} if grafana.org_id else {}
    params = urlencode({"schemaVersion": 1, **org, "panes": panes}, safe=":,")
    return f"{_without_login(grafana.public_url or grafana.url or '')}/explore?{params}"


def _source_query(fact: Evidence) -> tuple[str, _Query] | None:
    """Return the type of data source and its query, judging by the query's text alone.

    The text is all that a recording keeps.
    """
    text = fact.query
    if _TRACE_SERVER.match(text):
        # The text names every server that was read, and then the search that found the example.
        name, _ = max(_TRACE_SERVER.findall(text), key=lambda pair: f"such as {pair[1]}/" in text)
        kind = name.lower()
        extra: _Query = {"queryType": "traceql"} if kind == "tempo" else {}
        return (kind, {**extra, "query": fact.trace_ids[0]}) if fact.trace_ids else None
    if MASK.removesuffix("]") in text:  # it would match nothing
        return None
    if _LOGQL.fullmatch(text) and fact.agent != "metric-agent":
        return "loki", {"expr": text, "queryType": "range", "editorMode": "code"}
    if _is_promql(text):
        return "prometheus", {"expr": text, "range": True, "instant": False, "editorMode": "code"}
    return None


def _is_promql(text: str) -> bool:
    try:
        promql_parser.parse(text)
    except ValueError:
        return False
    # A bare word parses too, and is more likely the name of a plugin's source.
    return "{" in text or "(" in text


def _proxied_uid(kind: str, grafana: GrafanaSettings, settings: Settings) -> str | None:
    """Return the UID in the address of a source that is read through this Grafana."""
    server = settings.tables.get(kind) or getattr(settings, kind, None)
    address = server.address if isinstance(server, ServerSettings) else ""
    roots = "|".join(re.escape(_without_login(u)) for u in (grafana.url, grafana.public_url) if u)
    found = re.match(rf"(?:{roots})/api/datasources/proxy/uid/([\w-]+)", address)
    return found[1] if found else None


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
