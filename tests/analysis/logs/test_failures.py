"""Whether a line describes a failure."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.logs.levels import _FAILURE_HINTS, speaks_of_failure

FAILURES = (
    "dial tcp 10.0.0.7:5432: connect: connection refused",
    "upstream timed out while reading",
    "rpc error: code = DeadlineExceeded",
    "Unable to acquire a connection",
    "java.lang.NullPointerException",
    "no instances available for ledger",
    '"GET /cart HTTP/1.1" 503 19',
    "read ECONNRESET",
    "lost connection to the database",
    "timeout 5000ms exceeded",
    "read timeout: 30s elapsed with no reply",
    "upstream payments timeout 5000ms, dropping order",
    "status=500 path=/cart",
    "数据库连接失败",
)


@pytest.mark.parametrize("line", FAILURES)
def test_failures_are_recognised(line):
    assert speaks_of_failure(line)


@pytest.mark.parametrize(
    "line",
    [
        "batch done errors=0",
        '{"error":null,"msg":"done"}',
        "finished without errors",
        "timeout=30 retries=2",
        "http timeout: 30s, retries: 3",
        "calling stock with timeout 5s for order 7",
        '"GET /error HTTP/1.1" 200 19',
        "took 503 ms",
        "imported 500 rows from the feed",
        "batch done: 120 ok, failed 0",
        "check passed, error rate 0.0%",
    ],
)
def test_harmless_lines_are_not_failures(line):
    assert not speaks_of_failure(line)


@given(st.sampled_from(FAILURES), st.text("xyz1", max_size=9))
def test_every_failure_contains_a_hint_for_the_server(line, prefix):
    assert any(hint in f"{prefix} {line}" for hint in _FAILURE_HINTS)
