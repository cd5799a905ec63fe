import json
import sys

import pytest

import opsagent
from tests.support.telemetry import DEMO_FLAGS, DEMO_QUESTION
from tests.support.terminal import terminal

FIRST, SECOND, STAGING = "INC-20260210-01", "INC-20260211-01", "INC-20260211-02"
CONTEXT = '[contexts.staging]\ntimezone = "UTC"\n'


def ids(items):
    return [item["id"] for item in items]


def listed(history, *flags):
    return ids(history("list", "--format", "json", *flags).report["reports"])


def test_ids_have_the_day_of_the_run_in_its_zone_and_never_come_twice(trouble, history):
    first = trouble(0).report["id"]
    history("delete", first)

    assert [first, trouble(0).report["id"]] == [FIRST, "INC-20260210-02"]
    assert trouble(0, "--tz", "Pacific/Auckland").report["id"] == SECOND


def test_what_is_not_saved(trouble, investigate, telemetry, store):
    telemetry.service("api")

    assert trouble(0, "--no-save").report["id"] is None
    assert trouble(0, "--dry-run").code == 0
    assert investigate("write me a poem", *telemetry.flags()).report["verdict"] == "out_of_scope"
    assert opsagent.investigate("is api ok?", paths=telemetry.folder).id is None
    assert not store.exists()
    assert opsagent.investigate("is api ok?", paths=telemetry.folder, save=True).id


def test_the_demo_has_its_own_past_and_never_opens_the_store(investigate, store):
    store.write_bytes(b"would give a warning")

    run = investigate(DEMO_QUESTION, "--demo", *DEMO_FLAGS)

    (past,) = run.report["similar"]
    assert (past["kind"], past["summary"][:10]) == ("connection-pool", "Simulated:")
    assert past["fix"]
    assert run.report["id"] is None
    assert "history" not in run.gaps


@pytest.mark.parametrize("view", [("terminal",), ("terminal", "-v"), ("markdown",)])
def test_show_is_what_investigate_printed_and_then_the_resolution(trouble, history, view):
    printed = trouble(0, "--format", *view).out

    assert FIRST in printed
    assert history("show", FIRST.lower(), "--format", *view).out == printed
    history("resolve", FIRST, "--cause", "[bold]a lock[/bold]", "--fix", "ended it")
    shown = history("show", FIRST, "--format", *view).out.replace("\\", "")
    assert "[bold]a lock[/bold]" in shown
    assert "ended it" in shown
    assert "ended it" in trouble(1, "--format", *view).out


def test_export_is_unchanged_by_a_resolution(trouble, history):
    printed = trouble(0, about="api 为什么报错？").out
    history("resolve", FIRST, "--fix", "ended it")

    assert history("export", FIRST).out == printed
    (archived,) = history("export").report["reports"]
    assert (archived["report"], archived["resolution"]["fix"]) == (json.loads(printed), "ended it")
    assert history("show", FIRST, "--format", "json").report["resolution"]["fix"] == "ended it"


def test_a_resolution_is_amended_in_part_or_taken_back(version_1, history):
    def resolved(*flags):
        history("resolve", FIRST, *flags)
        return history("show", FIRST, "--format", "json").report["resolution"]

    amended = resolved("--fix", "waited")
    assert (amended["cause"][:11], amended["fix"]) == ("A migration", "waited")
    assert resolved("--cause", "", "--fix", " ") is None


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), [SECOND, FIRST]),
        (("--context", "staging"), [STAGING]),
        (("--all-contexts",), [STAGING, SECOND, FIRST]),
        (("--all-contexts", "--service", "MAIL"), [STAGING]),
        (("--all-contexts", "--verdict", "incident"), [SECOND, FIRST]),
        (("--since", "2026-02-11"), [SECOND]),
        (("--since", "9999w"), [SECOND, FIRST]),
        (("--limit", 1), [SECOND]),
    ],
)
def test_list_filters(version_1, home, history, flags, expected):
    (home / "config.toml").write_text(CONTEXT)

    assert listed(history, *flags) == expected


def test_similar_incidents(trouble, history, home):
    (home / "config.toml").write_text(CONTEXT)
    slow = {"latency_p99_seconds": 2, "cpu_usage_cores": 3}
    same_kind = trouble(0, service="mail", log="template is missing").report["id"]
    same_service = trouble(1, log="", **slow).report["id"]
    trouble(2, service="search", log="", **slow)
    assert trouble(3, log="", error_ratio=0.001).report["verdict"] == "healthy"
    trouble(4, "--context", "staging")
    trouble(5)
    latest_run = trouble(5).report
    assert set(ids(latest_run["similar"])) == {same_kind, same_service}
    history("resolve", same_service, "--fix", "added a replica")

    similar = trouble(6).report["similar"]

    assert ids(similar) == [same_service, latest_run["id"], same_kind]
    assert similar[0]["fix"] == "added a replica"


