"""One turn: read the words, measure, and tell; or ask back, or hand on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opsagent.conversation.focus import CurrentSubject
from opsagent.conversation.roles.query.measuring import QueryResults
from opsagent.conversation.roles.query.placing import located, take_places
from opsagent.conversation.roles.query.request import (
    QueryRequest,
    dated,
    followed,
    locate,
    request_of,
)
from opsagent.conversation.roles.query.telling import citations, told
from opsagent.conversation.roles.query.words import (
    QueryWords,
    says,
    split_literals,
    with_recent_length,
)
from opsagent.conversation.turn import Handoff, RoleReply, Turn
from opsagent.conversation.workbench import ResolvedScope
from opsagent.domain.answer import Measurement, Outcome, Part, Role
from opsagent.timeparse.parse import without_times
from opsagent.util.text import one_line
from opsagent.util.units import listed

if TYPE_CHECKING:
    from opsagent.conversation.roles.query.with_model import ModelRequest

_WHICH = (
    "Which number do you want? I can measure latency (p50, p99, mean), error rate, requests, "
    "traffic, CPU, memory, pool use, disk use, lag and restarts, and count or show log lines. "
    "Put text to look for in quotes."
)


def play(turn: Turn) -> RoleReply:
    text, contains = split_literals(turn.question)
    for mark, role in (("why", Role.INVESTIGATOR), ("definition", Role.KNOWLEDGE)):
        if says(mark, text):
            return _handed(turn, Handoff(to=role, question=turn.question[:500]))
    text = with_recent_length(text)
    last = followed(turn, text)
    text = dated(turn, text, last)
    at = locate(turn, text, last)
    words = QueryWords(without_times(text)).read(at.names, bool(contains))
    take_places(words, text, at, turn.bench.settings.context)
    return _QueryTurn(turn, at, text, words, contains, last).reply()


def _handed(turn: Turn, handoff: Handoff) -> RoleReply:
    return RoleReply(
        Part(role=Role.QUERY, question=turn.question, outcome=Outcome.HANDED_OFF), handoff
    )


@dataclass
class _QueryTurn:
    turn: Turn
    at: ResolvedScope
    text: str
    words: QueryWords
    contains: tuple[str, ...]
    last: QueryRequest | None
    remarks: list[str] = field(default_factory=list)
    by_model: bool = False

    @property
    def request(self) -> QueryRequest:
        return request_of(self.turn, self.text, self.words, self.contains, self.at, self.last)

    def reply(self) -> RoleReply:
        words, names = self.words, self.at.names
        if not names.known:
            self.at.check_sources(self.turn.context)
            return self._tell([], ["No service has data in that window."])
        strangers = names.unknown_in(without_times(self.text))
        if strangers and not words.services:
            return self._no_such_service(strangers[0])
        if reply := self._where_or_when():
            return reply
        is_unclear = words.narrower or not self.request.wanted or self._may_name_another()
        if is_unclear and self.turn.voice and (reply := self._consult()):
            return reply
        if words.narrower:
            return self._say(
                Outcome.NOT_COVERED,
                f'I measure whole services, and cannot apply "{one_line(words.narrower, 60)}". '
                "Ask without it; with Prometheus, a model can write such a query.",
            )
        if not self.request.wanted:
            return self._say(Outcome.ASKED_BACK, _WHICH, is_open=bool(words.services))
        if self._may_name_another():
            return self._no_such_service(" ".join(words.unread))
        if words.unread:
            unread = listed([f'"{one_line(word, 40)}"' for word in words.unread])
            self.remarks.append(f"Left out, as no service or signal that I know: {unread}.")
        if says("comparing", self.text):
            self.remarks.append('This is one window. For the other, ask "what about" and its time.')
        found = QueryResults(self.request, self.at, self.turn.context).gather()
        return self._tell(found.measurements, found.remarks)

    def _may_name_another(self) -> bool:
        """Then the service that was last talked about must not answer for it."""
        return bool(self.words.unread and not (self.words.services or self.words.top))

    def _consult(self) -> RoleReply | None:
        from opsagent.conversation.roles.query.with_model import QueryModel

        helper = QueryModel(self.turn, self.at, self.request.window)
        if not (filled := helper.fill(self.request.services)):
            return None
        if filled.handoff and filled.handoff.to is not Role.QUERY and not self.request.wanted:
            return _handed(self.turn, filled.handoff)
        if filled.promql and (measurement := helper.measure(filled.promql)):
            self.by_model = True
            if measurement.figures:
                return self._tell([measurement], [])
            return self._tell([], ["The model's query gave no data in that window."])
        return self._adopt(filled)

    def _adopt(self, filled: "ModelRequest") -> RoleReply | None:
        """A model may translate a name, but not put a service in the place of an unknown one."""
        words, names = self.words, self.at.names
        unread = " ".join(words.unread)
        for name in (one for one in filled.services if not names.resolve(one)):
            if name and name.lower() in unread:
                return self._no_such_service(name)
        services = [found for name in filled.services for found in names.resolve(name)]
        translated = services if not (words.services or unread.isascii()) else []
        adds_signal = bool(filled.quantities and not words.quantities)
        if adds_signal:
            words.quantities, words.overs = filled.quantities, [filled.over]
            words.statistics = [f"p{filled.percentile:g}"] if filled.percentile else []
            words.top = words.top or filled.top
        if adds_signal or translated:
            words.services, words.unread, self.by_model = words.services or translated, [], True
            what = listed([one.name for one in self.request.wanted]) or "a number"
            whose = listed(list(self.request.services)) or "all services"
            self.remarks.append(f"The model read the question as: {what} of {whose}.")
        return None

    def _where_or_when(self) -> RoleReply | None:
        """The number of another place or time would be taken for the one that was asked for."""
        request = self.request
        if request.places and not located(request.services, request.places, self.at):
            place = one_line(" ".join(request.places), 60)
            return self._say(
                Outcome.NOT_COVERED,
                f'No label puts {listed(list(request.services)) or "any service"} in "{place}". '
                "Ask again without the place, or choose it with --context, --namespace or --label.",
            )
        if (event := says("event", self.text)) and without_times(self.text) == self.text:
            text = f'When is "{event[0]}"? Give the time, as in "from 21:00 to 22:00".'
            return self._say(Outcome.ASKED_BACK, text, is_open=True)
        return None

    def _no_such_service(self, name: str) -> RoleReply:
        text = f'No service called "{one_line(name, 60)}" has data in that window.'
        text += f" The nearest: {listed(self.at.names.nearest(name))}. Which do you mean?"
        return self._say(Outcome.ASKED_BACK, text, is_open=True)

    def _say(self, outcome: Outcome, text: str, *, is_open: bool = False) -> RoleReply:
        part = Part(role=Role.QUERY, question=self.turn.question, outcome=outcome, text=text)
        return RoleReply(part, note=self.request.model_copy(update={"is_open": is_open}))

    def _tell(self, measurements: Sequence[Measurement], remarks: list[str]) -> RoleReply:
        request = self.request
        part = Part(
            role=Role.QUERY,
            question=self.turn.question,
            outcome=Outcome.ANSWERED if measurements else Outcome.NOT_COVERED,
            text=told(measurements, remarks + self.remarks, request.window, self.at),
            by_model=self.by_model,
            citations=citations(measurements),
            measurements=tuple(measurements),
        )
        leader = [one.figures[0].service for one in measurements if one.ranked and request.top][:1]
        services, subject = tuple(leader) or request.services, self.turn.focus.subject
        # A number about the service under investigation does not change what "this" is.
        about = subject if services and set(services) <= set(subject.services) else CurrentSubject()
        changes = {"services": services, "start": request.start, "end": request.end}
        return RoleReply(part, note=request, subject=about.model_copy(update=changes))
