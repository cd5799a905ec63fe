import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.util.text import one_line, printable

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)
texts = st.text(st.characters() | st.sampled_from("\x1b[]\x07\x9b\x9d\\m0;\r\n\u202e\ud800"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("plain [/] 订单 é\u3000👩\u200d💻", "plain [/] 订单 é\u3000👩\u200d💻"),
        ("a\tb\nc", "a\tb\nc"),
        ("a\r\nb\rc\u2028d\u2029e", "a\nb\nc\nd\ne"),
        ("\x1b[1;31mred\x1b[0m", "red"),
        ("a\x9b2Jb", "ab"),
        ("a\x1b]0;title\x07b", "ab"),
        ("\x1b]8;;http://x.test\x1b\\link\x1b]8;;\x1b\\", "link"),
        ("a\x1bPq#0\x1b\\b", "ab"),
        ("a\x1b]0;never ends", "a0;never ends"),
        ("a\x1b(Bb\x1bcc\x1b", "abc"),
        ("a\x00\x08\x7f\x85b", "ab"),
        ("a\u202eb\u2066c\u200bd", "abcd"),
        ("a\ud800b", "ab"),
    ],
    ids=ascii,
)
def test_printable(text, expected):
    assert printable(text) == expected


@pytest.mark.parametrize(
    ("text", "limit", "expected"),
    [
        ("  a\n\tb \x1b[0m c ", None, "a b c"),
        ("abcde", 5, "abcde"),
        ("abcdef", 5, "abcd…"),
        ("abc def", 5, "abc…"),
        ("abc", 1, "…"),
        ("abc", 0, ""),
    ],
)
def test_one_line(text, limit, expected):
    assert one_line(text, limit) == expected


@quick
@given(texts)
def test_printable_leaves_no_control_and_is_idempotent(text):
    clean = printable(text)
    assert all(c in "\t\n" or unicodedata.category(c) not in ("Cc", "Cs") for c in clean)
    assert printable(clean) == clean


@quick
@given(texts, st.integers(0, 20))
def test_one_line_fits(text, limit):
    line = one_line(text, limit)
    assert len(line) <= limit
    assert len(line.splitlines()) <= 1
