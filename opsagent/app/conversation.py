"""Starts or resumes a conversation, and connects it to the sources, runbooks and history."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from zoneinfo import ZoneInfo

from opsagent.app import history, runbooks
from opsagent.app.investigation import run_request
from opsagent.app.runtime import OpenSources, Runtime, skill_folders
from opsagent.app.tracing import traced
from opsagent.conversation.conversation import Conversation, RoleModelFactory
from opsagent.conversation.state import Defaults, InMemoryStore, MemoryStore, ResolvedScope
from opsagent.domain.answer import Answer
from opsagent.domain.diagnosis import Kind
from opsagent.domain.events import Context
from opsagent.domain.evidence import FiringAlerts
from opsagent.domain.report import PastIncident, Report, RunbookSection
from opsagent.errors import UsageError
from opsagent.settings.schema import Settings
from opsagent.sources.masked import mask_sources
from opsagent.store.conversations import ConversationKey, DatabaseMemoryStore
from opsagent.supervisor.scope import MAX_SCOPING_SECONDS, Request, find_scope
from opsagent.timeparse.grammar import AskedTime
from opsagent.timeparse.parse import TimeFlags, without_times
from opsagent.timeparse.zones import read_zone
from opsagent.util.concurrency import Deadline

_MAX_NAME_LENGTH = 100

Warn = Callable[[str], None]


def start_conversation(
    runtime: Runtime,
    name: str | None,
    warn: Warn,
    *,
    chat: bool = False,
    cancel: Deadline | None = None,
) -> Conversation:
    """Start a conversation, or resume the one that has this name.

    In a `chat`, the time flags apply only to questions that name no time.
    """
    role_models = _role_models(runtime) if runtime.settings.model else None
    backend = RuntimeBackend(runtime, chat=chat)
    store = memory_store(runtime, name, warn)
    store = _CancellableStore(store, cancel) if cancel else store
    return Conversation(backend, store, role_models, watch=partial(traced, runtime))


def ask(runtime: Runtime, question: str, name: str | None, warn: Warn, cancel: Deadline) -> Answer:
    """Answer one question for a caller who may hang up, which cancels `cancel`."""
    conversation = start_conversation(runtime, name, warn, cancel=cancel)
    with Deadline.all_within(cancel):
        return conversation.ask(question)


def memory_store(runtime: Runtime, name: str | None, warn: Warn) -> MemoryStore:
    """Return where a conversation is remembered: in the store if it has a name."""
    if name is None:
        return InMemoryStore()
    name = name.strip()
    # Two names could become the same one once they are masked.
    is_plain = name.isprintable() and runtime.mask(name) == name
    if not (0 < len(name) <= _MAX_NAME_LENGTH and is_plain):
        raise UsageError(
            f"--conversation needs a name of 1 to {_MAX_NAME_LENGTH} characters, with no secret or "
            "e-mail address in it.",
            "Give one such as night-shift.",
        )
    key = ConversationKey(runtime.context_name, runtime.simulated, name)
    return DatabaseMemoryStore(history.database(), key, warn, runtime.mask)


@dataclass(frozen=True, slots=True)
class _CancellableStore:
    """Saves nothing after a cancel, so that an answer that nobody got is not remembered."""

    store: MemoryStore
    cancel: Deadline

    def load(self, owner: str) -> str | None:
        return self.store.load(owner)

    def save(self, texts: dict[str, str]) -> None:
        self.cancel.check()
        self.store.save(texts)


class RuntimeBackend:
    """The `ConversationBackend` that reads the runtime's sources, runbooks and history."""

    def __init__(self, runtime: Runtime, *, chat: bool = False) -> None:
        self._runtime, self._chat, self._lock = runtime, chat, threading.Lock()
        # A question for the runbooks should not wait for the servers' clients to load.
        is_local = runtime.options.paths or runtime.options.demo
        self._local = runtime.open_sources() if is_local else None
        self._replayed = self._local.replayed if self._local else None

    @property
    def settings(self) -> Settings:
        return self._runtime.settings

    @property
    def mask(self) -> Callable[[str], str]:
        return self._runtime.mask

    def clock(self, defaults: Defaults) -> tuple[float, ZoneInfo]:
        now, zone = self._runtime.clock(self._replayed)
        return now, read_zone(defaults.zone) if defaults.zone else zone

    def connected(self) -> list[str]:
        opened = self._local or self._runtime.open_sources()
        names = [source.name for source in opened.sources.all]
        names += runbooks.describe_runbooks(self._runtime)
        names += [f"the model {self.settings.model}"] if self.settings.model else []
        return list(dict.fromkeys(map(self.mask, names)))

    def locate(self, question: str, defaults: Defaults, context: Context) -> ResolvedScope:
        opened = self._open()
        sources = mask_sources(opened.sources, self.mask)
        request = self._request(question, defaults, opened)
        share = min(0.5, MAX_SCOPING_SECONDS / context.deadline.seconds)
        with replace(context, gaps=[]).sooner(share) as brief:
            scoped = find_scope(request, sources, self.settings.aliases, brief)
        if scoped.unreadable_time:
            raise scoped.unreadable_time
        context.gaps += scoped.gaps
        listing = (
            entry.id
            for entry, agent in self._runtime.plugins.working()
            if agent.lists_changes and "version" in agent.record.model_fields
        )
        feeds = [feed for id_ in listing for feed in sources.feeds.get(id_, ())]
        return ResolvedScope(sources, scoped.scope, scoped.names, opened.now, feeds)

    def investigate(
        self, question: str, defaults: Defaults, context: Context, when: AskedTime | None = None
    ) -> Report:
        opened = self._open()
        request = self._request(question, defaults, opened)
        if self._chat or request.time == TimeFlags():
            request = replace(request, when=when)
        return run_request(
            self._runtime, opened, request, listener=context.emit, cancel=context.deadline
        )

    def save_report(self, report: Report) -> Report:
        return history.save_report(report, self._runtime)

    def firing(self, context: Context) -> FiringAlerts | None:
        from opsagent.app.inspection import firing_alerts

        has_alerts = self._runtime.options.demo or self._runtime.alertmanager()
        return firing_alerts(self._runtime, context) if has_alerts else None

    def has_runbooks(self) -> bool:
        return bool(runbooks.describe_runbooks(self._runtime))

    def runbook_files(self, context: Context) -> list[str]:
        return runbooks.runbook_files(self._runtime, context)

    def runbook_sections(self, words: str, limit: int, context: Context) -> list[RunbookSection]:
        return runbooks.search_runbooks(self._runtime, words, limit, context)

    def past_incidents(
        self, words: str, services: Sequence[str], kind: Kind | None, limit: int, context: Context
    ) -> list[PastIncident]:
        return history.search_incidents(self._runtime, words, services, kind, limit, context)

    def past_incident(self, id_: str, context: Context) -> PastIncident | None:
        return history.find_incident(self._runtime, id_, context)

    def _open(self) -> OpenSources:
        """Reuse files, but open servers anew, as their clients cache one window's results."""
        if self._local and self._runtime.options.paths and not self._replayed:
            return replace(self._local, now=self._runtime.clock()[0])
        with self._lock:
            return self._runtime.require_sources()

    def _request(self, question: str, defaults: Defaults, opened: OpenSources) -> Request:
        names_a_time = self._chat and (defaults.window or without_times(question) != question)
        request = self._runtime.request(question, opened)
        zone = read_zone(defaults.zone) if defaults.zone else request.zone
        return replace(
            request,
            time=TimeFlags() if names_a_time else request.time,
            zone=zone,
            default_services=defaults.services,
            default_window=defaults.window,
        )


def _role_models(runtime: Runtime) -> Callable[[], RoleModelFactory]:
    """Return a function that gives the roles a new model session, with its budget, each time."""
    from opsagent.agents.skills import Skills
    from opsagent.conversation.state import RoleModel
    from opsagent.llm.client import Client
    from opsagent.llm.session import Session

    client = Client(runtime.settings, runtime.mask)
    skills = Skills(skill_folders(runtime.settings, runtime.plugins), runtime.mask)

    def new_session() -> RoleModelFactory:
        session = Session(client, runtime.mask)
        return lambda role, memory, context: RoleModel(str(role), memory, session, skills, context)

    return new_session
