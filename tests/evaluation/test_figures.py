import io

import pytest

from opsagent.app.options import RunOptions
from opsagent.domain.diagnosis import Confidence, Kind, Suspect, Verdict
from opsagent.domain.scorecard import CaseResult, Scorecard, ScoredSuspect, figures_of
from opsagent.evaluation.cases import CaseQuestion
from opsagent.evaluation.run import CaseJob, attempt_case, is_service
from opsagent.render.scorecard import scorecard_text
from tests.support.telemetry import ONSET


def outcome(truth, verdict, rank=None, confidence="low", folder="set", **more):
    return CaseResult(
        name=f"{folder}/case",
        folder=folder,
        path="",
        faulty=bool(truth),
        truth=truth,
        verdict=verdict and Verdict(verdict),
        suspects=(ScoredSuspect("api", Kind.CPU, Confidence(confidence)),),
        rank=rank,
        **more,
    )


def test_each_figure_counts_its_own_cases():
    cases = [
        outcome("api", "incident", 1, "high", onset_error=-30),
        outcome("api", "inconclusive", 1, onset_error=10),
        outcome("db", "incident", 3, "high"),
        outcome("db", "incident", 4),
        outcome("db", None),
        outcome(None, "incident", confidence="high"),
        outcome(None, "inconclusive"),
        outcome(None, "healthy"),
    ]

    figures = figures_of(cases)

    assert [case.miss for case in cases[:3]] == [None, "no-alarm", "wrong-service"]
    assert [case.miss for case in cases[4:]] == ["no-report", "false-alarm", "not-healthy", None]
    assert (figures.first, figures.first_three, figures.detected) == ((2, 5), (3, 5), (3, 5))
    assert (figures.false_alarms, figures.called_healthy) == ((1, 3), (1, 3))
    assert (figures.right_when_high, figures.says_high) == ((1, 3), (2, 5))
    assert (figures.right, figures.onset_error) == ((2, 8), (20, 30, 2))


@pytest.mark.parametrize(
    ("truth", "fields", "matches"),
    [
        ("API", {}, True),
        ("ａｐｉ.", {}, True),
        ("api-db", {}, False),
        ("shop/api", {}, True),
        ("shop/api", {"labels": {"namespace": "shop"}}, True),
        ("shop/api", {"labels": {"namespace": "test"}}, False),
        ("shop/api", {"full_name": "test/api"}, False),
        ("eu/shop/api", {"labels": {"cluster": "us", "namespace": "shop"}}, False),
        ("api", {"full_name": "test/api"}, True),
    ],
)
def test_a_namespace_must_agree_where_there_is_one(truth, fields, matches):
    suspect = Suspect(service="api", kind="cpu", confidence="low", evidence=(), **fields)

    assert is_service(suspect, truth) is matches


def test_what_it_is_told_of_the_time(add_case):
    folder = add_case("one")

    def focus(when):
        question = CaseQuestion("what broke at 2026-02-10 11:30?", at=ONSET)
        return attempt_case(CaseJob(folder, question, when, RunOptions())).report.scope.focus

    assert focus("exact") == ONSET
    assert abs(focus("vague") - ONSET) in (60, 120)
    assert len({focus("vague") for _ in range(4)}) == 1
    assert focus("none") is None


class Screen(io.StringIO):
    def isatty(self):
        return True


def test_many_folders_fit_a_narrow_screen(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "unknown")
    folders = [f"team-number-{n}" for n in range(9)]
    cases = [outcome("db", "incident", folder=folder) for folder in folders]

    lines = scorecard_text(Scorecard(cases, None, "exact", 1), Screen()).splitlines()

    assert max(map(len, lines)) <= 80
    assert all(sum(folder in line for line in lines) == 2 for folder in folders)
    assert "no model" in lines[0]
