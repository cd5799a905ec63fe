"""Real git, and a stand-in for Grafana, beside a real Prometheus that shows the incident."""

import os
import subprocess
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
from typer.testing import CliRunner

from opsagent.cli.main import app as command
from opsagent.errors import OutOfTimeError
from opsagent.plugin import Context
from opsagent.util.concurrency import Deadline
from opsagent_changes.git import run_git
from tests.support import servers
from tests.support.kubernetes import app, healthy, target
from tests.support.scenes import Scenes
from tests.support.scripted_model import calling, sound_finding
from tests.support.stand_ins import meddling, serving

SCENES = Scenes()


@SCENES.add()
def incident(out, step):
    healthy(out)
    app(out, target("checkout"), failing=step(0, 8))


ONSET = SCENES.onset("incident")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), "prometheus") as url:
        yield url


@pytest.fixture
def ask(investigate, server, home):
    def run(settings=""):
        (home / "config.toml").write_text(settings)
        return investigate("what broke?", "--prometheus", server, "--at", ONSET)

    return run


@pytest.fixture
def grafana(monkeypatch):
    class Grafana:
        status, body, asked = 200, [], None

        def note(self, minutes, text, *tags, **more):
            time = (ONSET + 60 * minutes) * 1000
            self.body = [*self.body, {"time": time, "text": text, "tags": tags, **more}]

        def respond(self, request):
            self.asked = request
            request.answer(self.status, self.body)

    stand_in = Grafana()
    with serving(stand_in.respond) as url:
        monkeypatch.setenv("OPSAGENT_GRAFANA_URL", url)
        monkeypatch.setenv("OPSAGENT_GRAFANA_TOKEN", "viewer-token")
        yield stand_in


class Repository:
    def __init__(self, folder):
        self.folder, self.settings = folder, f"[changes]\nrepository = '{folder}'\n"
        folder.mkdir()
        self.git("init", "-b", "main")
        self.commit(-3000, "Begin", "services/checkout/a.py", "services/cart/a.py")

    def git(self, *words, minutes=0):
        who = {"NAME": "test", "EMAIL": "test@example.org", "DATE": f"{ONSET + 60 * minutes} +0000"}
        env = {f"GIT_{role}_{k}": v for role in ("AUTHOR", "COMMITTER") for k, v in who.items()}
        command = [servers.required("git"), "-C", self.folder, *words]
        return subprocess.check_output(command, env=env, text=True).strip()

    def commit(self, minutes, subject, *paths):
        for path in (self.folder / name for name in paths):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(subject)
        self.git("add", ".")
        self.git("commit", "-m", subject, minutes=minutes)
        return self.git("rev-parse", "HEAD")[:10]


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "shop")


def changes(run):
    return [f"{f['service']}: {f['statement']}" for f in run.report["evidence"] if f["change"]]


def test_a_prometheus_without_the_metrics_is_asked_nothing_more(investigate, server):
    paths = []

    with meddling(server, lambda request, body: paths.append(request.path)) as url:
        run = investigate("what broke?", "--prometheus", url, "--at", ONSET)

    assert paths
    assert not any("_info" in path or "opsagent_workload" in path for path in paths)
    assert "If checkout was released" in run.report["actions"][0]["text"]


@pytest.mark.parametrize(("namespace", "blamed"), [("shop", True), ("staging", False)])
def test_a_release_to_a_namespace_that_is_not_watched(ask, grafana, namespace, blamed):
    grafana.note(-3, "Deployed checkout v1.5.0", f"namespace:{namespace}")

    run = ask()

    assert bool(run.report["suspects"][0]["trigger"]) is blamed
    assert ("of staging/checkout" in str(run.report["ruled_out"])) is not blamed


def test_a_fix_that_came_before_the_metrics_showed_the_trouble(ask, grafana, repository):
    bad = repository.commit(-6, "Cache carts", "services/checkout/a.py")
    repository.commit(0, 'Revert "Cache carts"', "services/checkout/a.py")
    grafana.note(0.5, "Deployed hotfix v1.5.1 of checkout")

    run = ask(repository.settings)

    assert run.report["actions"][0]["text"].startswith(f"If commit {bad} was deployed")


def test_annotations_that_are_changes_are_put_down_to_their_service(ask, grafana):
    grafana.note(-3, "<b>Deployed</b> checkout v1.5.0 (was v1.4.0), which retries cart")
    grafana.note(-4, "", "deploy", "service:web", "version:7")
    grafana.note(-2, "checkout deploy alert", alertId=4, newState="Alerting")
    grafana.note(-1, "checkout looks odd here")
    grafana.note(-1, "Deployed the thing")

    run = ask()

    assert [text.partition(" at ")[0] for text in changes(run)] == [
        "checkout: release v1.5.0 (was v1.4.0)",
        "web: release 7",
    ]
    assert run.cause == ("checkout", "change")
    assert "Left out 1 change that named no known service" in run.gaps
    assert grafana.asked.headers["Authorization"] == "Bearer viewer-token"


