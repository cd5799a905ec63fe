"""Learns where one stream states its level, if the general rules in `levels.py` do not find it.

A source puts `level=error ` before each line that the layout marks as an error, and so on. All code
above the source then needs only the general rules. The patterns use only what RE2 and Python share,
so that a log server can do the same.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from opsagent.analysis.logs.levels import Level, Marker, find_marker

_LEVELS = (Level.ERROR, Level.WARNING, Level.INFO, Level.DEBUG)
_Scale = tuple[str, str, str, str]  # a pattern for each of `_LEVELS`

_WORDS: _Scale = (
    "(?i:err(?:or?)?|eror|fatal?|ftl|crit(?:ical)?|crt|d?panic?|emerg(?:ency)?|alert|severe|fail)",
    "(?i:warn(?:ing?)?|wrn)",
    "(?i:inf(?:o(?:rmation(?:al)?)?)?|notice|note|(?-i:LOG))",
    "(?i:debug?|dbu?g|trace|trce?|verbose|vrb|fine(?:r|st)?)",
)
_LETTERS: _Scale = ("[EFC]", "W", "[IN]", r"[DTV]\d?")
_SYSLOG: _Scale = ("[0-3]", "4", "[56]", "7")
_PYTHON: _Scale = ("[45]0", "30", "2[05]", "10")
_OPENTELEMETRY: _Scale = ("1[7-9]|2[0-4]", "1[3-6]", "9|1[0-2]", "[1-8]")
_MONOLOG: _Scale = ("[4-6]00|550", "300", "2[05]0", "100")
_APPLICATION_INSIGHTS: _Scale = ("[34]", "2", "1", "0")
_DATED_LETTERS: _Scale = (r"[EF]20\d{6}", r"W20\d{6}", r"I20\d{6}", r"D20\d{6}")  # glog's
_NEVER = r"\b\B"
_SYSLOG_INFO = "6"
_FACILITIES = 24  # a <PRI> is eight times the facility, plus the level

_SEPARATOR = r" \t|;,"
_TOKEN = rf"(?:\[[^\]]*\][{_SEPARATOR}]*|[^{_SEPARATOR}\[][^{_SEPARATOR}]*[{_SEPARATOR}]+)"
_OPENING = r"(?:\x1b\[[\d;]*m)?(?:[\[<(] *|[A-Za-z]+\.)?"  # a colour, a bracket or a channel
_MAX_TOKENS_BEFORE = 9
_NEXT_TOKEN = re.compile(_TOKEN)
_WORD_AT = re.compile(rf"{_OPENING}([A-Za-z]+\d?)\b", re.ASCII)
_WRAPPED_LINE = re.compile(r'"@?(?i:message|log|line|text)": ?"')
# A quote is escaped where one JSON record is the message of another.
_FIELD = re.compile(
    r"""(?:\\?"|(?<![^ ]))@?
    (?P<key>(?i:(?:log[._]?|error_)?(?:level|lvl|severity|sev|priority|prio)(?:_?[a-z]+)?
    |status|[ls]))
    (?:\\?"\ ?:\ ?(?:\{\ ?"name":\ ?)?|=)(?:\\?")?(?P<value>\w+)""",
    re.VERBOSE | re.ASCII,
)
_NO_FRAME = re.compile(r" {0,3}\S")  # a few spaces only align a column
_PRI = re.compile(r"<(\d{1,3})>")
# Other lines, such as an access log or a library's output, may share the stream.
_MIN_SHARE, _MIN_SHARE_FOR_LETTERS, _MIN_LINES = 0.25, 0.5, 2

_PREFIX = re.compile(r"level=(error|warning|info|debug) (?![\w.@-]++=)")  # logfmt stays whole
_HEADER_LENGTH = 160


def level_prefix(level: Level) -> str:
    """Return what a source puts before a line whose level the general rules would not find."""
    return f"level={level.name.lower()} "


@dataclass(frozen=True)
class LevelLayout:
    """What comes before the level in a stream's lines, and how the levels are spelt."""

    before: str
    scale: _Scale

    @property
    def groups(self) -> dict[str, Level]:
        """The pattern's groups. A line fills the one for its level."""
        return {f"{level.name.lower()}_level": level for level in _LEVELS}

    @property
    def pattern(self) -> str:
        choices = zip(self.groups, self.scale, strict=True)
        return rf"{self.before}(?:{'|'.join(f'(?P<{name}>{text})' for name, text in choices)})\b"

    def with_prefixes(self, lines: Sequence[str]) -> list[str]:
        prefixes = ("", *map(level_prefix, _LEVELS))
        matches = map(self._compiled.search, lines)
        return [
            prefixes[match.lastindex or 0] + line if match else line
            for line, match in zip(lines, matches, strict=True)
        ]

    @cached_property
    def _compiled(self) -> re.Pattern[str]:
        return re.compile(self.pattern, re.ASCII)


def learn_level_layout(sample: Sequence[str]) -> LevelLayout | None:
    """Return the layout of these lines, or None if they need none or state no level."""
    lines = [line[:2000].partition("\n")[0] for line in sample if _NO_FRAME.match(line)]
    unread = [line for line in lines if not find_marker(line).end]
    found = defaultdict(list)
    for line in unread:
        for layout, value in dict(_candidates(line)).items():
            found[layout].append(value)
    for layout, values in sorted(found.items(), key=lambda item: -len(item[1])):
        share = _MIN_SHARE_FOR_LETTERS if layout.scale is _LETTERS else _MIN_SHARE
        # Other scales count from 0 or 1 too, but only syslog's reaches 6 in ordinary lines.
        certain = layout.scale is not _SYSLOG or _SYSLOG_INFO in values
        if certain and len(values) >= max(_MIN_LINES, share * len(lines)):
            return layout
    # The general rules read log15's lvl=info, but not its lvl=eror, which a calm sample lacks.
    if any(" lvl=" in line for line in lines):
        return LevelLayout(" lvl=", ("eror", _NEVER, _NEVER, _NEVER))
    return None


@lru_cache(maxsize=1024)
def level_named(text: str) -> Level:
    """Return the level that a word, a letter or one of syslog's numbers stands for."""
    levels = (_level_in(scale, text) for scale in (_WORDS, _LETTERS, _SYSLOG))
    return next(filter(None, levels), Level.UNKNOWN)


def split_level_prefix(text: str) -> tuple[str, Marker] | None:
    """Return a line without its `level_prefix`, and the place where it states that level itself."""
    if not (prefix := _PREFIX.match(text)):
        return None
    level, line = Level[prefix[1].upper()], text[prefix.end() :]
    if (marker := find_marker(line)).level is level:
        return line, marker
    if not line.startswith("{"):
        for _, word in _words_in_header(line[:_HEADER_LENGTH], 0):
            # In "error connecting to db", the first word belongs to the message.
            in_sentence = not word.start(1) and word[1].islower() and line[word.end() :][:1] == " "
            if level_named(word[1]) is level and not in_sentence:
                return line, Marker(level, *word.span(1))
    return line, Marker(level, is_field=True)


def _candidates(line: str) -> Iterator[tuple[LevelLayout, str]]:
    """Yield each layout under which the line has a level, and the level's text."""
    if pri := _PRI.match(line):
        yield LevelLayout("^<", _pri_scale()), pri[1]
    if _level_in(_DATED_LETTERS, line[:9]):
        yield LevelLayout("^", _DATED_LETTERS), line[0]
    for field in _FIELD.finditer(line):
        before = re.escape(line[field.start() : field.start("value")]).replace(r"\ ", " ")
        before = before if '"' in before[:3] else f"(?:^| ){before}"
        for scale in _fitting((_WORDS, _LETTERS, *_numeric_scales(field["key"])), field["value"]):
            yield LevelLayout(before, scale), field["value"]
    wrapper = _WRAPPED_LINE.search(line) if line.startswith("{") else None
    anchor, start = (wrapper[0], wrapper.end()) if wrapper else ("^ ? ? ?", 0)
    for position, word in _words_in_header(line, start):
        for scale in _fitting((_WORDS, _LETTERS), word[1]):
            yield LevelLayout(f"{anchor}{_TOKEN}{{{position}}}{_OPENING}", scale), word[1]


def _words_in_header(line: str, start: int) -> Iterator[tuple[int, re.Match[str]]]:
    start = len(line) - len(line[start:].lstrip(" "))
    for position in range(_MAX_TOKENS_BEFORE + 1):
        if word := _WORD_AT.match(line, start):
            yield position, word
        if not (token := _NEXT_TOKEN.match(line, start)):
            return
        start = token.end()


def _numeric_scales(key: str) -> tuple[_Scale, ...]:
    name = key.lower().replace("_", "")
    scales: dict[str, tuple[_Scale, ...]] = {
        "level": (_SYSLOG, _MONOLOG),
        "levelno": (_PYTHON,),
        "severitynumber": (_OPENTELEMETRY,),
        "severitylevel": (_SYSLOG, _APPLICATION_INSIGHTS),
        "status": (),
    }
    return scales.get(name, (_SYSLOG,))


def _fitting(scales: Iterable[_Scale], text: str) -> Iterator[_Scale]:
    return (scale for scale in scales if _level_in(scale, text))


@lru_cache(maxsize=1024)
def _level_in(scale: _Scale, text: str) -> Level:
    spelt = (
        level for level, pattern in zip(_LEVELS, scale, strict=True) if re.fullmatch(pattern, text)
    )
    return next(spelt, Level.UNKNOWN)


@lru_cache(maxsize=1)
def _pri_scale() -> _Scale:
    def numbers(*levels: int) -> str:
        return "|".join(str(8 * facility + n) for facility in range(_FACILITIES) for n in levels)

    # Syslog calls a line info unless told otherwise, so only the higher levels say anything.
    return numbers(0, 1, 2, 3), numbers(4), _NEVER, _NEVER
