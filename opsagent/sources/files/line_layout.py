"""Learns from a log file's first lines where the time stands, and what names the service."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from opsagent.analysis.logs.layouts import level_named
from opsagent.analysis.logs.levels import Level
from opsagent.sources.files.dates import MONTHS, ZONE_HOURS, ZONE_NAME
from opsagent.sources.files.services import Owner, without_pod_suffix, workload_of
from opsagent.sources.identity import service_in_path, service_of_unit
from opsagent.util.text import printable

_MONTH = f"(?i:{'|'.join(MONTHS)})[a-z]*+"
_OFFSET = r"Z|[-+]\d\d(?::?\d\d)?| [-+]\d\d:?\d\d| (?:UTC|GMT)\b(?:[-+]\d\d?(?::?\d\d)?)?"
# These may also begin a message, so they count only where most times of one source have one.
_ZONE_WORD = f"(?:{'|'.join(ZONE_HOURS)}|{ZONE_NAME})"
_DOUBTFUL_ZONE = rf"(?: [-+](?:0\d|1[0-4])| ?{_ZONE_WORD}| \({_ZONE_WORD}\))(?![^\s\]:,;|])"
_ZONE = "(?:ZONE)?"
_CLOCK = rf"\d\d?:\d\d?(?::\d\d?(?:[.,]\d++|:\d{{1,3}}\b)?)?(?: ?[AP]M\b)?{_ZONE}"
_WITH_YEAR = (
    rf"[A-Z][a-z][a-z] {_MONTH} +\d\d? {_CLOCK} 20\d\d\b"
    rf"|(?:(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun) )?\d{{4}}[-/.]\d\d?[-/.]\d\d?(?:[Tt _]| - |  (?=\d:))"
    rf"|\d\d?[-/.]\d\d?[-/.]\d{{4}},? +"
    rf"|(?:[A-Z][a-z][a-z],? )?\d\d?[-/ ]{_MONTH}[-/ ]\d{{4}}[: ]"
    rf"|(?:[A-Z][a-z][a-z] )?{_MONTH} +\d\d?,? \d{{4}},? (?:@ )?"
    rf"|20\d{{6}}[-T ]|\d\d[-/.]\d\d[-/.]\d\d,? ){_CLOCK}"
    r"|20\d{6}T\d{6}(?:\.\d++)?Z?|\d\d[01]\d[0-3]\d [0-2]\d[0-5]\d[0-5]\d\b"
)
_UNIX_TIME = r"1\d{9}(?:\.\d++|(?:\d{3}){0,3})(?![\w.])"
_WITHOUT_YEAR = (
    rf"(?:(?:[A-Z][a-z][a-z] )?{_MONTH} +\d\d?,? |[01]\d-[0-3]\d (?=\d\d:\d\d:)){_CLOCK}"
)
_STAMP = f"(?>{_WITH_YEAR}|{_WITHOUT_YEAR})"
# A level that is aligned to the right would look like a stack frame.
_PADDING = r"(?<!Z) {4,}+(?=(?:ERROR|WARN|INFO|DEBUG|FATAL|CRIT))"
# Before it may come syslog's priority, or the same time in milliseconds, as Grafana exports it.
_LEADING = (
    rf"(?:<(\d{{1,3}})>(?:1 )?|1\d{{12}}\t(?=\d{{4}}-))?({_STAMP}|{_UNIX_TIME})"
    rf"(?:{_PADDING}| |(?!.)|\t(?=[{{]|\w++=))"
)
# A time is safe to take after klog's letter, a colour, a level, a client's address or Redis's role.
_AFTER_A_MARK = (
    r"(?:[IWEF](?=\d{4})|1\d{12}\t|\x1b\[[\d;]*+m|\[?[A-Z]{1,8}\]?[:,]? *+|\d++:[A-Z] "
    rf"|(?:\S++ ){{1,2}}- \S++ )?\[?({_STAMP}|(?<=[IWEF])\d{{4}} \d\d:\d\d:\d\d(?:\.\d++)?(?= ))"
)
# Anywhere else, it must stand where it does in many other lines, and not in a sentence.
_LEAD_WORD = r"(?:\[[^\]\n]*+\]|[^\s\[]++)[ \t]*+"
_PREPOSITIONS = "at on since from until to by of for is was before after between and"
_BEFORE_STAMP = r"(?:(?=[\dA-Z])|\S{1,40}?(?<![\w./-])(?<!\d:)(?=[\dA-Z]))" + "".join(
    f"(?<! {word} )" for word in _PREPOSITIONS.split()
)
_MAX_LEAD_WORDS = 12
_MIN_POSITION_SHARE, _MIN_TIMED_SHARE = 0.02, 0.25

_COLOUR = r"(?>(?:\x1b\[[\d;]*+m)*)"
_NAME = r"[a-z][a-z\d.-]*+"
_KUBECTL_PREFIX = r"\[pod/[^/\] \n]++/[^\] \n]++\] "
_COMPOSE_PREFIX = rf"{_COLOUR}(?:\d++\|)?[a-z][\w.@-]*+ ++\|{_COLOUR} ?{_COLOUR}"  # or PM2's
_REPLICA_PREFIX = r"[a-z][\w.-]*?[-_]\d++ ++\| "
# These name a source only in a file where most lines have them.
_LEARNT_PREFIXES = (
    _COMPOSE_PREFIX,
    r"(?:==> )?[\w./-]*?\.(?:log|out|txt)[\w.:-]*?(?::(?=\d{4}-|\D)| )",  # grep's file names
    rf"{_COLOUR}\[{_NAME}(?: {_NAME})?\]{_COLOUR} ",  # kubetail
    *(rf"(?:{_COLOUR}{_NAME}{_COLOUR} ){{{words}}}" for words in (3, 2, 1)),  # stern
)
_MIN_PREFIX_SHARE = 0.6
_SWARM_NAME = re.compile(r"(?:[^_.]++_)?([^.]++)\.\w++\.\w++@.*")
_REPLICA_NUMBER = re.compile(r"[-_]\d++$")

_SYSLOG = re.compile(
    r"(?P<host>[\w.@/-]++) (?:<?(?P<priority>[a-z]++\d?\.[a-z]++)>? (?=\S++(?<=:)))?"
    r"(?:(?P<program>[\w./@-]++)(?:\(\w++\))?(?P<pid>\[\d++\])?: ?"
    r"|(?P<app>[\w./@-]++) (?:\d++|-) \S++ "
    r"(?:-|(?>(?:\[(?>(?:[^\]\\\n]|\\.)*)\])+))(?: \ufeff?|(?!.)))"
)
SYSLOG_HEADER = re.sub(r"\(\?P<\w+>", "(?:", _SYSLOG.pattern)
_PRIORITY = re.compile(r"(?:kern|user|mail|daemon|auth(?:priv)?|syslog|cron|local\d)\.(\w++)")
_SYSTEM_LOG = re.compile(
    r"(?i)syslog|messages|journal(?:ctl|d)?|daemon|system|out(?:put)?|logs?|all|export|dump|unnamed.*"
)
# These programs run, or report on, the service that a file is named after.
_RUNTIME = re.compile(
    r"python[\d.]*|java|node|npm|(?:ba)?sh|env|ruby|bundle|php[\w.-]*|dotnet|[gu]\w*icorn|systemd"
    r"|docker|podman|.*\.(?:sh|py)"
)


@dataclass(frozen=True)
class LineLayout:
    """How the lines of one file are laid out."""

    prefix: re.Pattern[str]  # what a tool put before a line to name its source; it has no groups
    zone: str = _OFFSET
    embedded: str = ""  # the pattern up to a time that is not at the start, with it as a group
    is_syslog: bool = False
    own_programs: frozenset[str] = frozenset()  # their lines belong to the file's own service

    @cached_property
    def leading(self) -> re.Pattern[str]:
        """Matches a time at the start of a line. Its groups are syslog's priority and the time."""
        return _compiled(_LEADING, self.zone)

    @cached_property
    def later(self) -> re.Pattern[str]:
        """Matches up to a time after something else. One of its two groups is the time."""
        return _compiled(f"(?:{self.embedded or '(?!)()'}|{_AFTER_A_MARK})", self.zone)

    def later_stamp(self, line: str) -> str | None:
        """Return the time in a line that starts with something else."""
        match = self.later.match(line)
        return match and (match[1] or match[2])


