from datetime import UTC
from unittest.mock import MagicMock

import pytest

from opsagent.domain.logs import LineFilter, LineRequest
from opsagent.sources.files.detect import open_files
from opsagent.util.units import Span

ALWAYS = Span(0, 1e10)


class Opened:
    def __init__(self, paths, services=(), zone=UTC):
        self.sources = open_files(paths, zone, services)
        self.notes = " ".join(note.text for note in self.sources.notes)

    @property
    def lines(self):
        [lines] = self.sources.logs.read([LineRequest(ALWAYS, LineFilter(), 10**4)], MagicMock())
        return [line[:3] for line in lines]

    @property
    def series(self):
        overview = self.sources.metrics.overview(ALWAYS, MagicMock())
        return {(series.service, series.measure): series for series in overview}


@pytest.fixture(scope="session")
def opened(tmp_path_factory):
    """Writes files, given by name, and opens them."""

    def write_and_open(files, **options):
        folder = tmp_path_factory.mktemp("files")
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Opened([folder / name for name in files], **options)

    return write_and_open
