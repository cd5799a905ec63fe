"""The scope of a conversation: the one thing that its roles have in common."""

from zoneinfo import ZoneInfo

from opsagent.domain.diagnosis import Kind
from opsagent.domain.model import Model
from opsagent.domain.scope import Scope


class Defaults(Model):
    """What a question means where it does not say. Only reception changes them, when told to."""

    services: tuple[str, ...] = ()
    window: str | None = None  # in a question's words, read anew each time: "last 2 hours"
    zone: str | None = None


class CurrentSubject(Model):
    """What "it" and "then" mean: the service, time and trouble that were last talked about."""

    services: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    kind: Kind | None = None
    incident: str | None = None  # its id in the history


class Focus(Model):
    defaults: Defaults = Defaults()
    subject: CurrentSubject = CurrentSubject()
    trouble: CurrentSubject = (
        CurrentSubject()
    )  # the subject, were it not for questions for a number

    def describe(self, zone: ZoneInfo) -> str:
        defaults, subject, then = self.defaults, self.subject, None
        if (start := subject.start) is not None and (end := subject.end) is not None:
            then = Scope(start=start, end=end, baseline_start=start, timezone=zone.key).describe()
        it = filter(None, [*subject.services, subject.kind, subject.incident])
        rows = {
            "Service": ", ".join(defaults.services),
            "Window": defaults.window,
            "Zone": zone.key,
            '"It"': ", ".join(it),
            '"Then"': then,
        }
        return "\n".join(f"{name:<8} {value or 'not set'}" for name, value in rows.items())