def learn_line_layout(head: Sequence[str], owner: Owner) -> LineLayout:
    """Learn the layout from a file's first lines. `owner` is the service that its name implies."""
    prefix = _learn_prefix(head)
    lines = [line[match.end() :] if (match := prefix.match(line)) else line for line in head]
    lines = [line for line in lines if line[:1].strip() and line[0] != "{"]
    zone = _learn_zone(head, prefix)
    if not lines:
        return LineLayout(prefix, zone)
    plain = LineLayout(prefix, zone)
    stamps = list(map(plain.leading.match, lines))
    programs = _syslog_programs([stamp for stamp in stamps if stamp], owner)
    others = [line for line, stamp in zip(lines, stamps, strict=True) if not stamp]
    embedded = _learn_embedded([s for s in others if not plain.later_stamp(s)], len(lines), zone)
    return LineLayout(prefix, zone, embedded, programs is not None, programs or frozenset())


def labels_in_prefix(prefix: str) -> dict[str, str]:
    """Return the service, and what else is known of the source, in a line's prefix."""
    replica = printable(prefix).removeprefix("==> ").strip("[]|: ")
    words = replica.split()
    if replica.startswith("pod/"):
        service = workload_of(replica.split("/")[1])
    elif "|" in prefix:
        task = _SWARM_NAME.fullmatch(replica)
        service = task[1] if task else _REPLICA_NUMBER.sub("", replica.rpartition("|")[2])
    elif file := re.match(r".*?\.(?:log|out|txt)\b", replica):
        service = service_in_path(file[0])
    else:  # a pod, perhaps after its namespace and before its container
        pod = words[-2:][0]
        service = workload_of(pod) if workload_of(pod) != pod else words[-1]
    namespace = words[0] if len(words) == 3 else ""
    return {"service": service, "namespace": namespace, "pod": replica}


