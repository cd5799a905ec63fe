"""What is asked, and the scope that comes of it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from zoneinfo import ZoneInfo

from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.evidence import Alert, Gap
from opsagent.domain.scope import Scope
from opsagent.errors import UsageError
from opsagent.sources.recording.location import RecordedRun
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags


@dataclass(frozen=True, slots=True)
class Request:
    question: str
    now: float
    zone: ZoneInfo
    services: tuple[str, ...] = ()
    time: TimeFlags = field(default_factory=TimeFlags)
    namespaces: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    replayed: RecordedRun | None = None
    # A conversation's, for a question that names none.
    usual_services: tuple[str, ...] = ()
    usual_window: str | None = None
    when: AskedTime | None = None  # settled by an earlier question, whatever this one's words say
    alerts: tuple[Alert, ...] = ()  # handed in, and masked
    own_words: bool = True  # false where the question was made from the alerts
    service_labels: tuple[str, ...] = ()  # that the settings name

    def time_flags(self, mask: Callable[[str], str]) -> dict[str, str]:
        return {flag: mask(text) for flag, text in asdict(self.time).items() if text is not None}


@dataclass(frozen=True, slots=True)
class Scoped:
    scope: Scope
    operational: bool
    gaps: tuple[Gap, ...]
    names: ServiceNames
    unreadable_time: UsageError | None  # matters only if the question is taken up after all
    found_nothing: bool = False  # every source answered, and none knows a service
    alerts: tuple[Alert, ...] = ()
    service_labels: tuple[str, ...] = ()
