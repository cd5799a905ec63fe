import pytest
from hypothesis import given
from hypothesis import strategies as st

from opsagent.analysis.service_names import ServiceNames
from opsagent.diagnosis.factcheck import find_problem
from opsagent.domain.evidence import Evidence, LogPattern
from opsagent.domain.scope import Scope
from opsagent.util.units import Unit, quantity
from tests.support.telemetry import ONSET

SCOPE = Scope(
    start=ONSET - 900,
    end=ONSET + 1800,
    baseline_start=ONSET - 4500,
    timezone="Etc/GMT-10",
    focus=ONSET,
)
NAMES = ServiceNames(["order-service", "payment-service", "user-service", "api-2"], {})


def fact(signal, statement, before, during, unit, service="order-service", abnormal=True):
    times = {"onset": ONSET + 180, "ended": ONSET + 900} if abnormal else {}
    levels = {"before": before, "during": during, "unit": unit, "abnormal": abnormal}
    what = {"service": service, "signal": signal, "measure": "", "statement": statement}
    return Evidence(**what, **levels, **times, query="q")


LATENCY = fact("latency", "p99 latency rose from 209 ms to 1.8 s at 22:03", 0.209, 1.803, "seconds")
POOL = fact("connection-pool", "pool use rose from 30% to 100% at 22:03", 0.3, 1, "ratio")
LOG = fact(
    "log-pattern",
    '"Connection is not available after <*>" appeared 179/min from 22:03, new; peak 202/min',
    *(0, 179, "per_minute"),
)
TRAFFIC = fact("traffic", "traffic stayed at 40/s", 40, 40, "per_second", abnormal=False)
HEAP = fact("memory", "heap stayed near 515 MiB", 5.4e8, 5.4e8, "bytes", "api-2", abnormal=False)
ALL = [LATENCY, POOL, LOG, TRAFFIC, HEAP]


@pytest.mark.parametrize(
    "text",
    [
        "order-service's p99 went from 210 ms to 1.8 s at 22:03.",
        "Latency reached 1800 ms, or 1,803ms, about 2 seconds, up 1.6 s.",
        "It was 8.6× slower, nearly 9 times, a ninefold rise of 760%.",
        "The order service was slow from 10:03 pm to 22:15, for 12 minutes, on 2026-02-10.",
        '"Connection is not available" appeared 180 times a minute, or 3/s, peaking at 202/min.',
        "The pool filled from 30% to 100%, so users waited.",
        "Traffic stayed at 40 requests per second, so it was not load.",
        "CPU, memory, and traffic stayed normal, and the two sources agree.",
        "Traffic was 40/s throughout, so load is not the cause.",
        "Latency rose from 0.2 to 1.8 s, around 22:00, and the window ends at 22:30.",
        "流量约40/s，与之前基本持平。",
        "A deploy may have leaked connections.",
        "Latency rose just after order-service loaded its settings.",
        "api-2 kept its heap steady at 540 MB.",
        "22点03分起，连接池占满，p99 延迟从210毫秒升至1.8秒，约九倍，每分钟约180次报错，流量正常。",
    ],
)
def test_what_the_evidence_bears_out(text):
    assert find_problem(text, ALL, SCOPE, NAMES) is None


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("p99 reached 4.2 s.", "4.2 s is not in"),
        ("p99 reached 1.8 ms.", "1.8 ms is not in"),
        ("p99 reached 1.5 s.", "1.5 s is not in"),
        ("p95 reached 1.8 s.", "does not mention p95"),
        ("Latency doubled.", "2x is not in"),
        ("It was twenty times slower.", "20 times is not in"),
        ("延迟增加了三十倍。", "30倍 is not in"),
        ("30 pods failed.", "30 is not in"),
        ("179% of requests failed.", "179% is not in"),
        ("It began at 21:50.", "nothing at 21:50"),
        ("It began on 2026-02-09.", "nothing on 2026-02-09"),
        ("payment-service was slow.", "not about payment-service"),
        ("The payment backend was slow.", "not about payment-service"),
        ("billing-service was slow.", "not about billing-service"),
        ('It logged "database is on fire".', "does not say"),
        ("It was slow because of high load.", "does not show traffic"),
        ("Traffic was normal, but a memory leak slowed it.", "does not show memory"),
        ("See http://example.test/fix now.", "link or a command"),
        ("Run kubectl scale --replicas=0.", "link or a command"),
        ("Open evil.example to verify.", "link or a command"),
        ("The pool was exhausted at 21:45.", "nothing at 21:45"),
        ("p99 rose to fifteen seconds.", "15 seconds is not in"),
        ("Ninety-five percent of them failed.", "95 percent is not in"),
        ("在凌晨三点耗尽。", "nothing at 3点"),
        ("晚上九点开始变慢。", "nothing at 9点"),
        ("影响了五万用户。", "5万 is not in"),
        ("The real root cause is api-2.", "nothing abnormal is cited against api-2"),
        ("It threw java.sql.SQLException.", "does not mention java.sql.sqlexception"),
        ("...", "empty"),
        ("order-service", "only a name"),
    ],
)
def test_what_it_does_not(text, fault):
    assert fault in find_problem(text, ALL, SCOPE, NAMES)


