"""Records a plugin's feed, and answers for it in a replay."""

from collections.abc import Callable, Sequence
from functools import partial

from pydantic import ValidationError

from opsagent.domain.events import Context
from opsagent.errors import SourceError
from opsagent.sources.feeds import Feed, ListFeed, Record, Wanted
from opsagent.sources.recording.archive import Archive
from opsagent.sources.recording.folder import fault_in
from opsagent.sources.recording.format import StoredAnswer, StoredRequest
from opsagent.sources.recording.listener import CallRecorder, Fields, RecordedCall
from opsagent.sources.recording.translation import ends, span_of
from opsagent.util.units import Span


def side_of(agent: str, position: int) -> str:
    return f"{agent}/{position}"


def _ask(side: str, wanted: Wanted, mask: Callable[[str], str]) -> StoredRequest:
    return StoredRequest(
        source=side,
        what="records",
        span=ends(wanted.span),
        services=tuple(sorted(map(mask, wanted.services))),
        sample=wanted.limit,
        options=tuple(sorted((key, mask(value)) for key, value in wanted.options.items())),
    )


def _kept(records: Sequence[Record]) -> Fields:
    return {"records": [record.model_dump(mode="json", warnings=False) for record in records]}


class RecordingFeed(CallRecorder, Feed[Record]):
    def __init__(self, feed: Feed[Record], side: str, exchanges: list[RecordedCall]) -> None:
        super().__init__(feed, exchanges)
        self.side, self.extent, self._feed = side, feed.extent, feed

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        work = partial(self._feed.read, wanted, context)
        return self.one(_ask(self.side, wanted, context.mask), work, _kept, context)


class RecordedFeed(Feed[Record]):
    def __init__(self, archive: Archive, side: str, record: type[Record]) -> None:
        self.name, self._archive, self._side, self._record = archive.name, archive, side, record

    def services(self, span: Span, context: Context) -> set[str]:
        return self._archive.services(span, context)

    def read(self, wanted: Wanted, context: Context) -> Sequence[Record]:
        ask = _ask(self._side, wanted, context.mask)
        if answer := self._archive.exact(ask, context):
            return self._records([answer])
        # What a narrower request got is a skewed sample, but for that same request.
        answers = [
            one
            for one in self._archive.answered(ask.what, wanted.span)
            if one.ask.options in ((), ask.options) and one.ask.services in ((), ask.services)
        ]
        if not answers:
            raise self._archive.lacking("such records for that time")
        self._archive.repeat_gaps(answers, context)
        held = list(map(span_of, answers))
        cut_short = max(span.end for span in held) < wanted.span.end
        if cut_short or min(span.start for span in held) > wanted.span.start:
            self._archive.fall_short("covers only part of that time", context, partial=cut_short)
        once = {
            record.model_dump_json(exclude={"query"}): record for record in self._records(answers)
        }
        return ListFeed(self.name, once.values()).read(wanted, context)

    def _records(self, answers: list[StoredAnswer]) -> list[Record]:
        try:
            return [
                self._record.model_validate(one) for answer in answers for one in answer.records
            ]
        except ValidationError as error:
            raise SourceError(
                f"The recording of {self.name} cannot be read: {fault_in(error)}.",
                "Replay it with the version of the plugin that made it.",
            ) from error
