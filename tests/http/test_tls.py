"""Against a real Prometheus with a private CA, mTLS, basic authentication and a path prefix."""

import json
from urllib.parse import urlsplit

import pytest
import trustme

from opsagent.errors import SourceError, UsageError
from tests.http.helpers import ask, in_turn, server_at
from tests.support import servers
from tests.support.proxy import tunnelling
from tests.support.stand_ins import serving

PASSWORD, BCRYPT = "open-sesame", "$2b$04$cA0NLE4JTbpGInD7t38KneBgFWr9I1Ar3MclR6xMksxVibMU.NLl."
QUERY = "/api/v1/query"


@pytest.fixture(scope="module")
def tls_settings(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("server", "client"):
        issued = authority.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    tls = {"cert_file": "server.pem", "key_file": "server.key", "client_ca_file": "ca.pem"}
    tls["client_auth_type"] = "RequireAndVerifyClientCert"
    web = {"tls_server_config": tls, "basic_auth_users": {"me": BCRYPT}}
    (folder / "web.yml").write_text(json.dumps(web))
    (folder / "prometheus.yml").write_text("{}")
    address = f"127.0.0.1:{servers.free_port()}"
    command = [servers.required("prometheus"), "--config.file=prometheus.yml"]
    command += ["--storage.tsdb.path=data", "--web.config.file=web.yml"]
    command += [f"--web.listen-address={address}", "--web.route-prefix=/prom"]
    settings = {"url": f"https://{address}/prom", "username": "me", "password": PASSWORD}
    files = {"ca_file": "ca.pem", "cert_file": "client.pem", "key_file": "client.key"}
    settings |= {key: folder / name for key, name in files.items()}

    def relay_readiness(request):
        # `running` polls over plain HTTP.
        try:
            ask(server_at(**settings))
        except SourceError:
            request.answer(503, "")
        else:
            request.answer(200, "")

    with serving(relay_readiness) as ready, servers.running(command, ready, folder):
        yield settings


def test_everything_at_once_and_by_post(tls_settings):
    server = server_at(**tls_settings)
    assert ask(server, QUERY, query="1+1")["result"][1] == "2"
    server.quirks.refused_url_length = 0
    assert ask(server, QUERY, query="1+2")["result"][1] == "3"


def test_the_command_connects_with_the_files_settings(tls_settings, home, investigate):
    lines = [f"{key} = '{value}'" for key, value in tls_settings.items()]
    (home / "config.toml").write_text("\n".join(["[contexts.prod.prometheus]", *lines]))

    run = investigate("why is it slow?", "--context", "prod").report

    assert (run["degraded"], run["tasks"][0]["status"]) == (False, "ok")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ca_file": None}, "not trusted.*CA_FILE"),
        ({"cert_file": None, "key_file": None}, "client certificate.*CERT_FILE"),
        ({"password": "wrong"}, "401"),
    ],
)
def test_what_is_missing_is_named(tls_settings, change, message):
    with pytest.raises(SourceError, match=message):
        ask(server_at(**tls_settings | change))


@pytest.mark.parametrize(
    ("key", "name", "message"),
    [
        ("ca_file", "none.pem", "No such file"),
        ("ca_file", "web.yml", "no PEM certificate"),
        ("key_file", "server.key", "its own private key"),
    ],
)
def test_a_wrong_file_is_a_usage_error(tls_settings, key, name, message):
    with pytest.raises(UsageError, match=f"{message}.*{key}"):
        server_at(**tls_settings | {key: tls_settings[key].with_name(name)})


def test_an_upgrade_to_https_is_followed(tls_settings):
    respond, _ = in_turn((301, "", {"Location": f"{tls_settings['url']}{QUERY}?query=5"}))
    with serving(respond) as url:
        assert ask(server_at(**tls_settings | {"url": url}))["result"][1] == "5"


def test_through_a_proxy(tls_settings):
    target = urlsplit(tls_settings["url"])
    with tunnelling(target.port, "me:p@ss") as (proxy, tunnels):
        server = server_at(**tls_settings, proxy=f"http://me:p%40ss@{proxy}")
        assert ask(server, QUERY, query="7")["result"][1] == "7"
        with pytest.raises(SourceError, match=r"through the proxy.*407.*_PROXY"):
            ask(server_at(**tls_settings, proxy=f"http://{proxy}"))

    assert tunnels == [target.netloc]
