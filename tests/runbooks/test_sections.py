from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.service_names import search_terms
from opsagent.masking import Masker
from opsagent.runbooks.documents import split_sections


def outline(text, name="a.md"):
    return [(section.line, " > ".join(section.headings)) for section in split_sections(text, name)]


def test_terms_are_folded_words_and_pairs_of_chinese_characters():
    assert search_terms('Café ＤＮＳ连接池, 库 "a_b*') == [
        "cafe",
        "dns",
        "连接",
        "接池",
        "库",
        "a",
        "b",
    ]


@given(st.text())
def test_a_term_is_never_syntax(text):
    assert all(term.isalnum() for term in search_terms(text))


def test_both_kinds_of_heading_nest():
    text = "Orders\n======\nx\n\nPool\n----\ny\n### Fix ##\nz\n## C#\nw\n\ntwo\nlines\n---\n"
    assert outline(text) == [
        (1, "Orders"),
        (5, "Orders > Pool"),
        (8, "Orders > Pool > Fix"),
        (10, "Orders > C#"),
    ]


def test_code_has_no_headings():
    text = "# A\n````\n```\n# no\n````\n1. ```sh\n   # no\n   ```\n~~~\nno\n---\n~~~\n## B\nx"
    assert outline(text) == [(1, "A"), (13, "A > B")]


def test_front_matter_gives_a_title_and_labels_and_is_not_quoted():
    text = "---\ntitle: 'Pool'\ntags:\n  - hikari\n---\n## Signs\nx\n## Fix\ny"
    assert outline(text) == [(6, "Pool"), (6, "Pool > Signs"), (8, "Pool > Fix")]
    first = split_sections(text, "a.md")[0]
    assert "hikari" in first.labels
    assert first.quote == "## Signs\nx\n## Fix\ny"


def test_plain_text_is_named_by_its_file_and_keeps_its_comments():
    (section,) = split_sections("Run:\n# as root\n  reboot", "ops/frozen-host.txt")
    assert (section.headings, section.quote) == (("frozen-host",), "Run:\n# as root\n  reboot")


def test_a_long_section_is_cut_between_paragraphs_and_says_where_it_goes_on():
    lines = ["# A", *(line for n in range(60) for line in (f"step {n} " + "x" * 90, ""))]
    first, second, *_ = sections = split_sections("\n".join(lines), "a.md")
    assert first.quote.endswith(f"[It goes on at line {second.line}.]")
    assert second.quote.startswith(lines[second.line - 1])
    assert "\n".join(section.body for section in sections) == "\n".join(lines)


def test_a_masked_key_does_not_shift_later_lines():
    key = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n-----END PRIVATE KEY-----"
    first, second = split_sections(f"# A\n{key}\n# B\nx", "a.md", Masker())[1:]
    assert "MIIE" not in first.quote
    assert second.line == 5


@given(st.lists(st.sampled_from(["# a", "## b", "===", "---", "```", "", "c: d", "- e", "#", " "])))
def test_no_line_of_text_is_lost(lines):
    bodies = "\n".join(
        section.body for section in split_sections("\n".join(["x", *lines, "end"]), "a.md")
    )
    assert bodies.count("- e") == lines.count("- e")
    assert bodies.endswith("end")
