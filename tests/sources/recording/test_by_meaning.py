"""Requests that were never recorded, against what the source itself answers."""

import pytest

from opsagent.domain.events import Context
from opsagent.domain.logs import LineFilter, LineKind, LineRequest, LogLine
from opsagent.errors import SourceError
from opsagent.sources.recording import format
from opsagent.sources.recording.format import StoredAnswer
from opsagent.sources.recording.replay_logs import RecordedLogs
from opsagent.sources.recording.storage import Archive
from opsagent.util.concurrency import Deadline
from opsagent.util.units import Span
from tests.support.scanned_logs import ScannedLogs

HOUR = Span(0, 3600)
ALL, ERRORS = LineFilter(), LineFilter(LineKind.ERROR)
LINES = [
    *(LogLine(t, "api", f"INFO ok {t}") for t in range(0, 3600, 3)),
    *(LogLine(t + 0.5, "api", f"ERROR lock wait {t}") for t in range(1800, 3600, 2)),
    *(LogLine(t + 0.7, "db", f"ERROR disk full {t}") for t in range(900, 3600, 70)),
]
SOURCE = ScannedLogs("logs", LINES)


def errors_of(*services, containing=()):
    return LineFilter(LineKind.ERROR, services, containing)


@pytest.fixture
def context():
    return Context("task", Deadline(60))


@pytest.fixture
def recorded(context):
    def record(counts=(), reads=()):
        answers = []
        for span, step, line_filter in counts:
            [result] = SOURCE.count(span, step, [line_filter], context)
            steps = {name: list(by_step.items()) for name, by_step in result.by_service.items()}
            answers.append(
                StoredAnswer(ask=format.count_request(span, step, line_filter), counts=steps)
            )
        for request, lines in zip(reads, SOURCE.read(reads, context), strict=True):
            answers.append(StoredAnswer(ask=format.lines_request(request, str), lines=lines))
        return RecordedLogs(Archive("logs", "logs", answers, []))

    return record


@pytest.mark.parametrize(
    ("counts", "asked"),
    [
        ([(HOUR, 15, ERRORS)], (Span(600, 3000), 60, ERRORS)),
        ([(HOUR, 15, ERRORS)], (HOUR, 15, errors_of("db", "absent"))),
        (
            [(HOUR, 30, errors_of("db")), (HOUR, 60, errors_of("api"))],
            (HOUR, 60, errors_of("api", "db")),
        ),
        ([(Span(0, 2010), 30, ALL), (Span(1500, 3600), 15, ALL)], (HOUR, 120, ALL)),
    ],
)
def test_counts_are_rebinned_narrowed_and_joined(recorded, context, counts, asked):
    span, step, line_filter = asked

    result = recorded(counts).count(span, step, [line_filter], context)

    assert result == SOURCE.count(span, step, [line_filter], context)
    assert context.gaps == []


def test_whole_lines_answer_any_narrower_request(recorded, context):
    logs = recorded(reads=[LineRequest(HOUR, ERRORS, 5000)])
    locks = errors_of("api", containing=("wait 19",))
    request = LineRequest(Span(1910, 3000), locks, 7)

    assert logs.count(HOUR, 10, [locks], context) == SOURCE.count(HOUR, 10, [locks], context)
    assert logs.read([request], context) == SOURCE.read([request], context)
    assert context.gaps == []


def test_finer_steps_keep_the_total_and_say_so(recorded, context):
    [result] = recorded([(HOUR, 15, ERRORS)]).count(HOUR, 10, [errors_of("api")], context)

    assert sum(result.by_service["api"].values()) == 900
    assert "cannot date them more finely" in context.gaps[0].text


def test_a_pattern_is_estimated_from_a_sample_and_its_absence_is_not_believed(recorded, context):
    logs = recorded([(HOUR, 60, ERRORS)], [LineRequest(HOUR, ERRORS, 50)])

    [result] = logs.count(HOUR, 60, [LineFilter(services=("api",), contains=("lock",))], context)
    logs.count(HOUR, 60, [errors_of("api", containing=("wait 35",))], context)

    assert result.by_service == {"api": dict.fromkeys(range(1800, 3600, 60), 30)}
    assert [("estimated" in gap.text, gap.partial) for gap in context.gaps] == [
        (True, False),
        (True, True),
    ]


def test_another_wording_of_a_pattern_takes_its_count_where_no_line_was_read(recorded, context):
    later, locks = Span(3000, 3600), errors_of("api", containing=("lock wait",))
    logs = recorded([(later, 60, locks)], [LineRequest(Span(0, 3000), ERRORS, 50)])

    result = logs.count(later, 60, [LineFilter(services=("api",), contains=("lock",))], context)

    assert result == SOURCE.count(later, 60, [locks], context)
    assert [gap.partial for gap in context.gaps] == [False]


def test_counts_prove_that_no_line_is_missing(recorded, context):
    logs = recorded([(HOUR, 60, ERRORS)])

    assert logs.read([LineRequest(Span(0, 1700), errors_of("api"), 10)], context) == [[]]
    assert context.gaps == []
    with pytest.raises(SourceError, match="only a sample"):
        logs.read([LineRequest(HOUR, errors_of("api"), 10)], context)


@pytest.mark.parametrize(("span", "line_filter"), [(Span(0, 7200), ERRORS), (HOUR, ALL)])
def test_what_was_not_counted_is_not_zero(recorded, context, span, line_filter):
    with pytest.raises(SourceError, match="has no count"):
        recorded([(HOUR, 60, ERRORS)]).count(span, 60, [line_filter], context)


def test_one_services_count_does_not_stand_for_all(recorded, context):
    recorded([(HOUR, 60, errors_of("db"))]).count(HOUR, 60, [ERRORS], context)

    assert [gap.partial for gap in context.gaps] == [True]
