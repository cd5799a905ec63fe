import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.analysis.logs.levels import RULES, Level, find_marker, is_kind
from opsagent.domain.logs import LineKind
from tests.support.log_examples import LINES

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)

PIECES = [
    *("ERROR", "FATAL", "WARN", "INFO", "DEBUG", "[error]", "[info]", "\twarn\t", "fail:"),
    *("level=error", "level=info", '"level":"fatal"', '{"level":"info"', '"level":50', "E1224 1"),
    *("10:00:00", "\x1b[31m", "java.io.IOException:", "panic: ", " ", " ", " ", "\n", '"', "x"),
]
mixed_lines = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@pytest.mark.parametrize(
    ("text", "level", "is_error", "is_trouble"), LINES, ids=[line[0][:60] for line in LINES]
)
def test_example(text, level, is_error, is_trouble):
    assert find_marker(text).level is level
    assert is_kind(text, LineKind.ERROR) is is_error
    assert is_kind(text, LineKind.TROUBLE) is is_trouble
    assert is_kind(text, LineKind.ALL)


def test_an_empty_line_has_no_level():
    assert find_marker("").level is Level.UNKNOWN


@pytest.mark.parametrize("kind", RULES)
def test_rules_keep_to_what_re2_shares_with_python(kind):
    for expression in (RULES[kind].pattern, *RULES[kind].unless):
        assert not re.search(r"\(\?<?[=!>]|\\[1-9sSZ]|[*+?}]\+|`", expression)
        assert not re.search(r"\{\d*,\d\d", expression), "Go unrolls a counted repeat"


@quick
@given(mixed_lines, st.sampled_from(list(RULES)))
def test_is_kind_does_what_a_server_does_with_the_rule(text, kind):
    rule = RULES[kind]
    assert is_kind(text, kind) is bool(
        any(hint in text for hint in rule.hints)
        and re.search(rule.pattern, text, re.ASCII)
        and not any(re.search(unless, text, re.ASCII) for unless in rule.unless)
    )


@quick
@given(mixed_lines)
def test_every_error_is_trouble(text):
    assert is_kind(text, LineKind.TROUBLE) or not is_kind(text, LineKind.ERROR)