def syslog_header(text: str) -> tuple[str, str, Level] | None:
    """Return the host, the program and any level in what follows a syslog line's time."""
    if not (header := _SYSLOG.match(text)) or level_named(header["host"]):
        return None
    path = (header["program"] or header["app"]).split("/")
    # As in /usr/sbin/cron and docker/checkout, but postfix/smtpd.
    program = path[-1] if path[0] in ("", "docker") else path[0]
    # Small systems write a priority such as daemon.err after the host, or in its place.
    priority = _PRIORITY.fullmatch(header["priority"] or header["host"])
    level = level_named(priority[1]) if priority else Level.UNKNOWN
    return header["host"], service_of_unit(program) or program, level


def _learn_prefix(head: Sequence[str]) -> re.Pattern[str]:
    always = f"{_KUBECTL_PREFIX}|{_REPLICA_PREFIX}"
    unread = [line for line in head if re.match(r"[a-z\[./=\x1b]|\d++\|", line)]
    for pattern in _LEARNT_PREFIXES if len(unread) >= _MIN_PREFIX_SHARE * len(head) else ():
        matches = list(filter(None, map(_compiled(pattern).match, unread)))
        if len(matches) >= _MIN_PREFIX_SHARE * len(head) and _name_sources(matches):
            return _compiled(f"{_KUBECTL_PREFIX}|{pattern}")
    return _compiled(always)


