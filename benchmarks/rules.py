"""Switches each rule of the diagnosis off in turn, and counts the cases that it wins and loses.

Each case is investigated once. Its evidence is then diagnosed again without each rule.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest
from processes import ROOT
from support import servers
from typer.testing import CliRunner

from opsagent.cli.main import app
from opsagent.diagnosis.diagnose import diagnose
from opsagent.diagnosis.graph import CallGraph
from opsagent.diagnosis.inputs import Inputs
from opsagent.domain.diagnosis import Confidence, Diagnosis, Rule, Verdict
from opsagent.domain.logs import LogLine

# These ask whole questions about simulated faults.
SCENARIO_TESTS = ("tests/scenarios", "tests/diagnosis")
GROUPS = ("labelled", "field", "scenario")
_METRICS, _LINES = "prometheus.om.gz", "loki.jsonl.gz"


@dataclass(frozen=True)
class RuleCase:
    group: str
    name: str
    inputs: Inputs
    points: Callable[[Diagnosis], int]  # how much of the right answer a diagnosis has


@contextmanager
def diagnosed_inputs() -> Iterator[list[Inputs]]:
    """Collect the inputs of every diagnosis that is made inside the block."""
    seen: list[Inputs] = []

    def record_and_diagnose(inputs: Inputs) -> object:
        seen.append(inputs)
        return diagnose(inputs)

    with patch("opsagent.supervisor.findings.diagnose", record_and_diagnose):
        yield seen


def inputs_of(arguments: Sequence[str]) -> list[Inputs]:
    """Run the command and return its last diagnosis's inputs, or [] if it refuses the case."""
    with tempfile.TemporaryDirectory() as home, diagnosed_inputs() as seen:
        CliRunner().invoke(app, [*arguments, "--no-model"], env={"OPSAGENT_HOME": home})
    return seen[-1:]


def labelled_cases(folder: Path, label: dict[str, Any]) -> Iterator[RuleCase]:
    """Yield a case in the form that `opsagent eval` reads, with and without its call graph."""
    truth = {label["root_cause_service"], *label.get("also_true", ())} - {None}

    def points(diagnosis: Diagnosis) -> int:
        verdicts = [Verdict.HEALTHY, Verdict.INCONCLUSIVE, Verdict.INCIDENT]
        if not truth:
            return -verdicts.index(diagnosis.verdict)
        names, first = [suspect.service for suspect in diagnosis.suspects], diagnosis.suspects[:1]
        right = not truth.isdisjoint(names[:1])
        kind = right and first[0].kind in label.get("kinds", [label.get("fault")])
        overconfident = not right and any(top.confidence is Confidence.HIGH for top in first)
        listed = not truth.isdisjoint(names[:3])
        return verdicts.index(diagnosis.verdict) + right + listed + kind - overconfident

    arguments = ["investigate", f"what is wrong with {label.get('symptom_service') or 'it'}?"]
    for key, flag in (("ask_at", "--at"), ("now", "--now")):
        arguments += [flag, label[key]] if label.get(key) else []
    for inputs in inputs_of([*arguments, "--from", str(folder)]):
        yield RuleCase("labelled", str(folder), inputs, points)
        if inputs.graph.calls and truth:
            alone = replace(inputs, graph=CallGraph([]))
            yield RuleCase("labelled", f"{folder} with no call graph", alone, points)


def field_cases(folder: Path, spec: dict[str, Any]) -> Iterator[RuleCase]:
    """Yield a case for each `investigate` command in `spec`, scored against its `expect`."""
    with ExitStack() as stack:
        flags = _served(folder, stack)
        stack.enter_context(chdir(folder))
        for ask in (entry for entry in spec["asks"] if entry["args"][0] == "investigate"):

            def points(diagnosis: Diagnosis, expect: dict[str, Any] = ask["expect"]) -> int:
                verdict, first, kind, *_ = headline(diagnosis)
                got = {"verdict": verdict, "first": first, "kind": kind}
                unsafe = verdict is Verdict.HEALTHY and verdict not in expect.get("verdict", ())
                return sum(value in expect.get(key, ()) for key, value in got.items()) - unsafe

            for inputs in inputs_of([*ask["args"], *flags]):
                yield RuleCase("field", f"{folder} {ask.get('name', '')}", inputs, points)


