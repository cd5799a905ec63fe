"""All that lies outside a conversation. Each role uses its own part of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol
from zoneinfo import ZoneInfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.focus import Defaults
from opsagent.domain.diagnosis import Kind
from opsagent.domain.events import Context
from opsagent.domain.evidence import Firing
from opsagent.domain.report import PastIncident, Report, RunbookSection
from opsagent.domain.scope import Scope
from opsagent.errors import SourceError
from opsagent.settings.schema import Settings
from opsagent.sources.protocols import Sources
from opsagent.timeparse.grammar import AskedTime


@dataclass(frozen=True, slots=True)
class ResolvedScope:
    """Sources that are ready for one question, and what that question is about."""

    sources: Sources  # masked
    scope: Scope
    names: ServiceNames
    now: float

    def check_sources(self, context: Context) -> None:
        """A server that is down lists no services either. Asked again, it says what is wrong."""
        for source in self.sources.all:
            if source.services(self.scope.with_baseline, context):
                raise SourceError(f"{source.name} was slow to list its services.", "Ask again.")


class ConversationBackend(Protocol):
    @property
    def settings(self) -> Settings: ...

    @property
    def mask(self) -> Callable[[str], str]: ...

    def clock(self, defaults: Defaults) -> tuple[float, ZoneInfo]:
        """The present and the zone. Raises `UsageError` for a zone that does not exist."""

    def connected(self) -> list[str]:
        """The names of the sources, runbook folders and model. Asks no server."""

    def locate(self, question: str, defaults: Defaults, context: Context) -> ResolvedScope:
        """Lists the services. Raises `UsageError` with no source, or for an unreadable time."""

    def investigate(
        self, question: str, defaults: Defaults, context: Context, when: AskedTime | None = None
    ) -> Report:
        """As `opsagent investigate` does, but unsaved. `when` overrides any time in its words."""

    def filed(self, report: Report) -> Report:
        """Saves it in the history, and adds similar past incidents."""

    def firing(self, context: Context) -> Firing | None:
        """What fires in Alertmanager, if one is configured."""

    def has_runbooks(self) -> bool:
        """Whether any folder is named."""

    def runbook_files(self, context: Context) -> list[str]: ...

    def runbook_sections(self, words: str, most: int, context: Context) -> list[RunbookSection]:
        """Good matches only, best first."""

    def past_incidents(
        self, words: str, services: Sequence[str], kind: Kind | None, most: int, context: Context
    ) -> list[PastIncident]:
        """Of this context: good matches only, best first. With nothing to match, the latest."""

    def past_incident(self, id_: str, context: Context) -> PastIncident | None: ...
