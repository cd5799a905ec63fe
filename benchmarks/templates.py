"""Measures how well log templates group loghub's labelled samples.

FOLDER is a copy of https://github.com/logpai/loghub. A line is grouped correctly if its template
holds exactly the lines that share its label.
"""

import argparse
import csv
import sys
from collections import defaultdict
from pathlib import Path
from statistics import mean

from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.logs.levels import Level
from opsagent.analysis.logs.templates import mine_templates

MIN_ACCURACY = 0.82
SAMPLES = 16
SUFFIX = "_2k.log_structured.csv"


def grouping_accuracy(sample: Path) -> float:
    with sample.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    labelled: defaultdict[str, set[float]] = defaultdict(set)
    events = []
    for number, row in enumerate(rows):
        labelled[row["EventId"]].add(number)
        # The time only identifies the row. No level or component helps to tell rows apart.
        events.append(LogEvent(number, "", Level.UNKNOWN, row["Content"], None, "", row["Content"]))
    mined = {frozenset(event.time for event in t.events) for t in mine_templates(events)}
    return sum(len(group) for group in labelled.values() if group in mined) / len(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    folder = parser.parse_args().folder
    samples = sorted(folder.rglob(f"*{SUFFIX}"))
    if len(samples) != SAMPLES:
        parser.error(f"{folder} has {len(samples)} files named *{SUFFIX}, and loghub has {SAMPLES}")
    accuracies = [grouping_accuracy(sample) for sample in samples]
    for sample, accuracy in zip(samples, accuracies, strict=True):
        print(f"{sample.name.removesuffix(SUFFIX):<12} {accuracy:.3f}")
    print(f"{'Mean':<12} {mean(accuracies):.3f} (target: at least {MIN_ACCURACY})")
    return int(mean(accuracies) < MIN_ACCURACY)


if __name__ == "__main__":
    sys.exit(main())
