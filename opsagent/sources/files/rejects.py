"""Counts the lines of one file that could not be read."""

from dataclasses import dataclass

from opsagent.domain.evidence import Gap
from opsagent.errors import UsageError
from opsagent.sources.files.inputs import Input
from opsagent.util.units import counted

# More unreadable lines than this could hide an incident, so they degrade the report.
_HARMLESS_SHARE = 0.05


class AmbiguousError(ValueError):
    """A value with two readings. Skipping it would lose data, and guessing could mislead."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(problem)
        self.fix = fix


@dataclass
class Rejects:
    source: Input
    noun: str = "line"
    count: int = 0
    first: str = ""

    def add(self, line_number: int, reason: object) -> None:
        if isinstance(reason, AmbiguousError):
            raise UsageError(f"{self.source.name}, line {line_number}: {reason}.", reason.fix)
        self.count += 1
        self.first = self.first or f"line {line_number}: {reason}"

    def notes(self, read: int, fix: str) -> list[Gap]:
        """Mostly bad lines mean that the file is not what it seems."""
        if not self.count:
            return []
        what = f"{counted(self.count, f'unreadable {self.noun}')} of {self.count + read:,}"
        if self.count > read:
            raise UsageError(f"{self.source.name} has {what} ({self.first}).", fix)
        text = f"Skipped {what} in {self.source.short_name} ({self.first})."
        return [Gap(text=text, partial=self.count > max(1, _HARMLESS_SHARE * read))]