def test_an_address_alone_is_for_links_and_grafana_is_not_asked(ask, grafana, monkeypatch):
    monkeypatch.delenv("OPSAGENT_GRAFANA_TOKEN")
    grafana.status = 401

    run = ask()

    assert (run.report["degraded"], grafana.asked) == (False, None)
    assert "/explore?" in run.facts("checkout", "errors")[0]["link"]


def test_tags_choose_the_annotations_and_need_no_credentials(ask, grafana, monkeypatch):
    monkeypatch.delenv("OPSAGENT_GRAFANA_TOKEN")
    monkeypatch.setenv("OPSAGENT_CHANGES_TAGS", '["shipped", "ci"]')
    grafana.note(-3, "", "shipped", "checkout")

    assert changes(ask()) == ["checkout: a release at 11:57"]
    asked = parse_qs(urlsplit(grafana.asked.path).query)
    assert (asked["tags"], asked["matchAny"]) == (["shipped", "ci"], ["true"])
    assert int(asked["from"][0]) < ONSET * 1000 < int(asked["to"][0])


@pytest.mark.parametrize(("status", "body"), [(401, {}), (200, {"a": 1}), (200, [1]), (200, "<p>")])
def test_a_failing_feed_costs_only_its_part(ask, grafana, repository, status, body):
    grafana.status, grafana.body = status, body
    commit = repository.commit(-9, "Cache carts", "services/checkout/a.py")

    run = ask(repository.settings)

    assert run.report["degraded"]
    assert "Grafana" in run.gaps
    assert f"min after commit {commit}, if that was deployed" in run.report["summary"]


def test_paths_map_commits_and_a_merge_counts_when_it_lands(ask, repository):
    repository.git("checkout", "-b", "topic")
    repository.commit(-900, "Tune", "pay/ü b.py")
    repository.git("checkout", "main")
    repository.commit(-8, "Explain", "pay/README.md")
    repository.commit(-7, "Elsewhere", "payroll/a.py")
    repository.git("merge", "--no-ff", "topic", "-m", "Merge topic", minutes=-6)
    merge = repository.git("rev-parse", "HEAD")[:10]

    run = ask(repository.settings + "paths = { checkout = ['pay/'] }")

    assert changes(run) == [
        f"checkout: commit {merge} at 11:54, not known to be deployed: Merge topic"
    ]
    assert run.cause == ("checkout", "errors")


def test_a_tag_its_commit_and_its_deploy_are_one_change(ask, repository, grafana):
    repository.git("tag", "v1.4.0")
    commit = repository.commit(-20, "Cache carts", "services/checkout/cart/a.py")
    repository.git("tag", "-a", "v1.5.0", "-m", "v1.5.0", minutes=-10)

    assert changes(ask(repository.settings))[0].startswith("checkout: tag v1.5.0 (was v1.4.0")
    grafana.note(-3, "", "deploy", "checkout", "version:1.5.0")
    assert changes(ask(repository.settings)) == [
        f"checkout: release 1.5.0 (was v1.4.0, commit {commit}) at 11:57: Cache carts"
    ]


def test_a_repositorys_settings_start_no_program(ask, repository, tmp_path):
    repository.commit(-9, "Cache carts", "services/checkout/a.py")
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\ntouch {tmp_path / 'ran'}\n")
    program.chmod(0o755)
    for key in ("core.pager", "core.fsmonitor", "diff.external", "gpg.program"):
        repository.git("config", key, program)

    assert len(changes(ask(repository.settings))) == 1
    assert (
        "git could not read"
        in ask(repository.settings + f"branch = '--output={tmp_path}/ran'").gaps
    )
    assert not (tmp_path / "ran").exists()


def test_git_is_killed_at_the_deadline(tmp_path, monkeypatch):
    os.mkfifo(started := tmp_path / "started")
    (tmp_path / "git").write_text(f"#!/bin/sh\necho $$ > {started}\nexec sleep 600\n")
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    deadline, pids = Deadline(600), []

    def cancel_once_started():
        pids.append(started.read_text())
        deadline.cancel()

    threading.Thread(target=cancel_once_started, daemon=True).start()

    with pytest.raises(OutOfTimeError):
        run_git(tmp_path, ["log"], Context("task", deadline))

    with pytest.raises(ProcessLookupError):
        os.kill(int(pids[0]), 0)


def test_a_model_can_look_further_back_and_into_a_commit(ask, repository, model, three_rounds):
    repository.commit(-600, "Long ago", "services/checkout/old.py")
    commit = repository.commit(-9, "Cache carts", "services/checkout/cache.py")
    steps = calling("earlier_changes", service="checkout"), calling("commit_files", commit=commit)
    model.script("change-agent", *steps, sound_finding)

    ask(repository.settings)

    earlier, files = model.asked("change-agent")[-1].results
    assert "Long ago" in earlier
    assert files.endswith("touched services/checkout/cache.py")


def test_doctor_checks_each_feed(server, grafana, home):
    grafana.note(-3, "Deployed checkout")
    (home / "config.toml").write_text("[changes]\nrepository = 'nowhere'")

    out = (
        CliRunner().invoke(command, ["doctor", "--prometheus", server, "--now", str(ONSET)]).stdout
    )

    assert "Found 1 change in" in " ".join(out.split())
    assert "git could not read" in out
