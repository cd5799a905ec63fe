import gzip

import pytest

from opsagent.sources.recording.location import ANSWERS_FILE, MANIFEST_FILE


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept" / "recording"


@pytest.fixture
def stored_text(folder):
    def read():
        answers = gzip.decompress((folder / ANSWERS_FILE).read_bytes()).decode()
        return (folder / MANIFEST_FILE).read_text("utf-8") + answers

    return read


@pytest.fixture
def findings():
    """Return a run's exit code and report, without the fields that differ between runs."""

    def of(run):
        report = run.report
        tasks = [(task["agent"], task["status"], task["error"]) for task in report["tasks"]]
        varying = dict.fromkeys(("id", "usage", "trace_id"))
        return {**report, "code": run.code, "tasks": tasks, **varying}

    return of
