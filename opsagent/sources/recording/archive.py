"""One source's recorded answers: finds them, plays them back, and owns up to what is missing."""

from collections import defaultdict
from collections.abc import Iterable

from opsagent.domain.events import Context
from opsagent.domain.evidence import Gap
from opsagent.errors import OpsagentError, OutOfTimeError, SourceError, ToolRefusedError
from opsagent.sources.recording.format import StoredAnswer, StoredFailure, StoredRequest
from opsagent.sources.recording.translation import ends, span_of
from opsagent.util.units import Span

_ERRORS = {"source": SourceError, "refused": ToolRefusedError, "other": OpsagentError}


class Archive:
    def __init__(
        self,
        name: str,
        side: str,
        answers: Iterable[StoredAnswer],
        shortfalls: list[Gap],
    ) -> None:
        self.name, self._side, self._shortfalls = name, side, shortfalls
        self._answers = [answer for answer in answers if answer.ask.source == side]
        self._by_ask: defaultdict[str, list[StoredAnswer]] = defaultdict(list)
        for answer in self._answers:
            self._by_ask[answer.ask.model_dump_json()].append(answer)

    def find(self, ask: StoredRequest) -> StoredAnswer | None:
        """A request that was made twice gets its outcomes in turn, and then the last again."""
        if not (outcomes := self._by_ask.get(ask.model_dump_json())):
            return None
        return outcomes.pop(0) if len(outcomes) > 1 else outcomes[0]

    def exact(self, ask: StoredRequest, context: Context) -> StoredAnswer | None:
        """Fails as the source did."""
        context.deadline.check()
        context.last_source = self.name
        if answer := self.find(ask):
            self.repeat_gaps([answer], context)
            if answer.failure:
                raise _raised_again(answer.failure, context)
        return answer

    def answered(self, what: str, span: Span | None = None) -> list[StoredAnswer]:
        """Those that did not fail; with a span, those that share some of it."""
        return [
            answer
            for answer in self._answers
            if answer.ask.what == what
            and not answer.failure
            and (span is None or span.within(span_of(answer)).seconds > 0)
        ]

    def services(self, span: Span, context: Context) -> set[str]:
        ask = StoredRequest(source=self._side, what="services", span=ends(span))
        if answer := self.exact(ask, context):
            return set(answer.names)
        if not (answers := self.answered(ask.what, span)):
            text = f"The recording of {self.name} lists no services for that time."
            raise SourceError(text, self._what_failed())
        self.repeat_gaps(answers, context)
        return {name for answer in answers for name in answer.names}

    def repeat_gaps(self, answers: Iterable[StoredAnswer], context: Context) -> None:
        for gap in dict.fromkeys(gap for answer in answers for gap in answer.gaps):
            context.note_gap(gap.text, partial=gap.partial, blind=gap.blind)

    def fall_short(self, how: str, context: Context, *, partial: bool) -> None:
        text = f"The recording of {self.name} {how}."
        context.note_gap(text, partial=partial)
        self._shortfalls.append(Gap(text=text, partial=partial and not context.optional))

    def lacking(self, what: str) -> SourceError:
        text = f"The recording of {self.name} has no {what}."
        self._shortfalls.append(Gap(text=text))
        return SourceError(text, self._what_failed())

    def _what_failed(self) -> str:
        failures = (answer.failure for answer in self._answers if answer.failure)
        return next((f"When it was made: {f.text}" for f in failures if f.kind == "source"), "")


def _raised_again(failure: StoredFailure, context: Context) -> OpsagentError:
    if failure.kind != "timeout":
        return _ERRORS[failure.kind](failure.text)
    # The report names whom it waited for and how long: both as they were then.
    context.last_source, context.deadline.seconds = failure.text, failure.seconds
    return OutOfTimeError(f"{failure.text} did not answer in time.")
