"""The makers' real libraries, with made-up credentials, against stand-ins on loopback."""

import gzip
import hashlib
import hmac
import json
import os
import socket
import ssl
import subprocess
import sys
import time
from base64 import urlsafe_b64decode
from contextlib import contextmanager
from datetime import UTC, datetime
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest
import requests
import trustme

from opsagent.domain.events import Context
from opsagent.errors import OutOfTimeError, SourceError, UsageError
from opsagent.http.client import HttpClient
from opsagent.settings.connections import PrometheusSettings
from opsagent.settings.loading import load_settings
from opsagent.util.concurrency import Deadline, side_by_side
from tests.http.helpers import FINE, ask, in_turn
from tests.support.scenes import Scenes
from tests.support.stand_ins import serving

# Plain words, so that masking cannot recognise them by their look.
KEY_ID, SECRET, SESSION = "madeupkeyid", "made/up+secret", "made/up+session="
ODD_QUERY = 'sum by (a) (x{b=~"5..|c+d *~\'%20&e=f;/订单"}) \n+ 1'


@pytest.fixture(autouse=True)
def _no_real_cloud(home, monkeypatch):
    """Hide the developer's credentials, switch off metadata look-ups, and stay on loopback."""
    for name in os.environ:
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_", "GCLOUD_", "CLOUDSDK_")):
            monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE", "CLOUDSDK_CONFIG"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("BOTO_CONFIG", str(home / "boto.cfg"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "EnvironmentCredential")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    # The library reads that variable only once, and another test may have imported it.
    monkeypatch.setattr("google.auth.compute_engine._metadata._NO_GCE_CHECK", True)
    monkeypatch.setenv("no_proxy", "*")
    resolve, elsewhere = socket.getaddrinfo, []

    def only_loopback(host, *args, **options):
        if host != "127.0.0.1":
            elsewhere.append(host)
            raise socket.gaierror
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    yield
    assert not elsewhere


def client(url, auth, **settings):
    return HttpClient("Prometheus", PrometheusSettings(url=url, auth=auth, **settings), str)


def body_of(request):
    return request.rfile.read(int(request.headers.get("Content-Length", 0)))


def is_signed(request, body, region="eu-west-1", secret=SECRET):
    """Verify SigV4 from the bytes that arrived, without botocore."""
    fields = request.headers["Authorization"].removeprefix("AWS4-HMAC-SHA256 ").split(", ")
    given = dict(field.split("=", 1) for field in fields)
    url, moment = urlsplit(request.path), request.headers["X-Amz-Date"]
    pairs = (pair.split("=", 1) for pair in url.query.split("&") if pair)
    query = sorted([quote(unquote(part), safe="") for part in pair] for pair in pairs)
    names = given["SignedHeaders"].split(";")
    canonical = [
        *(request.command, quote(url.path), "&".join(map("=".join, query))),
        "".join(f"{name}:{request.headers[name]}\n" for name in names),
        *(given["SignedHeaders"], hashlib.sha256(body).hexdigest()),
    ]
    scope, key = [moment[:8], region, "aps", "aws4_request"], f"AWS4{secret}".encode()
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    for part in (*scope, "\n".join(["AWS4-HMAC-SHA256", moment, "/".join(scope), digest])):
        key = hmac.digest(key, part.encode(), "sha256")
    required = {"host", *(n.lower() for n in request.headers if n.lower().startswith("x-amz-"))}
    return given["Signature"] == key.hex() and required <= set(names)


@pytest.fixture
def aws_keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", SESSION)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("prefix", ["/workspaces/ws-1", "/a%20b", "/moved"])
def test_the_signature_holds_for_odd_queries_bodies_and_redirects(aws_keys, method, prefix):
    def respond(request):
        body = body_of(request)
        if not is_signed(request, body):
            return request.answer(403, "wrong signature")
        if request.path.startswith("/moved"):
            return request.answer(307, "", Location=request.path.removeprefix("/moved"))
        if request.command != method:
            return request.answer(414, "")
        return request.answer(
            200, FINE | {"data": parse_qs(body.decode() or urlsplit(request.path).query)}
        )

    params = {"query": [ODD_QUERY], "match[]": ["z", "a b"]}
    with serving(respond) as url:
        server = client(url + prefix, "aws", headers={"X-Amz-Meta": "a team"})
        assert ask(server, "/api/v1/query_range", **params) == params


@pytest.mark.parametrize(
    ("host", "settings", "region"),
    [
        ("aps-workspaces.us-east-2.amazonaws.com", {}, "us-east-2"),
        ("vpce-1.aps-workspaces.ap-south-1.vpce.amazonaws.com", {}, "ap-south-1"),
        ("aps-workspaces.us-east-2.amazonaws.com", {"aws_region": "sa-east-1"}, "sa-east-1"),
        ("metrics.example.com", {}, "eu-west-1"),
    ],
)
def test_the_region_comes_from_the_setting_the_address_or_aws(aws_keys, host, settings, region):
    unsent = requests.Request("GET", f"https://{host}/api/v1/labels").prepare()

    client(f"https://{host}", "aws", **settings).cloud.authorize(unsent, Deadline(30))

    assert f"/{region}/aps/" in unsent.headers["Authorization"]


