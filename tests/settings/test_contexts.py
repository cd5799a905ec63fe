import subprocess
import sys

import pytest

from opsagent.errors import UsageError
from opsagent.settings.files import context_names
from opsagent.settings.loading import load_settings
from tests.support.stand_ins import serving

CONFIG = """
aliases = { a = "api" }
[loki]
url = "http://top"
token = "top-token"
headers = { X-Key = "top-key" }
scan_budget = "1GB"
[contexts.prod]
timezone = "Asia/Tokyo"
aliases = { b = "billing" }
[contexts.prod.prometheus]
url = "http://prod"
token_env = "OPSAGENT_PROD_TOKEN"
tenant = "shop"
[contexts.staging.loki]
url = "http://staging"
"""


@pytest.fixture(autouse=True)
def _configured(home):
    (home / "config.toml").write_text(CONFIG)
    (home / ".env").write_text("OPSAGENT_PROD_TOKEN=prod-token\nOPSAGENT_LOKI_TENANT=other")


def test_a_context_inherits_no_address_or_credential(monkeypatch):
    monkeypatch.setenv("OPSAGENT_LOKI_URL", "http://environment")
    monkeypatch.setenv("OPSAGENT_LOKI_TOKEN", "environment-token")

    prod, staging = load_settings({}, "prod"), load_settings({}, "Staging").loki

    assert (prod.prometheus.authorization, prod.loki.url) == ("Bearer prod-token", None)
    assert (prod.timezone, prod.aliases) == ("Asia/Tokyo", {"a": "api", "b": "billing"})
    assert (staging.url, staging.tenant, staging.secrets) == ("http://staging", None, [])
    assert staging.scan_budget == 10**9


@pytest.mark.parametrize(
    ("url", "expected"),
    [("http://other", (None, None)), ("http://prod/", ("Bearer prod-token", "shop"))],
)
def test_a_contexts_token_goes_only_to_its_own_address(url, expected):
    source = load_settings({"prometheus": {"url": url}}, "prod").prometheus

    assert (source.url, (source.authorization, source.tenant)) == (url.rstrip("/"), expected)


def test_a_default_context_yields_to_stronger_places(home, monkeypatch):
    (home / "config.toml").write_text('context = "prod"' + CONFIG)
    monkeypatch.setenv("OPSAGENT_PROMETHEUS_TOKEN", "environment-token")
    assert load_settings({}).prometheus.authorization == "Bearer prod-token"

    monkeypatch.setenv("OPSAGENT_PROMETHEUS_URL", "http://environment")
    moved = load_settings({}).prometheus
    assert (moved.authorization, moved.tenant) == ("Bearer environment-token", None)

    monkeypatch.setenv("OPSAGENT_CONTEXT", "staging")
    assert load_settings({}).loki.url == "http://staging"
    assert load_settings({}, "prod").prometheus.url == "http://prod"


def test_an_unknown_context_and_an_unset_variable_are_named(home):
    with pytest.raises(UsageError, match=r"no context 'prd'\. Try: prod"):
        load_settings({}, "prd")
    (home / ".env").unlink()
    with pytest.raises(UsageError, match=r"line 13\) names OPSAGENT_PROD_TOKEN"):
        load_settings({}, "prod")


def test_a_refusal_names_the_contexts_own_setting(home, investigate):
    with serving(lambda request: request.answer(401, "no org id")) as url:
        (home / "config.toml").write_text(CONFIG.replace("http://staging", url))
        run = investigate("why is it slow?", "--context", "staging")

    assert "Set contexts.staging.loki.tenant." in run.err


def test_names_are_listed_without_pydantic_or_errors(home):
    code = "import sys, opsagent.settings.files as f; "
    code += "print(f.context_names(), 'pydantic' in sys.modules)"
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert listed.stdout == "['prod', 'staging'] False\n"

    (home / "config.toml").write_text("[broken")
    assert context_names() == []


def test_with_no_source_the_contexts_are_offered(home, investigate):
    (home / "config.toml").write_text("[contexts.prod]\n[contexts.staging]\n")
    (home / ".env").unlink()

    assert "--context: prod, staging." in investigate("what broke?").err
