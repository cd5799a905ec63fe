from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest

from opsagent.errors import UsageError
from opsagent.timeparse.parse import TimeFlags, read_time

BERLIN = ZoneInfo("Europe/Berlin")
NOW = datetime(2024, 12, 25, 16, tzinfo=BERLIN).timestamp()


def cases(path=Path(__file__).with_name("on_call_questions.txt")):  # noqa: B008
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("[") and line.endswith("]"):
            window, _, notes = line[1:-1].partition(", ")
        elif line and not line.startswith("#"):
            yield line, window, notes


def answer(question):
    def show(instant):
        return f"{datetime.fromtimestamp(instant, BERLIN):%d %H:%M}"

    try:
        asked, notes = read_time(question, TimeFlags(), NOW, BERLIN)
    except UsageError:
        return "refused", ()
    if not asked:
        return "default", notes
    start, end = asked.window.start, asked.window.end
    if asked.focus and end == min(asked.focus + 1800, NOW):
        return show(asked.focus), notes
    return f"{show(start)} - {show(end)}", notes


@pytest.mark.parametrize(("question", "window", "notes"), list(cases()))
def test_the_window_is_the_one_that_was_meant(question, window, notes):
    got, said = answer(question)
    assert got == window
    assert not notes or bool(said) == (notes == "said")