def test_the_same_log_line_is_likeness_enough(trouble):
    other = trouble(0, service="mail", latency_p99_seconds=2, cpu_usage_cores=3)

    this = trouble(1)

    assert set(other.cause).isdisjoint(this.cause)
    assert ids(this.report["similar"]) == [FIRST]


def test_secrets_are_masked_before_they_are_stored(trouble, history, store):
    secret = "password=" + "hunter2222"
    trouble(0, about=f"why is api failing with {secret}?", log=f"denied {secret}")

    assert history("resolve", FIRST, "--cause", f"{secret} had expired \x1b[2J").code == 0
    assert b"had expired" in store.read_bytes()
    assert b"hunter2222" not in store.read_bytes()
    assert b"\x1b[2J" not in store.read_bytes()


def test_delete_leaves_no_byte_of_the_text(trouble, history, store, home):
    trouble(0, about="why is api failing for zzyzx?", log="qqwwxx refused")
    history("resolve", FIRST, "--fix", "jjkkvv")
    history("resolve", FIRST, "--fix", "xxyyzz")
    assert "xxyyzz" in trouble(1).out
    assert b"zzyzx" in store.read_bytes()

    assert history("delete", FIRST).code == 0

    left = b"".join(path.read_bytes() for path in home.iterdir())
    assert [word for word in (b"zyzx", b"qwwxx", b"jkkvv", b"xyyzz") if word in left] == []
    assert history("export", SECOND).report["similar"] == []


def test_delete_takes_along_the_conversations_that_cite_it(version_1, history):
    history("delete", STAGING)
    assert "night" in history("conversations").out

    assert "conversation night" in history("delete", FIRST).err
    assert history("conversations").out == ""


@pytest.mark.parametrize("many", [(FIRST, SECOND), ("--all",), ("--before", "2026-03-01")])
def test_deleting_more_than_a_named_id_needs_yes(version_1, history, many):
    refused = history("delete", *many)

    assert (refused.code, listed(history)) == (2, [SECOND, FIRST])
    assert "--yes" in refused.err
    assert history("delete", *many, "--yes").code == 0
    assert listed(history, "--all-contexts") == [STAGING]


@pytest.mark.parametrize(("answer", "left"), [("y\n", []), ("\n", [SECOND, FIRST])])
def test_on_a_terminal_delete_asks(version_1, history, answer, left):
    with terminal("history", "delete", "--all") as screen:
        screen.until("Delete 2 investigations for good? [y/N]")
        screen.type(answer)
        screen.process.wait(90)

    assert listed(history) == left


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("show", "' OR 1=1 --"), "is not an id"),
        (("export", "INC-20260210-09"), "has no INC-20260210-09"),
        (("delete", FIRST, "INC-20260210-09", "--yes"), "has no INC-20260210-09"),
        (("delete",), "not clear what"),
        (("delete", FIRST, "--all"), "not clear what"),
        (("resolve", FIRST), "--cause, --fix"),
        (("resolve", FIRST, "--fix", "x" * 4001), "Shorten"),
        (("list", "--since", "lately"), "30d"),
        (("forget", "night", "--demo"), "no demo conversation"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(version_1, history, words, message):
    before = version_1.read_bytes()

    run = history(*words)

    assert (run.code, message in run.err) == (2, True)
    assert version_1.read_bytes() == before


@pytest.mark.skipif(sys.platform != "linux", reason="XDG")
def test_without_a_home_it_is_in_the_data_folder(trouble, monkeypatch, tmp_path):
    monkeypatch.delenv("OPSAGENT_HOME")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))

    trouble(0)

    assert (tmp_path / "data/opsagent/history.db").exists()
    assert (tmp_path / "data/opsagent").stat().st_mode & 0o077 == 0


def test_a_list_says_how_many_it_left_out(trouble, history):
    trouble(0), trouble(1)

    cut = history("list", "--limit", "1", "--format", "json").report

    assert (cut["schema_version"], len(cut["reports"]), cut["total"]) == (1, 1, 2)


def test_on_a_narrow_screen_a_row_is_cut_and_not_folded(trouble, monkeypatch):
    trouble(0, about="why are so many of the requests to api failing since this morning?")
    monkeypatch.setenv("COLUMNS", "80")

    with terminal("history", "list") as screen:
        heading, row = screen.until("\n").rstrip(), screen.until("\n").rstrip()

    assert (heading[:2], row[:15]) == ("ID", FIRST)
    assert (len(row), row[-1]) == (80, "…")
