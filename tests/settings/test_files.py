import pytest

from opsagent.errors import UsageError
from opsagent.settings.loading import load_settings

CLEAN = {
    "config.toml": '\n[Loki]\n\nURL = "http://a"\nPassword = "pässword"\n',
    ".env": "\nopsagent_loki_url=http://a\n\nnot ours\nexport OPSAGENT_LOKI_PASSWORD=pässword\n",
}


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_any_editors_file_reads_the_same(home, name, encoding, ending):
    (home / name).write_bytes(CLEAN[name].replace("\n", ending).encode(encoding))

    loki = load_settings({}).loki

    assert (loki.url, loki.secrets) == ("http://a", ["pässword"])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (".env", "A=1\n\n\nOPSAGENT_LOKI_TOKN=hush", "line 4 .*mean OPSAGENT_LOKI_TOKEN"),
        (".env", "OPSAGNET_LOKI_TOKEN=hush", "line 1 .*mean OPSAGENT_LOKI_TOKEN"),
        (".env", "OPSAGENT_LOKI_TOKEN:hush", "line 1 .*mean OPSAGENT_LOKI_TOKEN"),
        (".env", 'A=1\nOPSAGENT_LOKI_TOKEN="hush', "line 2 does not set OPSAGENT_LOKI_TOKEN"),
        (".env", "A=é\nOPSAGENT_LOKI_PASSWORD=hushé", "line 2 is not UTF-8"),
        (".env", "\nOPSAGENT_TIMEOUT=hush", r"timeout is wrong.*\.env, line 2"),
        (".env", "OPSAGENT_MASK=hush", r"OPSAGENT_MASK in \.env, line 1"),
        (".env", "OPSAGENT_FILE=hush", "unknown key"),
        ("config.toml", 'file = "hush"', "line 1 has an unknown key"),
        ("config.toml", '[contexts.a.loki]\n\ntokn = "hush"', "line 3 .*Try: token"),
        ("config.toml", "timeout = 1\nTimeout = 2", "sets timeout a second time"),
        ("config.toml", 'loki = "hush"', "loki must be a table"),
        ("config.toml", '\nmodel = "é"', "line 2 is not UTF-8"),
        ("config.toml", '[loki.headers]\n"X-Key: hush" = ""', "must be a header's name"),
        ("config.toml", '[loki]\nkey_file = "a"', "key_file needs a cert_file"),
        ("config.toml", '[loki]\nurl="http://a"\ntoken_file="no"', "Cannot read .*line 3"),
        ("config.toml", '[loki]\nurl="http://a"\ntoken_env="hush"', "names a variable"),
        ("config.toml", '[loki]\nurl="http://a"\ntoken="hush"\ntoken_file="a"', "has both"),
    ],
)
def test_a_mistake_names_its_line_and_not_its_value(home, name, text, message):
    (home / name).write_text(text, "latin-1")

    with pytest.raises(UsageError, match=message) as caught:
        load_settings({})

    assert "hush" not in str(caught.value).replace(str(home), "")


def test_only_near_misses_in_the_environment_are_errors(monkeypatch):
    for name in ("PORT", "SERVICE_HOST", "LOKI_PORT", "LOKI_SERVICE_HOST", "DEBUG", "SERVER_TOKEN"):
        monkeypatch.setenv(f"OPSAGENT_{name}", "1")
    assert load_settings({}).loki.url is None

    monkeypatch.setenv("OPSAGENT_LOKI_ULR", "http://a")
    with pytest.raises(UsageError, match="mean OPSAGENT_LOKI_URL"):
        load_settings({})


def test_paths_start_at_the_file_and_every_secret_is_known(home, monkeypatch):
    (home / "token").write_text("from-file\r\n", "utf-16")
    (home / "config.toml").write_text(
        '[loki]\nurl = "http://a"\ntoken_file = "token"\nproxy = "http://me:p%40ss@proxy"\n'
        'headers = { X-Key = "Bearer in-header" }'
    )
    monkeypatch.chdir(home.parent)
    monkeypatch.setenv("HTTPS_PROXY", "http://me:ambient@proxy")

    settings = load_settings({})

    assert settings.file == home / "config.toml"
    assert {"from-file", "p@ss", "p%40ss", "in-header", "ambient"} <= set(settings.secrets)
    monkeypatch.setenv("OPSAGENT_LOKI_TOKEN", "stronger")
    assert load_settings({}).loki.authorization == "Bearer stronger"
