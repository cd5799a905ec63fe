"""Writes the parts of docs/ that come from the running product."""

import io
import json
import re
from functools import partial
from pathlib import Path

from rich.console import Console
from typer.testing import CliRunner

import opsagent
from opsagent.cli.main import SUMMARIES, build_command
from opsagent.cli.main import app as command
from opsagent.domain.answer import Answer
from opsagent.domain.report import Report
from opsagent.render.terminal import WIDTH, report_view

DOCS = Path(__file__).parents[1] / "docs"
QUESTION = "why was order-service slow last night at 22:00?"


def picture() -> str:
    report = opsagent.investigate(
        QUESTION, demo=True, tz="Europe/Berlin", now="2026-03-11T09:00", no_model=True
    )
    console = Console(width=WIDTH, record=True, file=io.StringIO())
    console.print(report_view(report, WIDTH, verbose=False))
    svg = console.export_svg(title=f'opsagent investigate "{QUESTION}" --demo', unique_id="report")
    # An image may not load web fonts anyway.
    return re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL)


def flags() -> str:
    page = "# Flags\n\n<!-- Written by `make docs`. -->\n\n"
    page += "This page shows the output of `opsagent COMMAND --help` for every command.\n"
    pages = [[]]
    for name in SUMMARIES:
        pages += [
            [name],
            *([name, inner] for inner in getattr(build_command(name), "commands", ())),
        ]
    for words in pages:
        arguments = [*words, "--help"]
        shown = CliRunner().invoke(command, arguments, prog_name="opsagent", terminal_width=100)
        page += f"\n## {' '.join(['opsagent', *words])}\n\n```text\n{shown.stdout}```\n"
    return page


def schema(document: type[Report | Answer]) -> str:
    return json.dumps(document.model_json_schema(mode="serialization"), indent=2) + "\n"


GENERATED = {
    "report.svg": picture,
    "reference/flags.md": flags,
    "report.schema.json": partial(schema, Report),
    "answer.schema.json": partial(schema, Answer),
}

if __name__ == "__main__":
    for name, generate in GENERATED.items():
        (DOCS / name).write_text(generate(), "utf-8")
