"""What a team already knows: its runbooks, and its past incidents."""

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from opsagent.domain.diagnosis import Kind, Verdict
from opsagent.domain.model import Model
from opsagent.util.units import Instant


class RunbookSection(Model):
    file: str
    heading: str  # with those above it: "Order service > Pool exhausted"
    line: int
    text: str

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}, {self.heading}"


class PastIncident(Model):
    id: str
    time: Instant  # its onset, or else the start of its window
    verdict: Verdict
    service: str | None = None
    kind: Kind | None = None
    summary: str
    # From `history resolve`.
    cause: str | None = None
    fix: str | None = None
    # Its abnormal log templates, where it was looked up for a question. No report holds them.
    logs: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True)
