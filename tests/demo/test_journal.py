import pytest

from opsagent.demo.shop import simulated_logs
from opsagent.demo.simulation import World
from opsagent.domain.events import Context
from opsagent.domain.logs import LineFilter, LineKind, LineRequest
from opsagent.util.concurrency import Deadline
from opsagent.util.units import Span
from tests.support.scanned_logs import ScannedLogs
from tests.support.telemetry import ONSET

SPAN = Span(ONSET - 600, ONSET + 300)


@pytest.mark.parametrize("kind", LineKind)
@pytest.mark.parametrize("text", ["", "not available", "after 1503ms", "HikariPool-1", "7", "nope"])
def test_its_short_cuts_give_what_reading_every_line_does(kind, text):
    quick = simulated_logs(World(ONSET), SPAN)
    plain, context = ScannedLogs("", quick.lines(SPAN)), Context("", Deadline(60))
    wanted = LineFilter(kind, contains=(text,))
    requests = [LineRequest(Span(ONSET - 90, ONSET + 45), wanted, 40)]

    assert quick.count(SPAN, 15, [wanted], context) == plain.count(SPAN, 15, [wanted], context)
    assert quick.read(requests, context) == plain.read(requests, context)