def test_a_named_profile_overrides_the_keys_in_the_environment(aws_keys, home):
    (home / ".aws").mkdir()
    profile = "[prod]\naws_access_key_id = another\naws_secret_access_key = another secret\n"
    (home / ".aws/credentials").write_text(profile)
    respond, seen = in_turn((200, FINE))
    with serving(respond) as url:
        ask(client(url, "aws", aws_profile="prod"))

    assert is_signed(seen[0], b"", secret="another secret")


def test_an_unknown_region_names_the_setting():
    with pytest.raises(SourceError, match="Set OPSAGENT_PROMETHEUS_AWS_REGION"):
        ask(client("http://127.0.0.1:1", "aws"))


class Issuer:
    """A token endpoint that speaks for all three clouds. Each token has a new number."""

    def __init__(self):
        self.lifetime, self.forms, self.fault = 3600, [], None

    def respond(self, request):
        self.forms.append(parse_qs(body_of(request).decode()))
        if self.fault:
            return self.fault(request)
        token = f"madeuptoken{len(self.forms)}"
        expiry = datetime.fromtimestamp(time.time() + self.lifetime, UTC).isoformat()
        aws = {
            "AccessKeyId": KEY_ID,
            "SecretAccessKey": SECRET,
            "Token": token,
            "Expiration": expiry,
        }
        oauth = {"access_token": token, "expires_in": self.lifetime, "token_type": "Bearer"}
        return request.answer(200, aws | oauth, **{"Content-Type": "application/json"})


@contextmanager
def signed_in(cloud, home, monkeypatch):
    issuer, authority, tls = Issuer(), trustme.CA(), None
    if cloud == "azure":  # its library insists on TLS
        authority.issue_cert("127.0.0.1").configure_cert(
            tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        )
        authority.cert_pem.write_to_path(home / "ca.pem")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(home / "ca.pem"))
    with serving(issuer.respond, tls) as url:
        file = home / "made-up"
        if cloud == "google":
            from cryptography.hazmat.primitives import serialization as formats
            from cryptography.hazmat.primitives.asymmetric import rsa

            key = rsa.generate_private_key(65537, 2048).private_bytes(
                formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()
            )
            account = {
                "type": "service_account",
                "client_email": "a@example.com",
                "project_id": "p",
            }
            file.write_text(json.dumps(account | {"private_key": key.decode(), "token_uri": url}))
        else:
            file.write_text("a made-up assertion")
        variables = {
            "aws": {"AWS_CONTAINER_CREDENTIALS_FULL_URI": url, "AWS_REGION": "eu-west-1"},
            "google": {"GOOGLE_APPLICATION_CREDENTIALS": str(file)},
            "azure": {
                "AZURE_TOKEN_CREDENTIALS": "WorkloadIdentityCredential",
                "AZURE_AUTHORITY_HOST": url,
                "AZURE_FEDERATED_TOKEN_FILE": str(file),
                "AZURE_TENANT_ID": "tenant",
                "AZURE_CLIENT_ID": "client",
            },
        }
        for name, value in variables[cloud].items():
            monkeypatch.setenv(name, value)
        yield issuer


@pytest.fixture(params=["aws", "azure", "google"])
def cloud(request):
    return request.param


@pytest.fixture
def issuer(cloud, home, monkeypatch):
    with signed_in(cloud, home, monkeypatch) as found:
        yield found


def token_in(request):
    return request.headers["X-Amz-Security-Token"] or request.headers["Authorization"].split()[1]


def test_one_token_serves_all_queries_and_tenants(cloud, issuer):
    respond, seen = in_turn((200, FINE))
    with serving(respond) as url:
        server = client(url, cloud)
        assert not issuer.forms
        side_by_side(lambda tenant: ask(server.for_tenant(tenant)), "abcdefgh", 4)

    assert [token_in(request) for request in seen] == ["madeuptoken1"] * 8
    [form] = issuer.forms
    if cloud == "azure":
        assert form["scope"] == ["https://prometheus.monitor.azure.com/.default"]
    elif cloud == "google":
        claims = json.loads(urlsafe_b64decode(form["assertion"][0].split(".")[1] + "=="))
        assert claims["scope"] == "https://www.googleapis.com/auth/monitoring.read"


def test_a_token_is_renewed_before_it_expires(cloud, issuer, monkeypatch):
    respond, seen = in_turn((200, FINE))
    issuer.lifetime = 100
    with serving(respond) as url:
        ask(server := client(url, cloud))
        issuer.lifetime = 3600
        # Azure's library asks at most every 30 seconds.
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + 45)
        ask(server)
        ask(server)

    first, second, third = map(token_in, seen)
    assert first != second == third


