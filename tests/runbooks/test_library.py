import os
import stat
import tomllib
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import opsagent
from opsagent.domain.events import Context
from opsagent.errors import OutOfTimeError
from opsagent.masking import Masker
from opsagent.runbooks import index
from opsagent.runbooks.index import RunbookLibrary
from opsagent.runbooks.search import best_sections
from opsagent.util.concurrency import Deadline
from tests.support.runbooks import found_in

DEMO = Path(opsagent.__file__).with_name("demo") / "runbooks"
QUESTIONS = tomllib.loads(Path(__file__).with_name("questions.toml").read_text("utf-8"))
POOL = {"pool.md": "# Pool exhausted\nCall CUST-12."}


@pytest.fixture
def reads(monkeypatch):
    names, read = [], index.read_runbook
    monkeypatch.setattr(index, "read_runbook", lambda file: names.append(file.name) or read(file))
    return names


@pytest.mark.parametrize(("question", "wanted"), QUESTIONS["tuning"].items())
def test_good_matches(question, wanted):
    heading = "".join(section.heading for section in found_in(DEMO, None, question)[:1])
    assert wanted in heading if wanted else not heading


@given(st.text() | st.lists(st.sampled_from([*'"*^:(){}-+ ', "NEAR", "OR", "body"])).map("".join))
def test_words_are_never_syntax(words):
    found = found_in(DEMO, None, f"{words} zzqa zzqb zzqc zzqd zzqe zzqf zzqg zzqh pool")
    assert not found


def test_only_what_changed_is_read_again(books, home, reads):
    folder = books(POOL | {"dns.md": "# DNS\nOld.", "disk.md": "# Disk full\nx"})
    assert found_in(folder, home, "dns")[0].text == "Old."
    reads.clear()
    assert found_in(folder, home, "pool")
    assert not reads
    books({"dns.md": "# DNS\nNewer.", "a/cpu.txt": "Add replicas."})
    (folder / "disk.md").unlink()
    assert [section.text for section in found_in(folder, home, "dns")] == ["Newer."]
    assert found_in(folder, home, "cpu")[0].file == "a/cpu.txt"
    assert not found_in(folder, home, "disk full")
    assert sorted(reads) == ["a/cpu.txt", "dns.md"]


@pytest.mark.parametrize("kept", [0, 50, 4096, 5 * 4096])
def test_a_damaged_index_is_rebuilt(books, home, reads, kept):
    found_in(folder := books(POOL), home, "pool")
    (file,) = home.iterdir()
    file.write_bytes(file.read_bytes()[:kept].ljust(file.stat().st_size, b"x"))
    assert found_in(folder, home, "pool")
    assert found_in(folder, home, "pool")
    assert len(reads) == 2


def test_it_works_where_nothing_can_be_written(books, home):
    (home / "cache").write_text("in the way")
    assert found_in(books(POOL), home / "cache", "pool")


def test_one_folder_never_answers_for_another(books, home):
    assert found_in(books(POOL), home, "pool")
    assert not found_in(books({"dns.md": "# DNS\nx"}, "other"), home, "pool")


def test_the_index_is_private_and_follows_the_masks(books, home, ask_it, monkeypatch):
    folder = books(POOL)
    assert "CUST-12" in ask_it("pool", "--runbooks", folder).out
    monkeypatch.setenv("OPSAGENT_MASK", r'["CUST-\\d+"]')
    assert "Call [masked]." in ask_it("pool", "--runbooks", folder).out
    (file,) = (home / "cache").iterdir()
    assert b"cust" not in file.read_bytes().lower()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_processes_index_side_by_side(books, home):
    folder = books(POOL | {f"{n}.md": f"# Topic {n}\nText." for n in range(200)})
    with ProcessPoolExecutor(4, get_context("spawn")) as pool:
        results = list(pool.map(found_in, [folder] * 8, [home] * 8, ["pool"] * 8))
    assert [found[0].file for found in results] == ["pool.md"] * 8
    assert len(list(home.iterdir())) == 1


def test_indexing_that_runs_out_of_time_goes_on_next_time(books, home, reads):
    folder, deadline = books({"a.md": "stop", **POOL}), Deadline(60)

    def mask(text):
        deadline.cancel()
        return text

    with pytest.raises(OutOfTimeError):
        RunbookLibrary((folder,), home).consult(lambda i: None, Context("t", deadline, mask=mask))
    assert found_in(folder, home, "pool")
    assert reads == ["a.md", "pool.md"]


def test_odd_files_do_no_harm(books):
    text = "# Pool exhausted\r\nCafé \x1b[31mred"
    folder = books(
        {
            "utf16.md": text.encode("utf-16"),
            "latin.md": text.encode("latin-1"),
            ".git/hidden.md": text,
            "binary.md": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)),
            "huge.txt": text * 40_000,
            "empty.md": "",
        }
    )
    (folder / "loop").symlink_to(folder)
    (folder / "self.md").symlink_to(folder / "self.md")
    (folder / "twin.md").symlink_to(folder / "utf16.md")
    os.mkfifo(folder / "pipe.md")
    context = Context("t", Deadline(60))
    found = RunbookLibrary((folder,)).consult(lambda i: best_sections(i, "pool", 9), context)
    assert {section.file: section.text for section in found} == {
        "utf16.md": "Café red",
        "latin.md": "Caf\ufffd red",
    }
    assert [gap.text for gap in context.gaps] == [
        "The runbook binary.md was skipped: it is not text. "
        "The runbook huge.txt was skipped: it is over 1 MB. "
        "The runbook latin.md is not UTF-8, so some characters were lost."
    ]


def test_an_index_that_older_rules_built_is_replaced(books, home, ask_it, monkeypatch):
    table = "| user | password |\n|---|---|\n| app | swordfish |"
    folder = books({"pool.md": f"# Pool exhausted\n**Password:** swordfish\n\n{table}"})
    with monkeypatch.context() as older:
        older.setattr(index, "_INDEX_VERSION", 3)
        older.setattr(Masker, "__call__", lambda self, text: text)
        assert "swordfish" in ask_it("pool", "--runbooks", folder).out

    answer = ask_it("pool", "--runbooks", folder).out

    assert "| app | [masked] |" in answer
    (file,) = (home / "cache").iterdir()
    assert b"swordfish" not in answer.encode() + file.read_bytes()