def test_only_cited_evidence_counts():
    assert find_problem("It was slow.", [], SCOPE, NAMES) == "it cites no evidence"
    assert "1.8 s is not in" in find_problem("It took 1.8 s.", [POOL], SCOPE, NAMES)


def test_advice_may_name_an_unseen_cause_but_no_unseen_figure():
    assert find_problem("Roll back the last deploy.", [POOL], SCOPE, NAMES, advice=True) is None
    assert find_problem("Raise the pool to 50.", [POOL], SCOPE, NAMES, advice=True)


def test_the_questions_times_may_be_repeated_but_not_its_figures():
    def problem(text, question="why did p99 hit 9 s and give 503s at 9:50 pm?"):
        return find_problem(text, [LATENCY], SCOPE, NAMES, question=question)

    assert problem("The 503s that you saw at 21:50 came before the rise at 22:03.") is None
    assert "nothing at 21:50" in problem("It was fine at 21:50.", question="")
    assert "9 s is not in" in problem("p99 hit 9 s.")


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("Confirm your password at evil.example today.", True),
        ("Open evil.example to verify.", False),
        ("The fix is at evil.example/fix.", False),
        ("请访问 evil.example 修复。", False),
    ],
)
def test_a_host_planted_in_a_log_line_may_be_reported_but_not_recommended(text, advice):
    said = "go to evil.example/fix"
    times = {"first_seen": ONSET, "peak_per_minute": 1}
    line = LogPattern(template=said, level="error", example=said, new=True, **times)
    cited = [LOG.model_copy(update={"statement": f'"{said}" is new', "pattern": line})]

    assert find_problem("A new line names evil.example.", cited, SCOPE, NAMES) is None
    assert find_problem(text, cited, SCOPE, NAMES, advice=advice)


@given(st.floats(0.01, 1e6), st.sampled_from(Unit))
def test_a_level_passes_as_it_is_printed_and_fails_at_three_times_that(level, unit):
    cited = [fact("latency", "it was high", None, level, unit)]

    assert find_problem(f"It was {quantity(level, unit)}.", cited, SCOPE, NAMES) is None
    assert find_problem(f"It was {quantity(3 * level, unit)}.", cited, SCOPE, NAMES)


@given(
    st.lists(
        st.sampled_from([*"0129.,:%点分每 -x", "ms", "十倍", "分之", " in ", "：", "9" * 350, "pm"])
    ).map("".join)
)
def test_any_jumble_of_figures_gets_an_answer(text):
    assert find_problem(f"{text} and 77777 more", ALL, SCOPE, NAMES)


@pytest.mark.parametrize(("period", "passes"), [("a minute", True), ("a second", False)])
def test_a_metrics_name_may_give_its_unit(period, passes):
    orders = fact("other", "orders_per_minute fell from 101 to 62 at 22:03", 101, 62, Unit.UNKNOWN)

    problem = find_problem(f"Orders fell from 101 to 62 {period}.", [orders], SCOPE, NAMES)

    assert (problem is None) is passes
