import re

import pytest

from opsagent.agents.registry import load_plugins
from opsagent.settings.connections import ServerSettings
from opsagent.settings.loading import load_settings
from scripts.generate_docs import DOCS, GENERATED

ROOT = DOCS.parent


@pytest.mark.parametrize("name", GENERATED)
def test_generated_docs_are_current(name):
    def timeless(text):
        return re.sub(r"<text [^>]*>\d+&#160;queries&#160;in[^<]*", "", text)

    stored = (DOCS / name).read_text("utf-8")

    assert timeless(GENERATED[name]()) == timeless(stored), "Run `make docs`."


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *DOCS.glob("*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    ]

    assert len(links) > 10
    assert [link for link in links if not link.exists()] == []


def test_the_example_settings_load(home):
    toml = re.search(r"```toml\n(.*?)```", (DOCS / "settings.md").read_text("utf-8"), re.DOTALL)[1]
    (home / "config.toml").write_text(toml, "utf-8")
    example = (ROOT / ".env.example").read_text("utf-8")
    (home / ".env").write_text(example, "utf-8")

    assert load_settings({}, None, load_plugins().schema()).aliases == {"订单服务": "order-service"}
    for field in ServerSettings.model_fields:
        assert f"OPSAGENT_LOKI_{field.upper()}=" in example