def _name_sources(prefixes: Sequence[re.Match[str]]) -> bool:
    """Return whether these prefixes are names of sources, and not levels, threads or protocols."""
    names = {printable(prefix[0]) for prefix in prefixes}
    words = [re.findall(r"[\w.-]+", name) for name in names]
    if any(level_named(word) for name in words for word in name if not word.isdigit()):
        return False
    if all(re.search(r"\||\.(?:log|out|txt)", name) for name in names):
        return True
    # Plain words name a source only if a whole line follows, and one of them is a pod's name.
    rests = [prefix.string[prefix.end() :] for prefix in prefixes]
    plain = LineLayout(_compiled(_KUBECTL_PREFIX))
    timed = sum(
        bool(re.match(r"\{|\w++=", rest) or plain.leading.match(rest) or plain.later_stamp(rest))
        for rest in rests
    )
    has_pod = any(
        without_pod_suffix(name[-2:][0]) != name[-2:][0]
        or (len(name) > 1 and _REPLICA_NUMBER.search(name[-2]))
        for name in words
    )
    several = len(words[0]) > 1 and len({name[-1] for name in words}) > 1
    return timed >= _MIN_TIMED_SHARE * len(rests) and (has_pod or several)


def _learn_zone(head: Sequence[str], prefix: re.Pattern[str]) -> str:
    votes = Counter[tuple[str, bool]]()  # by source, as only one container of many may write a zone
    for line in head:
        source = match[0] if (match := prefix.match(line)) else ""
        clock = re.search(r"\d:\d\d:\d\d(?>(?:[.,:]\d++)?)(?: ?[AP]M\b)?", line)
        if clock and (first := line[len(source) :][:1]).strip():
            zone = _compiled(_DOUBTFUL_ZONE).match(line, clock.end())
            votes[source, first == "{"] += 1 if zone and zone[0] != "Z" else -1
    return f"{_OFFSET}|{_DOUBTFUL_ZONE}" if +votes else _OFFSET


def _learn_embedded(untimed: Sequence[str], lines: int, zone: str) -> str:
    """Return the pattern for the best kind of time that many lines have at about one place."""
    enough = max(1, _MIN_TIMED_SHARE * lines)
    for stamp in (_WITH_YEAR, _UNIX_TIME, _WITHOUT_YEAR) if len(untimed) >= enough else ():
        ending = f"{_BEFORE_STAMP}((?>{stamp}))"
        anywhere = _compiled(f"((?:{_LEAD_WORD}){{0,{_MAX_LEAD_WORDS}}}?){ending}", zone)
        leads = (match[1] for match in map(anywhere.match, untimed) if match)
        counts = Counter(len(re.findall(_LEAD_WORD, lead)) for lead in leads)
        usual = [words for words, count in counts.items() if count >= _MIN_POSITION_SHARE * lines]
        if sum(counts[words] for words in usual) >= enough:
            return f"(?:{_LEAD_WORD}){{{min(usual)},{max(usual)}}}?{ending}"
    return ""


def _syslog_programs(stamps: Sequence[re.Match[str]], owner: Owner) -> frozenset[str] | None:
    """Return the programs that stand for the file's own service, or None if it is not syslog."""
    texts = [stamp.string[stamp.end() :] for stamp in stamps]
    headers = list(filter(None, map(syslog_header, texts)))
    is_system_log = bool(_SYSTEM_LOG.fullmatch(owner.name))
    # An application's own line may look the same, as in "main worker: started".
    marked = sum(
        bool(stamp[1] or stamp[2][0].isalpha() or header["pid"])
        for stamp, header in zip(stamps, map(_SYSLOG.match, texts), strict=True)
        if header
    )
    named_so = is_system_log and owner.name.lower() in ("syslog", "messages", "journal", "daemon")
    if not (named_so or 2 * min(len(headers), marked) > len(stamps)):
        return None
    programs = {program for _, program, _ in headers}
    runtimes = set(filter(_RUNTIME.fullmatch, programs))
    if is_system_log:
        return frozenset()
    return frozenset(programs if len(programs - runtimes) == 1 else runtimes)


@cache
def _compiled(pattern: str, zone: str = "") -> re.Pattern[str]:
    return re.compile(pattern.replace("ZONE", zone), re.ASCII)
