"""Shows a report in its own language: fixed labels from a table, sentences from the report."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.resources import files
from typing import TypeVar

from opsagent.domain.model import Model
from opsagent.domain.report import Report
from opsagent.util.units import counted, listed

_LANGUAGE = ContextVar("language", default="en")

_Item = TypeVar("_Item", bound=Model)


@contextmanager
def in_its_language(report: Report) -> Iterator[Report]:
    """Yield the report with its sentences translated. Inside the block, `say` translates too."""
    token = _LANGUAGE.set(report.model.language if report.model else "en")
    try:
        yield _translated(report)
    finally:
        _LANGUAGE.reset(token)


def language() -> str:
    return _LANGUAGE.get()


def say(label: str, **values: object) -> str:
    """Return a fixed label in the current language, with the values in its placeholders."""
    text = label if language() == "en" else _labels().get(label, label)
    return text.format(**values) if values else text


def say_count(count: int, noun: str, plural: str = "") -> str:
    return counted(count, noun, plural) if language() == "en" else f"{count:,} {say(noun)}"


def say_list(words: list[str]) -> str:
    return listed(words) if language() == "en" else "、".join(words)


@cache
def _labels() -> Mapping[str, str]:
    return tomllib.loads(files(__package__).joinpath("chinese.toml").read_text("utf-8"))


def _translated(report: Report) -> Report:
    if not (report.model and report.model.translations):
        return report
    said = {translation.source: translation.text for translation in report.model.translations}

    def each(items: Sequence[_Item], field: str) -> tuple[_Item, ...]:
        return tuple(
            item.model_copy(update={field: said.get(text := getattr(item, field), text)})
            for item in items
        )

    coverage = (
        row.model_copy(update={"unchecked": {k: said.get(v, v) for k, v in row.unchecked.items()}})
        for row in report.coverage
    )
    lists = ("impact", "timeline", "inferences", "ruled_out", "actions", "gaps")
    return report.model_copy(
        update={
            "summary": said.get(report.summary, report.summary),
            "evidence": each(each(report.evidence, "statement"), "measure"),
            "coverage": tuple(coverage),
            **{name: each(getattr(report, name), "text") for name in lists},
        }
    )