def test_credentials_do_not_follow_a_redirect_to_another_server(cloud, issuer):
    elsewhere, seen = in_turn((200, FINE))
    with serving(elsewhere) as other:
        respond, _ = in_turn((307, "", {"Location": f"{other}/madeuptoken1"}))
        with serving(respond) as url, pytest.raises(SourceError, match="redirects to") as raised:
            ask(client(url, cloud))

    assert not seen
    assert "madeuptoken" not in str(raised.value)


def test_missing_credentials_say_how_to_sign_in(cloud):
    respond, seen = in_turn((200, FINE))
    with serving(respond) as url, pytest.raises(SourceError) as raised:
        ask(client(url, cloud, aws_region="eu-west-1"))

    assert raised.value.problem.lower().startswith(f"cannot get {cloud} credentials for prometheus")
    assert "login`" in raised.value.fix
    assert not seen


def test_a_refused_sign_in_is_not_repeated_for_each_query(cloud, issuer, monkeypatch):
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    issuer.fault = lambda request: request.answer(400, {"error": "invalid_grant"})
    server, tries = client("http://127.0.0.1:1", cloud), []
    for _ in range(3):
        with pytest.raises(SourceError, match="Cannot get"):
            ask(server)
        tries.append(len(issuer.forms))

    assert tries[0] == tries[2] > 0


def test_a_sign_in_that_hangs_ends_at_the_deadline(home, monkeypatch):
    with signed_in("google", home, monkeypatch) as issuer:
        issuer.fault = lambda request: request.hang()
        with pytest.raises(OutOfTimeError):
            ask(client("http://127.0.0.1:1", "google"), context=Context("task", Deadline(1)))


def test_a_missing_extra_is_named(cloud, monkeypatch):
    monkeypatch.setattr("opsagent.errors.find_spec", lambda name: None)

    with pytest.raises(UsageError, match=f"AUTH is {cloud}, which needs the extra.*Install it"):
        client("https://example.com", cloud)


def test_no_library_is_loaded_unless_auth_is_set(aws_keys):
    respond, seen = in_turn((200, FINE))
    script = (
        "import sys; from typer.testing import CliRunner; from opsagent.cli.main import app;"
        "CliRunner().invoke(app, ['services', '--prometheus', sys.argv[1]]);"
        "print(*sys.modules.keys() & {'botocore', 'azure.identity', 'google.auth'})"
    )
    with serving(respond) as url:
        loaded = subprocess.check_output([sys.executable, "-c", script, url], text=True)

    assert not loaded.strip()
    assert {request.headers["Authorization"] for request in seen} == {None}


SCENES = Scenes()


@SCENES.add()
def failing(out, step):
    out.counter("http_requests_total", {"job": "api", "code": "200"}, 10)
    out.counter("http_requests_total", {"job": "api", "code": "500"}, step(0, 5))
    out.gauge("process_resident_memory_bytes", {"job": "api"}, 1e8)


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("cloud"), "prometheus") as url:
        yield url


def test_an_investigation_signs_in_and_keeps_no_credentials(
    cloud, issuer, prometheus, investigate, home, monkeypatch
):
    def gateway(request):
        if token_in(request) != "madeuptoken1" or (cloud == "aws" and not is_signed(request, b"")):
            return request.answer(401, "")
        if "process_resident" in request.path:
            return request.answer(403, {"message": f"{token_in(request)} was not expected"})
        answer = requests.get(prometheus + request.path, timeout=60)
        return request.answer(answer.status_code, answer.text)

    monkeypatch.setenv("OPSAGENT_PROMETHEUS_AUTH", cloud)
    with serving(gateway) as url:
        flags = ("--at", SCENES.onset("failing"), "--audit", "audit.jsonl", "--record", "recorded")
        run = investigate("what broke?", "--prometheus", url, *flags)

    assert run.cause[0] == "api"
    assert "[masked] was not expected" in run.gaps
    assert "_TOKEN" not in run.gaps
    files = [file for file in home.rglob("*") if file.is_file()]
    kept = [gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files]
    assert b"madeuptoken" not in b"".join([*kept, run.out.encode(), run.err.encode()])


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ('url = "https://a.example"\nauth = "amazon"', "'aws', 'azure' or 'google'"),
        ('url = "http://a.example"\nauth = "google"', "https://"),
        ('url = "https://a.example"\nauth = "aws"\ntoken = "abcdefgh"', "cannot be combined"),
    ],
)
def test_an_unusable_auth_setting_is_refused(home, table, problem):
    (home / "config.toml").write_text(f"[prometheus]\n{table}")

    with pytest.raises(UsageError, match=problem):
        load_settings({})


def test_auth_stays_with_the_address_that_it_was_set_for(home):
    (home / "config.toml").write_text(
        '[prometheus]\nurl = "https://a.example"\nauth = "google"\n'
        '[contexts.other.prometheus]\nurl = "https://b.example"'
    )

    assert load_settings({"prometheus": {"url": "https://a.example/"}}).prometheus.auth == "google"
    assert load_settings({"prometheus": {"url": "https://b.example"}}).prometheus.auth is None
    assert load_settings({}, "other").prometheus.auth is None
