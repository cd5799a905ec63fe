"""Chooses the window from the times in a question.

The time of the trouble gives the window. A time when things were fine, were changed or recovered
only completes it, with a day, a start or an end.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from opsagent.timeparse.grammar import (
    MIN_TROUBLE_SECONDS,
    SEVERAL_TIMES,
    AskedTime,
    PhraseKind,
    PhraseMeaning,
    Point,
    WallClock,
    parse,
    past_span,
    window_of,
    with_whole_days,
)
from opsagent.timeparse.roles import TIME, Mention, Outline, Role
from opsagent.timeparse.scanner import Phrase
from opsagent.timeparse.spelling import read_phrases
from opsagent.timeparse.tokens import (
    FUTURE,
    RELATIVE,
    BadTimeError,
    Connective,
    DayPart,
    Epoch,
    Folded,
    Keyword,
    Lasting,
    Offset,
    Value,
    Zone,
    as_usage_error,
    quote,
)
from opsagent.util.units import DAY, HOUR, Span

QUESTION_FIX = (
    "Reword it, or give the time with --at, --since or --start/--end, "
    'as in --at "yesterday 22:00" or --since 2h.'
)
_MAX_QUOTED_TIMES = 3
_MAX_TIMES = 40

_BAD = (Role.TROUBLE, Role.UNMARKED)
_FINE = (Role.FINE, Role.PARTLY_FINE)
# Trouble that goes on now is followed back to a change or to its last good time, if that is recent.
_REACH_SECONDS = {Role.FINE: 6 * HOUR, Role.PARTLY_FINE: 6 * HOUR}
_MAX_REACH_SECONDS = DAY
# Two times this close are in one story, so one that has no day is on the day of the other.
_SAME_STORY_SECONDS = 6 * HOUR

_ONE_REQUEST = r"\b(?:runs?|waits?|hangs?|takes?|took|cached?|valid)\b"
_IS_OVER = r"\b(?:was|were|did|ran|lasted)\b"
_EVENT = r"(?:the|that|this|our|my|we|they|it|i|a)(?: [\w.'-]+){1,4} $"
_WENT_BAD_LATER = r"\b(?:then|later|after that|afterwards|broke|died|crashed)\b|然后|后来|之后"
# Words that tell when, but not by the clock.
_UNREAD = (
    r"\bsince (?:the|our|my|we|they|i|last)(?: (?:last|latest))? [\w-]+"
    r"|\b(?:after|during|before|around) (?:the|our|that)(?: [\w-]+)? "
    r"(?:deploy\w*|release|roll\w+|migration|upgrade|restart|failover|maintenance|outage|backup)\b"
    r"|(?<!good )\b(?:morning|afternoon|evening|night)(?= ?[?.!]*$)|/goto/\w+"
    r"|\b(?:earlier|a while|the other week)\b|早些时候|早前|前一会儿?|昨"
)


class Reading(NamedTuple):
    asked: AskedTime | None  # None leaves the window to the caller's default
    notes: tuple[str, ...] = ()  # what was corrected or left out, which the user must be told


_Known = tuple[Mention, PhraseMeaning, Span]  # a time that was read and placed


def read_question(question: str, clock: WallClock, names: Collection[str] = ()) -> Reading:
    """Return the window that a question means. Raise `UsageError` if its time cannot be used."""
    folded, phrases, corrections = read_phrases(question, names)
    notes = [
        f"Read {quote(question[fix.start : fix.end])} as {quote(fix.meant)}." for fix in corrections
    ]
    phrases = [phrase for phrase in phrases if Connective.THAN not in phrase.values]
    distinct = list({phrase.values: phrase for phrase in phrases}.values())
    shown = [phrase for phrase in distinct if not _is_now(phrase)][:_MAX_QUOTED_TIMES]
    quoted = " and ".join(folded.quote(phrase.start, phrase.end) for phrase in shown)
    with as_usage_error(f"the time {quoted}", QUESTION_FIX):
        if len(distinct) > _MAX_TIMES:
            raise BadTimeError(SEVERAL_TIMES)
        story = _Story(folded, phrases if len(phrases) <= _MAX_TIMES else distinct, clock)
        meaning = story.meaning()
        asked = window_of(meaning, clock) if meaning else None
    notes += story.guessed() if asked else story.unused()
    return Reading(asked, tuple(dict.fromkeys(notes)))


class _Story:
    """The times of one question, sorted by what it says about them."""

    def __init__(self, folded: Folded, phrases: list[Phrase], clock: WallClock) -> None:
        self._folded, self._clock = folded, clock
        self._outline = Outline(folded, phrases)
        mentions = self._outline.mentions
        self._offsets = [mention for mention in mentions if mention.phrase.offset]
        self._times = [mention for mention in mentions if _is_time(mention.phrase)]
        now = [mention for mention in mentions if _is_now(mention.phrase) and mention.role in _BAD]
        self._names_now = bool(now)
        # "Slow now" and "now it is 3s", but not "now tell me what happened at 9".
        self._is_bad_now = any(
            role is Role.TROUBLE or re.match(r" (?:it|its|they|is)\b", folded.after(phrase.end))
            for phrase, role, clause in now
            if all(other.clause != clause for other in self._with(Role.TROUBLE))
        )

    def meaning(self) -> PhraseMeaning | None:
        """Return the time that is asked about, or None if that is the present or is not said."""
        if not self._times:
            return self._ongoing_length()
        bad = self._about_the_trouble()
        others = [mention for mention in self._times if mention not in bad]
        if not bad:
            return self._counted(None, others, ()) or self._inferred(others, ())
        trouble = self._joined(bad)
        if others and self._only_gives_the_day(bad, trouble, others):
            day = [value for value in bad[0].phrase.values if not isinstance(value, Connective)]
            with suppress(BadTimeError):
                if inferred := self._counted(None, others, day) or self._inferred(others, day):
                    window_of(inferred, self._clock)
                    return inferred
        trouble = self._on_the_day_of(trouble, others)
        return self._counted(trouble, others, ()) or self._with_its_end(trouble, others)

    def guessed(self) -> Iterator[str]:
        """Yield a note if the window comes from a time that may be when things were fine."""
        if self._times and all(map(self._outline.stands_apart, self._times)):
            phrase = self._times[0].phrase
            yield (
                f"Took {self._folded.quote(phrase.start, phrase.end)} as a time of the trouble. "
                "Leave it out if things were fine then."
            )

    def unused(self) -> Iterator[str]:
        """Yield a note for each time that was seen, for a question that got the default window."""
        for mention in self._times:
            what = "things were fine" if mention.role in _FINE else "something else happened"
            words = self._folded.quote(mention.phrase.start, mention.phrase.end)
            yield f"Took {words} as when {what}, and the trouble as going on now."
        if self._times or self._names_now:
            return
        places = [(mention.phrase.start, mention.phrase.end) for mention in self._offsets]
        places += [match.span() for match in re.finditer(_UNREAD, self._outline.text, re.ASCII)]
        for place in places[:1]:
            yield (
                f"Could not read {self._folded.quote(*place)} as a time, so the default window "
                "was used. Name the time if that is wrong."
            )

    def _with(self, *roles: Role) -> list[Mention]:
        return [mention for mention in self._times if mention.role in roles]

    def _about_the_trouble(self) -> list[Mention]:
        """Return the times that are most surely the trouble's, or none if it is only now."""
        stated, bad = self._with(Role.TROUBLE), self._with(*_BAD)
        if not stated:
            was_different = any(map(self._outline.looks_back, bad)) and self._outline.is_ongoing
            return [] if self._is_bad_now or was_different else bad or self._with(Role.NOTICED)
        if len({mention.clause for mention in bad}) > len({mention.clause for mention in stated}):
            try:
                self._joined(bad)
            except BadTimeError:  # "the backup ran at 03:00, and it broke at 09:00"
                return stated
        return bad

    def _lengths(self) -> list[Phrase]:
        """Return the phrases that say how long the trouble lasted, and not one request."""
        return [
            phrase
            for phrase, role, _ in self._outline.mentions
            if any(map(_is_length, phrase.values))
            and not (_is_time(phrase) or role in _FINE)
            and not re.search(_ONE_REQUEST, self._folded.before(phrase.start))
        ]

    def _ongoing_length(self) -> PhraseMeaning | None:
        """Read "down for 2 hours", which reaches to now, unlike "it was down for 2 hours"."""
        for phrase, _, _ in self._offsets:
            if self._folded.text.startswith("next", phrase.start):
                raise BadTimeError(FUTURE.reason)
        for phrase in self._lengths():
            meaning = parse(phrase.values)
            is_over = re.search(_IS_OVER, self._folded.before(phrase.end))
            if meaning.seconds >= MIN_TROUBLE_SECONDS and not is_over:
                return meaning
            if meaning.seconds >= MIN_TROUBLE_SECONDS:
                self._offsets.append(Mention(phrase, Role.TROUBLE, 0))
        return None

    def _joined(self, mentions: list[Mention], day: Collection[Value] = ()) -> PhraseMeaning:
        """Read several phrases as one time: "yesterday checkout was slow at 10pm"."""
        mentions = list({mention.phrase.values: mention for mention in mentions}.values())
        values = [*day, *mentions[0].phrase.values]
        for previous, mention in pairwise(mentions):
            first, *rest = mention.phrase.values
            is_apart = previous.clause != mention.clause and previous.role is mention.role
            if is_apart and mention.role is not Role.UNMARKED and first is not Connective.UNTIL:
                between = self._outline.text[previous.phrase.end : mention.phrase.start]
                if re.search(r"\b(?:but|and|then|after|before)\b|但|然后", between):
                    raise BadTimeError(SEVERAL_TIMES)
            values += rest if first is Connective.DASH else [first, *rest]
        if re.search(rf"\bsince {_EVENT}", self._folded.before(mentions[0].phrase.start)):
            values.insert(0, Connective.SINCE)
        # A zone or a length may stand apart: "at 22:00 it was down for 2 hours (UTC)".
        if not any(isinstance(value, Lasting) for value in values):
            values += [v for phrase in self._lengths()[:1] for v in phrase.values if _is_length(v)]
        if not any(isinstance(value, Zone) for value in values):
            everything = (v for mention in self._outline.mentions for v in mention.phrase.values)
            values += [value for value in everything if isinstance(value, Zone)][:1]
        return with_whole_days(parse(values))

    def _readable(self, mentions: list[Mention], day: Collection[Value] = ()) -> Iterator[_Known]:
        """Yield each clause's time. One that cannot be read is skipped: it is not the trouble's."""
        for clause, role in dict.fromkeys((mention.clause, mention.role) for mention in mentions):
            group = [m for m in mentions if (m.clause, m.role) == (clause, role)]
            with suppress(BadTimeError):
                meaning = self._joined(group, day)
                span = past_span(meaning.point, self._clock)
                if meaning.kind in (PhraseKind.RANGE, PhraseKind.RECENT):
                    span = window_of(meaning, self._clock).window
                yield group[-1], meaning, span

    def _only_gives_the_day(
        self, bad: list[Mention], trouble: PhraseMeaning, others: list[Mention]
    ) -> bool:
        """Whether it is like "yesterday" in "slow yesterday after the deploy at 22:00"."""
        if not (len(bad) == 1 and trouble.kind is PhraseKind.AT and trouble.point.is_period):
            return False
        if not all(meaning.point.clock for _, meaning, _ in self._readable(others)):
            return False
        if bad[0].role is Role.UNMARKED and not self._outline.text[: bad[0].phrase.start].strip():
            return True
        return bool(self._offsets) or self._outline.says(r"\b(?:after|since)\b")

    def _on_the_day_of(self, trouble: PhraseMeaning, others: list[Mention]) -> PhraseMeaning:
        """Place "broke at 22:05" just after "fine at 21:00 on Monday"."""
        point, clock = trouble.point, self._clock
        if point.day or point.instant or trouble.last.day or trouble.kind is PhraseKind.RECENT:
            return trouble
        for mention, meaning, span in self._readable(others):
            other = meaning.point
            if other.is_period and other.part in (None, DayPart.WHOLE_DAY):
                continue  # "fine yesterday, broke at 09:00" is about today
            with suppress(BadTimeError):
                later = clock.first_after(point, span.start - 1).start
                earlier = clock.latest(point, span.start).start
                for start in (
                    (earlier, later) if mention.role is Role.RECOVERY else (later, earlier)
                ):
                    gap = max(start - span.end, span.start - start)
                    if gap <= _SAME_STORY_SECONDS and start <= clock.now:
                        return trouble._replace(point=clock.pinned(point, start))
        return trouble

    def _with_its_end(self, trouble: PhraseMeaning, others: list[Mention]) -> PhraseMeaning | None:
        """End the trouble at its recovery, or at the present if it still goes on."""
        if trouble.kind not in (PhraseKind.AT, PhraseKind.SINCE) or trouble.seconds:
            return trouble
        start = past_span(trouble.point, self._clock).start
        since = PhraseMeaning(PhraseKind.SINCE, trouble.point)
        if self._outline.still_goes_on:
            return since
        if self._is_bad_now and trouble.kind is PhraseKind.AT:
            is_recent = (
                self._clock.now - past_span(trouble.point, self._clock).end <= _MAX_REACH_SECONDS
            )
            return since if is_recent else None
        for mention, meaning, _ in self._readable(others) if not trouble.point.is_period else ():
            until = re.search(rf"\buntil {_EVENT}", self._folded.before(mention.phrase.start))
            if (
                until or mention.role in (Role.RECOVERY, Role.FINE)
            ) and not meaning.point.is_period:
                end = self._clock.first_after(meaning.point, start).start
                most = _SAME_STORY_SECONDS if mention.role is Role.FINE else DAY
                if start < end <= min(start + most, self._clock.now):
                    return _between(start, end)
        return trouble

    def _counted(
        self, trouble: PhraseMeaning | None, others: list[Mention], day: Collection[Value]
    ) -> PhraseMeaning | None:
        """Apply an offset, as in "2 hours after the deploy at 20:00" and "20 minutes later"."""
        for mention in self._offsets:
            offset, base = mention.phrase.offset, self._base_of(mention)
            if not offset or not base or mention.role in (*_FINE, Role.CHANGE):
                continue
            if trouble and base in others and not trouble.point.is_period:
                continue  # the trouble has a time of its own
            group = [m for m in others if (m.clause, m.role) == (base.clause, base.role)]
            meaning = self._joined(group, day) if group else trouble
            if meaning and meaning.kind is not PhraseKind.RANGE and not meaning.point.is_period:
                return self._shifted(meaning, offset, mention.role, base.role)
            if base.phrase.start == mention.phrase.end + 1 and offset.start == offset.end:
                raise BadTimeError(RELATIVE.reason)  # "2 hours after lunch"
        return None

    def _base_of(self, mention: Mention) -> Mention | None:
        """Return the time that an offset counts from."""
        offset, place = mention.phrase.offset, mention.phrase.start
        earlier = [other for other in self._times if other.phrase.start < place]
        later = [other for other in self._times if other.phrase.start > place]
        if offset and offset.looks_back:
            return earlier[-1] if earlier else next(iter(later), None)
        if later and later[0].clause == mention.clause:
            return later[0]
        # "Deployed at 20:00. It broke 2 hours after the deploy."
        return next(iter(self._with(Role.CHANGE)), None)

    def _shifted(
        self, base: PhraseMeaning, offset: Offset, role: Role, base_role: Role
    ) -> PhraseMeaning:
        if base.kind is PhraseKind.RECENT:
            raise BadTimeError(RELATIVE.reason)
        start = past_span(base.point, self._clock).start
        if offset.start != offset.end:
            return _between(start + offset.start, start + offset.end)
        if offset.looks_back and offset.end > 0 and base_role is Role.TROUBLE:
            # "Slow at 14:00, and 20 minutes later it recovered", or got worse.
            more = 0 if role is Role.RECOVERY else MIN_TROUBLE_SECONDS
            return base._replace(seconds=offset.end + more)
        goes_on = self._outline.still_goes_on or self._is_bad_now
        kind = PhraseKind.SINCE if goes_on else PhraseKind.AT
        return PhraseMeaning(kind, Point(Epoch(start + offset.start)), seconds=base.seconds)

    def _inferred(self, others: list[Mention], day: Collection[Value]) -> PhraseMeaning | None:
        """Work out when the trouble was, in a question that names only other times."""
        outline, known = self._outline, list(self._readable(others, day))
        is_now = self._names_now or outline.still_goes_on or outline.is_ongoing
        for mention, meaning, span in known:
            if start := self._turning_point(mention, meaning, span):
                recovered = [other for other in others if other.role is Role.RECOVERY]
                return self._with_its_end(PhraseMeaning(PhraseKind.SINCE, start), recovered)
        if is_now:
            return self._reaching_back(known)
        changes, fine = self._with(Role.CHANGE), self._with(Role.FINE)
        if self._with(Role.RECOVERY):
            return self._until_recovery(known, day)
        if changes or not fine:
            return self._joined(changes or others, day)
        if outline.says(_WENT_BAD_LATER):
            last_good = max((span.end for _, _, span in known), default=None)
            if last_good is None:
                return self._joined(fine, day)  # raises, with the reason
            if last_good < self._clock.now:
                return PhraseMeaning(PhraseKind.SINCE, Point(Epoch(last_good)))
        return self._reaching_back(known)

    def _until_recovery(self, known: list[_Known], day: Collection[Value]) -> PhraseMeaning | None:
        recoveries = self._with(Role.RECOVERY)
        end = self._joined(recoveries, day)
        if self._outline.says(rf"\b(?:stopped|ended) {TIME}") or end.point.is_period:
            return end  # "emails stopped at 14:00"
        for mention, meaning, _ in known:
            if mention not in recoveries and not meaning.point.is_period:
                return self._with_its_end(meaning, recoveries)
        return end._replace(kind=PhraseKind.UNTIL) if end.kind is PhraseKind.AT else end

    def _turning_point(self, mention: Mention, meaning: PhraseMeaning, span: Span) -> Point | None:
        """Return when the trouble began, given "fine until 14:00" or "since the 14:00 deploy"."""
        before = self._folded.before(mention.phrase.start)
        if mention.role is Role.CHANGE:
            was_fine = re.search(rf"\b(?:fine|ok|good|working) (?:until|before) {_EVENT}", before)
            is_start = meaning.kind is PhraseKind.SINCE and not meaning.seconds
            return meaning.point if is_start or was_fine or self._outline.still_goes_on else None
        if mention.role not in _FINE:
            return None
        if meaning.kind is PhraseKind.UNTIL or re.search(rf"\bsince {_EVENT}", before):
            return meaning.point
        is_over = meaning.kind is PhraseKind.RANGE and span.end < self._clock.now
        return Point(Epoch(span.end)) if is_over and mention.role is Role.FINE else None

    def _reaching_back(self, known: list[_Known]) -> PhraseMeaning | None:
        """Return a window for trouble that goes on now, if it can start where that began."""
        now, starts = self._clock.now, []
        for mention, meaning, span in known:
            start = span.end if mention.role in _FINE else span.start
            is_recent = now - start <= _REACH_SECONDS.get(mention.role, _MAX_REACH_SECONDS)
            if is_recent and not (mention.role in _FINE and meaning.point.is_period):
                starts.append(start)
        if not starts:
            return None
        return PhraseMeaning(PhraseKind.SINCE, Point(Epoch(min(max(starts), now - HOUR))))


def _between(start: float, end: float) -> PhraseMeaning:
    return PhraseMeaning(PhraseKind.RANGE, Point(Epoch(start)), Point(Epoch(end)))


def _is_length(value: Value) -> bool:
    """Return whether the value is a length such as "for 2 hours", which need not end now."""
    return isinstance(value, Lasting) and not value.until_now


def _is_time(phrase: Phrase) -> bool:
    values = (value for value in phrase.values if not isinstance(value, Connective | Zone | Offset))
    return any(value is not Keyword.NOW and not _is_length(value) for value in values)


def _is_now(phrase: Phrase) -> bool:
    return Keyword.NOW in phrase.values and not _is_time(phrase)
