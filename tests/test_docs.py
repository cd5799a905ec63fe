import re
from collections import Counter

import pytest

from opsagent.agents.registry import load_plugins
from opsagent.settings.connections import ServerSettings
from opsagent.settings.loading import load_settings
from scripts.generate_docs import DOCS, GENERATED
from tests.support.manual import examples

ROOT = DOCS.parent
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


@pytest.mark.parametrize("name", GENERATED)
def test_generated_docs_are_current(name):
    def timeless(text):
        return re.sub(r"<text [^>]*>\d+&#160;queries&#160;in[^<]*", "", text)

    stored = (DOCS / name).read_text("utf-8")

    assert timeless(GENERATED[name]()) == timeless(stored), "Run `make docs`."


def prose_of(page):
    """The page without its code blocks, in which a `#` starts no heading."""
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ (.+)", prose_of(page)):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links_of(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page))


def broken_links(page):
    def works(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    return [link for link in links_of(page) if not works(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `ask` command\n```sh\n# comment\n```\n"
        "[a](#the-ask-command) [b](page.md#comment) [c](gone.md) [d](https://example.com)\n"
    )

    assert broken_links(page) == ["page.md#comment", "gone.md"]


def test_the_readme_links_to_every_page():
    linked = {ROOT / link.partition("#")[0] for link in links_of(README)}

    assert set(PAGES) - linked == {README}


def test_the_example_settings_load(home):
    toml = examples("reference/settings.md", "toml")[0]
    (home / "config.toml").write_text(toml, "utf-8")
    example = (ROOT / ".env.example").read_text("utf-8")
    (home / ".env").write_text(example, "utf-8")

    assert load_settings({}, None, load_plugins().schema()).aliases == {"订单服务": "order-service"}
    for field in ServerSettings.model_fields:
        assert f"OPSAGENT_LOKI_{field.upper()}=" in example
