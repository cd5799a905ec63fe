import io

import pytest

from opsagent.render import progress


@pytest.mark.parametrize(
    ("terminal", "quiet_seconds", "shown"), [(True, 0, True), (True, 999, False), (False, 0, False)]
)
def test_the_bar_shows_only_on_a_terminal_and_after_a_moment(
    monkeypatch, terminal, quiet_seconds, shown
):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setenv("TERM", "xterm")
    stream = io.StringIO()
    stream.isatty = lambda: terminal

    with progress.showing_reading(stream) as advance:
        advance(1_000_000, 4_000_000)

    assert ("1.0/4.0 MB" in stream.getvalue()) is shown