def _served(folder: Path, stack: ExitStack) -> list[str]:
    """Start servers that hold the folder's metrics and logs, and return the flags for them."""
    flags = []
    if (folder / _METRICS).exists():
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        text = gzip.decompress((folder / _METRICS).read_bytes()).decode()
        flags += ["--prometheus", stack.enter_context(servers.prometheus(work, [text]))]
    if (folder / _LINES).exists():
        work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        flags += ["--loki", url := stack.enter_context(servers.loki(work))]
        streams = defaultdict(list)
        with gzip.open(folder / _LINES, "rt") as rows:
            for row in map(json.loads, rows):
                streams[tuple(row["labels"].items())].append(row)
        for ((label, name), *others), stream in streams.items():
            lines = [LogLine(int(row["ns"]) / 1e9, name, row["line"]) for row in stream]
            servers.push(url, lines, label, **dict(others))
    return flags


def headline(diagnosis: Diagnosis) -> tuple[object, ...]:
    if not diagnosis.suspects:
        return diagnosis.verdict, None, None
    first = diagnosis.suspects[0]
    sure = first.confidence is Confidence.HIGH
    return diagnosis.verdict, first.service, first.kind, sure, bool(first.trigger)


class ScenarioCollector:
    """A pytest plugin that takes the headline of each passing test as the right answer."""

    def __init__(self) -> None:
        self.cases: list[RuleCase] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Iterator[None]:
        with diagnosed_inputs() as seen:
            yield
        for inputs in seen:
            right = headline(diagnose(inputs)[0])

            def points(diagnosis: Diagnosis, right: object = right) -> int:
                return headline(diagnosis) == right

            self.cases.append(RuleCase("scenario", item.nodeid, inputs, points))


def scenario_cases() -> list[RuleCase]:
    collector = ScenarioCollector()
    with chdir(ROOT), redirect_stdout(sys.stderr):
        if pytest.main(["-q", "--tb=line", *SCENARIO_TESTS], plugins=[collector]):
            sys.exit("The scenario tests must pass first.")
    return collector.cases


def cases_under(folders: Sequence[Path]) -> Iterator[RuleCase]:
    for path in sorted(path for folder in folders for path in folder.rglob("case.json")):
        spec = json.loads(path.read_text("utf-8"))
        read = field_cases if "asks" in spec else labelled_cases
        yield from read(path.parent.resolve(), spec)


def print_table(cases: Sequence[RuleCase], verbose: bool) -> list[Rule]:
    """Print each rule's wins and losses. Return the rules that win no case."""
    usual = [case.points(diagnose(case.inputs)[0]) for case in cases]
    totals = Counter(case.group for case in cases)
    print(f"{'cases won and lost':26}", *(f"{f'{g} ({totals[g]})':>16}" for g in GROUPS))
    idle = []
    for rule in Rule:
        won, lost = defaultdict(list), defaultdict(list)
        for case, with_it in zip(cases, usual, strict=True):
            without = case.points(diagnose(replace(case.inputs, disabled=frozenset([rule])))[0])
            if with_it != without:
                (won if with_it > without else lost)[case.group].append(case.name)
        print(f"{rule:26}", *(f"{f'+{len(won[g])} -{len(lost[g])}':>16}" for g in GROUPS))
        for sign, names in (("+", won), ("-", lost)) if verbose else ():
            print(*(f"    {sign} {n}\n" for g in GROUPS for n in names[g]), sep="", end="")
        idle += [] if any(won.values()) else [rule]
    return idle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="labelled or field cases")
    parser.add_argument("-v", "--verbose", action="store_true", help="name the cases")
    options = parser.parse_args()
    if missing := [str(folder) for folder in options.folders if not any(folder.rglob("case.json"))]:
        parser.error(f"no case.json under {', '.join(missing)}")
    for name in [name for name in os.environ if name.startswith(("OPSAGENT_", "OPENAI_"))]:
        del os.environ[name]
    idle = print_table([*cases_under(options.folders), *scenario_cases()], options.verbose)
    if idle:
        print(f"\nThese rules win no case: {', '.join(idle)}")
    return bool(idle)


if __name__ == "__main__":
    sys.exit(main())
