import errno
import os
import resource
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from opsagent.util.files import replace_file


@contextmanager
def room_for(size):
    """A write beyond `size` bytes is cut short and then fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture
def old(home):
    (path := home / "report").write_bytes(b"the old one")
    return path


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_full_disk_leaves_the_old_file_and_no_other(old, home, is_linked):
    if is_linked:
        os.link(old, home / "other")
    before = set(home.iterdir())

    for path in (old, home / "new"):
        with pytest.raises(OSError, match="too large"), room_for(100):
            replace_file(path, b"x" * 200)

    assert (old.read_bytes(), set(home.iterdir())) == (b"the old one", before)


def test_the_command_keeps_the_old_file_and_prints_the_report(old, failing_api, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    run = failing_api("--output", old)

    assert (run.code, run.cause[0], old.read_bytes()) == (4, "api", b"the old one")


def test_links_and_permissions_stay(old, home):
    old.chmod(0o640)
    (link := home / "link").symlink_to(old.name)
    replace_file(link, b"through a symbolic link")
    assert (link.is_symlink(), stat.S_IMODE(old.stat().st_mode)) == (True, 0o640)
    assert old.read_bytes() == b"through a symbolic link"

    os.link(old, home / "hard")
    replace_file(old, b"short")
    assert (home / "hard").read_bytes() == b"short"


def test_a_new_file_is_made_as_any_other(old, home):
    (link := home / "link").symlink_to("new")
    replace_file(link, b"x")
    assert (home / "new").stat().st_mode == old.stat().st_mode


def test_a_file_that_cannot_be_renamed_over_is_written_in_place(old, home, monkeypatch):
    def mounted(self, target):
        raise OSError(errno.EBUSY, "busy")

    monkeypatch.setattr(Path, "replace", mounted)
    replace_file(old, b"the new and longer one")
    assert (old.read_bytes(), list(home.iterdir())) == (b"the new and longer one", [old])


def test_a_fifo_gets_the_content(home):
    os.mkfifo(fifo := home / "fifo")
    with os.fdopen(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace_file(fifo, b"x")
        assert (reader.read(), fifo.is_fifo()) == (b"x", True)


def test_redirected_standard_output_gets_the_content(old):
    script = "from opsagent.util.files import *; replace_file(Path('/dev/stdout'), b'x')"
    with old.open("w+b") as stream:
        subprocess.run([sys.executable, "-c", script], stdout=stream, check=True)
        assert stream.read() == b"x"
