import re

import pytest

from opsagent.app.options import RunOptions
from opsagent.app.publishing import destination_of
from opsagent.app.runtime import Runtime
from opsagent.errors import UsageError
from opsagent.settings.connections import DESTINATIONS, JiraSettings
from opsagent.settings.loading import load_settings
from scripts.generate_docs import DOCS

CONFIG = """
[jira]
url = "https://top.example.com"
token = "top-token"
project = "TOP"
[contexts.plain]
[contexts.shared.jira]
project = "shop"
token = "stray-token"
[contexts.own.jira]
url = "https://own.atlassian.net"
"""


def jira_of(context):
    jira = load_settings({}, context).table("jira", JiraSettings)
    return jira.url, jira.authorization, jira.project


def test_credentials_stay_with_their_own_address(home, monkeypatch):
    (home / "config.toml").write_text(CONFIG)
    monkeypatch.setenv("OPSAGENT_JIRA_PROJECT", "ENV")

    assert jira_of("plain") == ("https://top.example.com", "Bearer top-token", "ENV")
    assert jira_of("shared") == ("https://top.example.com", "Bearer top-token", "SHOP")
    assert jira_of("own") == ("https://own.atlassian.net", None, None)


def test_a_stronger_address_gets_none_of_a_default_contexts_credentials(home, monkeypatch):
    (home / "config.toml").write_text(f'context = "own"{CONFIG}token = "own-token"')
    monkeypatch.setenv("OPSAGENT_JIRA_URL", "https://environment.example.com")

    assert jira_of(None)[:2] == ("https://environment.example.com", None)


@pytest.mark.parametrize(
    ("url", "cloud"), [("https://a.atlassian.net", True), ("https://jira.example.com", False)]
)
def test_cloud_is_known_by_its_host(url, cloud):
    assert JiraSettings(url=url).is_cloud is cloud


def test_the_secret_parts_of_an_address_are_masked_and_its_plain_words_are_not(monkeypatch):
    monkeypatch.setenv(
        "OPSAGENT_WEBHOOK_URL", "https://h.example.com/api/orders/T0k3nT0k3n?s=a%2Fb1cdefg"
    )
    mask = Runtime(RunOptions()).mask

    assert mask("GET /api/orders T0k3nT0k3n a/b1cdefg") == "GET /api/orders [masked] [masked]"


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[slack]\nurl = "hooks.example.com/s3cret"', "slack.url is wrong"),
        ('[slack]\ntoken = "s3cret"', "unknown key, 'token'"),
        ("[jira]\nproject = 'A\" OR s3cret'", "a project's key"),
    ],
)
def test_a_wrong_setting_is_named_and_not_repeated(home, table, message):
    (home / "config.toml").write_text(table)

    with pytest.raises(UsageError, match=message) as caught:
        load_settings({})
    assert "s3cret" not in str(caught.value)


def test_the_documented_settings_work(home):
    page = (DOCS / "reference" / "publishing.md").read_text("utf-8")
    (home / "config.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    runtime = Runtime(RunOptions())

    assert [destination_of(runtime, name).where for name in DESTINATIONS] == [
        "Slack at https://hooks.slack.com",
        "Jira at https://example.atlassian.net, project OPS",
        "Webhook at https://example.com",
    ]
