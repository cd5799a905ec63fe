"""Which host a log line blames."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.logs.templates import without_variables
from opsagent.diagnosis.calls import failed_calls
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.evidence import Evidence, LogPattern
from opsagent.domain.scope import Scope

SERVICES = ["api", "order", "stock-service", "shop/cart", "test/cart"]


def blamed(line, cause="", template=None, service="order"):
    pattern = LogPattern(
        template=template or without_variables(line),
        level="error",
        cause=cause,
        example=line,
        new=True,
        first_seen=0,
        peak_per_minute=9,
    )
    fact = Evidence(
        service=service,
        signal="log-pattern",
        measure="log pattern",
        statement="",
        before=0,
        during=9,
        unit="per_minute",
        abnormal=True,
        query="",
        pattern=pattern,
    )
    known = [fact.model_copy(update={"service": name, "pattern": None}) for name in SERVICES]
    inputs = Inputs(known, CallGraph([]), Scope(start=0, end=1, baseline_start=0, timezone="UTC"))
    return [(call.callee, call.failure) for call in failed_calls([fact], inputs)]


@pytest.mark.parametrize(
    ("line", "name", "kind"),
    [
        ("connection refused to ledger", "ledger", "crash"),
        ("Timeout calling tax-api after 3000 ms", "tax-api", "latency"),
        ("got 503 from stock", "stock-service", "errors"),
        ("ledger returned HTTP 502", "ledger", "errors"),
        (
            "dial tcp ledger.pay.svc.cluster.local:80: connect: connection refused",
            "ledger",
            "crash",
        ),
        ("link failure for jdbc:mysql://orders-db:3306/orders", "orders-db", "errors"),
        ("redis://:[masked]@cache:6379/0 timed out", "cache", "latency"),
        ("Connection refused: sessions/10.0.0.7:6379", "sessions", "crash"),
        ("HTTPConnectionPool(host='geo', port=80): Read timed out.", "geo", "latency"),
        (
            'Get "https://api.example.com/v1": context deadline exceeded',
            "api.example.com",
            "latency",
        ),
        ("connect to pg01:5432: too many connections", "pg01", "connection-pool"),
        ("connect to cart.test.svc:80: no route to host", "test/cart", "network"),
        ('Get "https://vault:8200": x509: certificate has expired', "vault", "certificate"),
        ("request from web-1:5123 timed out calling ledger", "ledger", "latency"),
    ],
)
def test_the_target_of_a_failed_call(line, name, kind):
    assert blamed(line) == [(name, kind)]


@pytest.mark.parametrize(
    "line",
    [
        "invalid coupon for https://partner.example.com/offers",
        "failed to save stock 12",
        "read timed out, client: laptop-7.corp:51234",
        "connection from scanner.example.com:4431 timed out",
        "query timed out, see https://docs.example.com/timeouts",
        "timeout at handler.go:123",
        "connection refused to localhost:8080",
        "connection refused to 10.0.0.7:5432",
        "timeout calling order:8080",
        "timeout calling getUser()",
        "failed to connect to the database",
        "timeout calling $(reboot)",
        "timeout calling cart",
        "timeout waiting for connection from pool jdbc:postgresql://pg:5432/a",
    ],
)
def test_a_line_that_blames_nobody(line):
    assert blamed(line) == []


def test_the_root_exception_names_it():
    cause = "java.net.ConnectException: Connection to pg:5432 refused"

    assert blamed("could not place the order", cause) == [("pg", "crash")]


def test_a_host_that_varies_from_line_to_line_is_no_dependency():
    assert blamed("timeout calling a.example.com", template="timeout calling <*>") == []


def test_a_caller_means_the_namesake_beside_it():
    assert blamed("timeout calling cart", service="shop/web") == [("shop/cart", "latency")]


@given(st.sampled_from(["timeout calling ", "refused: http://", "503 from "]), st.text())
def test_whatever_is_logged_a_name_looks_like_a_host(opening, text):
    for name, _ in blamed(opening + text):
        assert re.fullmatch(r"[a-z][a-z\d_./-]{1,99}", name)
