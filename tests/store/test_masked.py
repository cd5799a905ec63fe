"""What was stored under fewer rules is masked when it is read, and the store stays as it is."""

import json
from contextlib import contextmanager
from urllib.parse import quote_plus

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.demo.menu import MENU
from opsagent.domain.report import Report
from opsagent.masking import Masker
from opsagent.render.shared import as_json
from opsagent.store.masked import masked_json
from opsagent.util.text import MASK
from tests.support import destinations
from tests.support.scripted_model import message
from tests.support.served import served
from tests.support.simulated import Setting

SECRET = "swordfish"
LINE = f"login failed pass={SECRET} retry"


@contextmanager
def nothing_masked():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Masker, "__call__", lambda self, text: text)
        yield


@pytest.fixture
def old(trouble, history):
    """The id of a report that holds the secret in its question, evidence and resolution."""
    with nothing_masked():
        id_ = trouble(0, log=LINE, about=f"what broke? pass={SECRET}").report["id"]
        history("resolve", id_, "--fix", f"set pass={SECRET}")
    return id_


def assert_masked(text):
    assert SECRET not in text
    assert "masked" in text


@pytest.mark.parametrize("view", ["terminal", "markdown", "html", "json"])
def test_shown(old, history, store, view):
    before = store.read_bytes()

    assert_masked(history("show", old, "-v", "--format", view).out)
    assert_masked(history("list", "--format", "json").out)
    assert SECRET in history("export", old).out
    assert store.read_bytes() == before


def test_served(old, telemetry):
    with served(*telemetry.service("api").flags()[:2]) as server:
        for route in ("/api/ops/reports", f"/reports/{old}.html", f"/reports/{old}.json"):
            assert_masked(server.get(route).text)
        assert SECRET not in server.get("/").text


def test_cited_and_searched(old, trouble, ask_it):
    assert_masked(json.dumps(trouble(1).report["similar"]))
    assert_masked(ask_it(f"what was {old}?").out)
    assert_masked(ask_it("has login failed before?").out)


def test_published_masked_and_not_again(old, monkeypatch):
    def publish(*flags):
        return CliRunner().invoke(app, ["publish", old, "--to", "webhook", "--yes", *flags])

    with destinations.webhook() as webhook:
        for name, value in webhook.environment.items():
            monkeypatch.setenv(name, value)
        with nothing_masked():
            publish()
        assert "Already published" in publish().stderr
        assert_masked(publish("--dry-run").stdout)
        publish("--again")
        assert_masked(str(webhook.received[1]))


def test_a_conversation_is_masked_for_people_and_models(telemetry, ask_it, request):
    telemetry.service("api", error_ratio=0.2).log("api", "INFO ok", 2)
    flags = (*telemetry.log("api", f"ERROR {LINE}", 20, since=0).flags(), "--conversation", "c")
    with nothing_masked():
        assert SECRET in ask_it(f"why is api failing? pass={SECRET}", *flags).out

    assert_masked(ask_it("show me the evidence", *flags).out)
    assert_masked(ask_it("get me a human", *flags).out)
    sent = []
    request.getfixturevalue("model").always(lambda asked: sent.append(asked.text) or message("{}"))
    ask_it("how sure are you?", *flags)
    assert_masked("".join(sent))


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_an_older_store_follows_a_new_pattern(version, request, history, monkeypatch):
    request.getfixturevalue(version)
    monkeypatch.setenv("OPSAGENT_MASK", '["began to fail"]')

    assert f"api {MASK} at" in history("show", "INC-20260210-01").out
    assert "began to fail" in history("export", "INC-20260210-01").out


@pytest.mark.slow
@pytest.mark.parametrize("scenario", MENU)
def test_a_report_without_secrets_is_unchanged(scenario):
    written = as_json(Setting(8, 1).ask(scenario))
    assert masked_json(written, Masker()) == written


def test_no_pattern_breaks_the_ids_or_the_fixed_words(trouble):
    saved = Report.model_validate(trouble(0).report)

    shown = Report.model_validate_json(masked_json(as_json(saved), Masker([r"\w+"])))

    assert (shown.id, shown.trace_id, shown.scope.zone) == (
        saved.id,
        saved.trace_id,
        saved.scope.zone,
    )
    assert [fact.id for fact in shown.evidence] == [fact.id for fact in saved.evidence]
    assert shown.suspects[0].evidence == saved.suspects[0].evidence


@pytest.mark.parametrize(("label", "is_kept"), [("job", True), ("password", False)])
def test_a_link_goes_only_if_its_query_holds_a_secret(label, is_kept):
    query = f'up{{{label}="{SECRET}",token=~".+"}}'
    link = "https://grafana.test/explore?panes=" + quote_plus(json.dumps({"expr": query}))

    shown = json.loads(masked_json(json.dumps({"query": query, "link": link}), Masker()))

    assert shown["link"] == (link if is_kept else None)
