import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from opsagent.sources.recording.location import ANSWERS_FILE, MANIFEST_FILE

# Written by the first release. Never record it again: add another beside it.
VERSION_1 = Path(__file__).parents[2] / "recordings" / "version-1"


@pytest.fixture
def replay(investigate, folder):
    shutil.copytree(VERSION_1, folder)
    return lambda *flags: investigate("what broke?", "--from", folder, *flags)


def test_version_1_opens_for_ever(replay):
    run = replay()

    assert (run.code, run.report["verdict"], run.report["degraded"]) == (0, "incident", False)
    assert run.cause == ("checkout", "connection-pool")
    assert run.report["suspects"][0]["labels"]["namespace"] == "shop"
    assert run.facts("checkout", "log-pattern")


def test_version_2_opens_for_ever(investigate):
    run = investigate("what broke?", "--from", VERSION_1.with_name("version-2"))

    assert (run.code, run.report["verdict"], run.report["degraded"]) == (0, "incident", False)
    assert run.cause == ("api", "errors")
    assert run.facts("api", "errors")[0]["counts"]["total"] == pytest.approx(90_000, rel=0.03)
    assert run.facts("api", "log-pattern")


def changed(**fields):
    return lambda content: json.dumps(json.loads(content) | fields).encode()


def replaced(old, new):
    return lambda content: gzip.compress(gzip.decompress(content).replace(old, new), 1)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (MANIFEST_FILE, changed(version=3, window=None), "Upgrade opsagent"),
        (MANIFEST_FILE, changed(version="one"), '"version" is not a whole number'),
        (MANIFEST_FILE, changed(timezone="../Mars"), "time zone '../Mars' is unknown"),
        (MANIFEST_FILE, changed(window=[2, 1]), "window: Value error, it ends before it starts"),
        (MANIFEST_FILE, lambda content: content[:80], "is damaged at"),
        (MANIFEST_FILE, lambda content: b"[]", '"format" is not'),
        (MANIFEST_FILE, None, "needs both"),
        (ANSWERS_FILE, None, "needs both"),
        (ANSWERS_FILE, lambda content: content[:-40], "is damaged at"),
        (ANSWERS_FILE, lambda content: b"", "it holds 0 answers"),
        (ANSWERS_FILE, replaced(b'"values":[', b'"values":[1,'), "one value each"),
    ],
)
def test_a_newer_or_damaged_recording_is_refused(replay, folder, name, damage, message):
    path = folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()

    run = replay()

    assert (run.code, run.out) == (2, "")
    assert message in run.err
    assert name in run.err


def test_escapes_in_a_recording_reach_no_terminal(replay, folder):
    for old in (b"checkout", b"ERROR HikariPool"):
        escaped = replaced(old, rb"\u001b[31m" + old)((folder / ANSWERS_FILE).read_bytes())
        (folder / ANSWERS_FILE).write_bytes(escaped)
    text = (folder / MANIFEST_FILE).read_text().replace("checkout", r"\u001b[31mcheckout")
    (folder / MANIFEST_FILE).write_text(text)
    loud = ["a\x1b[2Jb"]
    hostile = changed(degraded_by=loud, services=loud, notes=[{"text": loud[0]}], logs=loud[0])
    (folder / MANIFEST_FILE).write_bytes(hostile((folder / MANIFEST_FILE).read_bytes()))

    run = replay()

    assert run.cause == ("checkout", "connection-pool")
    assert "\\u001b" not in run.out
    assert "\x1b" not in run.out + run.err


def test_a_recording_is_read_alone(replay, tmp_path):
    run = replay("--from", tmp_path / "home")

    assert run.code == 2
    assert "Give it to --from alone" in run.err


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_only_the_user_can_read_it(failing_api, folder):
    failing_api("--record", folder)

    modes = {path.name: path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())}
    assert modes == {folder.name: 0o700, MANIFEST_FILE: 0o600, ANSWERS_FILE: 0o600}


@pytest.mark.parametrize("target", ["", "notes.txt"])
def test_nothing_is_overwritten(investigate, home, target):
    (home / "notes.txt").write_text("mine")

    run = investigate("what broke?", "--demo", "--record", home / target)

    assert (run.code, run.out) == (2, "")
    assert [path.read_text() for path in home.iterdir()] == ["mine"]


def test_a_failed_write_leaves_nothing_and_keeps_the_report(failing_api, folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "rename", full)

    run = failing_api("--record", folder, "--fail-on", "incident")

    assert (run.code, run.cause) == (4, ("api", "errors"))
    assert "No space left" in run.err
    assert list(folder.iterdir()) == []


def test_a_dry_run_records_nothing(investigate, folder):
    run = investigate("what broke?", "--demo", "--dry-run", "--record", folder)

    assert (run.code, folder.exists()) == (2, False)


def test_a_context_without_sources_is_named(investigate, home):
    (home / "config.toml").write_text('[contexts.staging.loki]\ntenant = "a"\n')

    run = investigate("what broke?", "--context", "staging")

    assert run.code == 2
    assert "no source to read in the context 'staging'" in run.err


def test_answers_that_unpack_past_the_limit_are_refused(replay, monkeypatch):
    monkeypatch.setattr("opsagent.sources.recording.storage._MAX_UNPACKED_BYTES", 100)

    run = replay()

    assert run.code == 2
    assert "unpacks to over" in run.err
