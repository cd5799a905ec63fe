import pytest

from opsagent.errors import UsageError
from opsagent.settings.loading import load_settings


def test_flag_beats_environment_beats_dotenv_beats_toml(home, monkeypatch):
    def url(flags):
        settings = load_settings(flags)
        assert settings.loki.tenant == "team"
        return settings.loki.url

    (home / "config.toml").write_text('[loki]\nurl = "http://toml"\ntenant = "team"')
    assert url({}) == "http://toml"
    (home / ".env").write_text("OTHER=1\nOPSAGENT_LOKI_URL=http://dotenv\nOPSAGENT_LOKI_TENANT=")
    assert url({}) == "http://dotenv"
    monkeypatch.setenv("OPSAGENT_LOKI_URL", "http://environment")
    assert url({}) == "http://environment"
    assert url({"loki": {"url": "http://flag/"}}) == "http://flag"


def test_dotenv_can_move_the_home(home, monkeypatch):
    monkeypatch.delenv("OPSAGENT_HOME")
    (home / "elsewhere").mkdir()
    (home / "elsewhere" / "config.toml").write_text("timeout = 5")
    (home / ".env").write_text("OPSAGENT_HOME=elsewhere")

    assert load_settings({}).timeout == 5


@pytest.mark.parametrize("password", ["0123", "true", '{"a": 1}', "p@ss:w/rd"])
def test_a_password_is_taken_as_written(monkeypatch, password):
    monkeypatch.setenv("OPSAGENT_LOKI_USERNAME", "1234")
    monkeypatch.setenv("OPSAGENT_LOKI_PASSWORD", password)

    assert load_settings({}).loki.login == ("1234", password)


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ("timeout = ", "is not valid TOML"),
        ("timeout = -1", "timeout is wrong: should be greater than 0"),
        ("[promethus]", "unknown key, 'promethus'. Try: prometheus."),
        ('[loki]\nurl = "loki:3100"', "loki.url is wrong: must be an address"),
        ('[loki]\ntoken = "two\\nlines"', "loki.token is wrong: must be one line"),
        ('[loki]\nservice_label = "a}"', "OPSAGENT_LOKI_SERVICE_LABEL"),
    ],
)
def test_a_wrong_setting_names_its_place(home, toml, message):
    (home / "config.toml").write_text(toml)

    with pytest.raises(UsageError) as caught:
        load_settings({})

    assert message in str(caught.value)
    assert "config.toml" in str(caught.value)
    assert "lines" not in str(caught.value).replace(str(home), "")


def test_another_programs_openai_variables_matter_only_with_a_model(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "localhost:8080")

    assert load_settings({}).model is None
    with pytest.raises(UsageError, match="Check OPENAI_BASE_URL"):
        load_settings({"model": "m"})


def test_a_tenant_header_is_the_tenant():
    headers = {"X-Scope-OrgID": "shop|jobs", "X-Team": "payments"}

    loki = load_settings({"loki": {"url": "http://a", "headers": headers}}).loki

    assert (loki.tenants, list(loki.headers)) == (("shop", "jobs"), ["X-Team"])
    assert "shop|jobs" not in loki.secrets


def test_a_list_of_no_tenants_is_refused():
    with pytest.raises(UsageError, match="must name a tenant"):
        load_settings({"loki": {"url": "http://a", "tenant": "|"}})


def test_a_token_may_come_with_its_scheme():
    loki = load_settings({"loki": {"url": "http://a", "token": "Bearer hush"}}).loki

    assert loki.authorization == "Bearer hush"
