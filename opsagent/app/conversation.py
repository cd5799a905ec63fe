"""Starts or resumes a conversation, and gives it its sources."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from zoneinfo import ZoneInfo

from opsagent.app.history import (
    described,
    file_names,
    find,
    memory_store,
    save_report,
    search_incidents,
    search_runbooks,
)
from opsagent.app.investigation import traced
from opsagent.app.runtime import (
    OpenSources,
    Runtime,
    ShowReading,
    alertmanager,
    skill_folders,
    unseen,
)
from opsagent.conversation.conversation import Conversation, Voices
from opsagent.conversation.state import Defaults, ResolvedScope
from opsagent.domain.diagnosis import Kind
from opsagent.domain.events import Context
from opsagent.domain.evidence import Firing
from opsagent.domain.report import PastIncident, Report, RunbookSection
from opsagent.settings.schema import Settings
from opsagent.sources.masked import masked
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS, Request, find_scope
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, without_times
from opsagent.timeparse.zones import read_zone


class RuntimeBackend:
    def __init__(
        self, desk: Runtime, times: TimeFlags, showing: ShowReading = unseen, *, chat: bool = False
    ) -> None:
        """In a `chat`, the flags give the time only of those questions that have none."""
        self._chat = chat
        self._desk, self._times, self._lock = desk, times, threading.Lock()
        # A question for the runbooks should not wait for the servers' clients to load.
        local = desk.choices.paths or desk.choices.demo
        self._local = desk.open(showing) if local else None
        self._replayed = self._local.replayed if self._local else None

    @property
    def settings(self) -> Settings:
        return self._desk.settings

    @property
    def mask(self) -> Callable[[str], str]:
        return self._desk.mask

    def clock(self, defaults: Defaults) -> tuple[float, ZoneInfo]:
        now, zone = self._desk.clock(self._replayed)
        return now, read_zone(defaults.zone) if defaults.zone else zone

    def connected(self) -> list[str]:
        names = [source.name for source in (self._local or self._desk.open()).sources.all]
        names += described(self._desk)
        names += [f"the model {self.settings.model}"] if self.settings.model else []
        return list(dict.fromkeys(map(self.mask, names)))

    def locate(self, question: str, defaults: Defaults, context: Context) -> ResolvedScope:
        opened = self._open()
        sources = masked(opened.sources, self.mask)
        request = self._request(question, defaults, opened)
        share = min(0.5, MAX_SCOPING_SECONDS / context.deadline.seconds)
        with replace(context, gaps=[]).sooner(share) as hurried:
            scoped = find_scope(request, sources, self.settings.aliases, hurried)
        if scoped.unreadable_time:
            raise scoped.unreadable_time
        context.gaps += scoped.gaps
        return ResolvedScope(sources, scoped.scope, scoped.names, opened.now)

    def investigate(
        self, question: str, defaults: Defaults, context: Context, when: AskedTime | None = None
    ) -> Report:
        from opsagent.app.investigation import investigation_of

        opened = self._open()
        request = self._request(question, defaults, opened)
        if self._chat or request.time == TimeFlags():
            request = replace(request, when=when)
        return investigation_of(self._desk, opened, request).unfiled(context.emit, context.deadline)

    def filed(self, report: Report) -> Report:
        return save_report(report, self._desk)

    def firing(self, context: Context) -> Firing | None:
        from opsagent.app.inspection import firing

        has_one = self._desk.choices.demo or alertmanager(self.settings, self._desk.mask)
        return firing(self._desk, context) if has_one else None

    def has_runbooks(self) -> bool:
        return bool(described(self._desk))

    def runbook_files(self, context: Context) -> list[str]:
        return file_names(self._desk, context)

    def runbook_sections(self, words: str, most: int, context: Context) -> list[RunbookSection]:
        return search_runbooks(self._desk, words, most, context)

    def past_incidents(
        self, words: str, services: Sequence[str], kind: Kind | None, most: int, context: Context
    ) -> list[PastIncident]:
        return search_incidents(self._desk, words, services, kind, most, context)

    def past_incident(self, id_: str, context: Context) -> PastIncident | None:
        return find(self._desk, id_, context)

    def _open(self) -> OpenSources:
        """Servers keep what they learn of one span, so each use gets new ones. Files stay read."""
        if self._local and self._desk.choices.paths and not self._replayed:
            return replace(self._local, now=self._desk.clock(None)[0])
        with self._lock:
            return self._desk.open_some()

    def _request(self, question: str, defaults: Defaults, opened: OpenSources) -> Request:
        has_its_own = self._chat and (defaults.window or without_times(question) != question)
        request = self._desk.request(question, TimeFlags() if has_its_own else self._times, opened)
        zone = read_zone(defaults.zone) if defaults.zone else request.zone
        return replace(
            request, zone=zone, usual_services=defaults.services, usual_window=defaults.window
        )


def converse(
    desk: Runtime,
    name: str | None,
    times: TimeFlags,
    warn: Callable[[str], None],
    showing: ShowReading = unseen,
    *,
    chat: bool = False,
) -> Conversation:
    engage = _engagement(desk) if desk.settings.model else None
    bench = RuntimeBackend(desk, times, showing, chat=chat)
    return Conversation(bench, memory_store(desk, name, warn), engage, watch=partial(traced, desk))


def _engagement(desk: Runtime) -> Callable[[], Voices]:
    from opsagent.agents.skills import Skills
    from opsagent.conversation.state import RoleModel
    from opsagent.llm.client import Client
    from opsagent.llm.session import Session

    client = Client(desk.settings, desk.mask)
    skills = Skills(skill_folders(desk.settings, desk.roster), desk.mask)

    def engage() -> Voices:
        session = Session(client, desk.mask)
        return lambda role, memory, context: RoleModel(str(role), memory, session, skills, context)

    return engage
