import subprocess
import sys
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opsagent.util.text import detect_encoding, one_line, printable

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


UTF8 = "utf-8-sig"
LINES = ["2026-02-10T12:00:00Z INFO ok", "\x1b[31mERROR\x1b[0m", "A=1", "Größe", "连接池耗尽 😀"]
DAMAGE = [b"\0", b"\0" * 301, b"\x80", b"\xc3", b"\xe9", b"\xff"]
documents = st.lists(st.sampled_from(LINES), min_size=1, max_size=20).map("\n".join)


@settings(quick, max_examples=1000)
@given(documents, st.lists(st.tuples(st.integers(2, 400), st.sampled_from(DAMAGE)), max_size=3))
def test_utf8_is_recognised_however_it_is_damaged_or_cut(text, damage):
    data = text.encode()
    for at, junk in damage:
        data = data[:at] + junk + data[at:]
    for sample in (data, data[:-1], data[:-2]):
        assert {detect_encoding(sample), detect_encoding(sample, allow_gb18030=True)} == {UTF8}


@quick
@given(documents, st.sampled_from([1, 2, 3, 4, 301, 70_000]), st.booleans())
def test_a_log_that_starts_with_nuls_is_utf8(text, nuls, allow_gb18030):
    data = bytes(nuls) + f"{LINES[0]}\n".encode() * 8 + text.encode()
    assert detect_encoding(data, allow_gb18030=allow_gb18030) == UTF8


@quick
@given(documents, st.sampled_from(["8-sig", "16", "16-le", "16-be", "32", "32-le", "32-be"]))
def test_every_unicode_form_is_read_back(text, form):
    data = (text := f"# Pool\n{text}").encode(f"utf-{form}")
    for allow_gb18030 in (False, True):
        assert data.decode(detect_encoding(data, allow_gb18030=allow_gb18030)) == text


@pytest.mark.parametrize("english_lines", [0, 30, 20_000])
@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
def test_chinese_is_recognised_however_late_it_comes(encoding, english_lines):
    text = "Restart the consumer and wait.\n" * english_lines + "连接池耗尽，请重启服务。"
    data = text.encode(encoding)
    assert data.decode(detect_encoding(data, allow_gb18030=True)) == text
    assert detect_encoding(data) == UTF8


def test_plain_utf8_does_not_import_the_detector():
    code = "import sys, opsagent.util.text as t; t.detect_encoding(b'A=1'); print(*sys.modules)"
    assert "chardet" not in subprocess.check_output([sys.executable, "-c", code], text=True)
