"""Finds the time and the origin of one line of a log, in whichever layout it is."""

import json
import re
from functools import lru_cache

from opsagent.sources.files.dates import MONTHS, ZONE_HOURS, Dates
from opsagent.sources.files.logcli import CHATTER
from opsagent.sources.files.logs import logfmt
from opsagent.sources.files.logs.records import CUT_LINE_CHARACTERS, Records
from opsagent.sources.files.logs.spool import Entry
from opsagent.sources.files.owners import Owner, read_labels, workload

_MONTH = f"(?i:{'|'.join(MONTHS)})[a-z]*+"
_ZONE = rf"(?:Z|[-+]\d\d(?::?\d\d)?| [-+]\d\d:?\d\d| (?:{'|'.join(ZONE_HOURS)})\b)"
_CLOCK = rf"\d\d?:\d\d(?::\d\d(?:[.,]\d++)?)?(?: ?[AP]M\b)?{_ZONE}?"
_STAMP = (
    rf"(?:[A-Z][a-z][a-z] {_MONTH} +\d\d? {_CLOCK} 20\d\d\b"
    rf"|(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?[Tt _]|\d\d?[-/.]\d\d?[-/.]\d{{4}},? "
    rf"|(?:[A-Z][a-z][a-z],? )?\d\d?[-/ ]{_MONTH}[-/ ]\d{{4}}[: ]"
    rf"|(?:[A-Z][a-z][a-z] )?{_MONTH} +\d\d?(?:,? \d{{4}})?,? ){_CLOCK})"
)
# A level that is aligned to the right would look like a stack frame.
_PADDING = r"(?<!Z) {4,}+(?=(?:ERROR|WARN|INFO|DEBUG|FATAL|CRIT))"
_LEADING = re.compile(rf"((?>{_STAMP})|1\d{{9}}(?:\.\d++|\d{{3}})?)(?:{_PADDING}| |$)", re.ASCII)
_KLOG = re.compile(r"[IWEF](\d{4} \d\d:\d\d:\d\d(?:\.\d++)?) ", re.ASCII)
# After a colour, a level, a client's address or Redis's role; never in the middle of a sentence.
_EMBEDDED = re.compile(
    rf"(?:\x1b\[[\d;]*+m|<\d++>(?:1 )?|\[?[A-Z]{{1,8}}\]?[:,]? *+|\d++:[A-Z] "
    rf"|(?:\S++ ){{1,2}}- \S++ )?\[?((?>{_STAMP}))",
    re.ASCII,
)
_PREFIX = re.compile(r"\[pod/([^/\] ]++)/([^\] ]++)\] |([a-z][\w.-]*?)[-_](\d++) ++\| ", re.ASCII)
_LABELS = re.compile(r'(\{(?:\w++="(?:[^"\\]++|\\.)*+"(?:, )?)*+\})( ++|$)')
_CRI = re.compile(r"std(?:out|err) ([FP])(?: |$)")
_SYSLOG = re.compile(r"([\w.-]++) ([\w./-]++)(?:\[\d++\])?: ")
_SYSTEM_LOGS = ("syslog", "messages", "journal", "daemon")
_decode = json.JSONDecoder(strict=False).raw_decode


class Layouts:
    """Of one file."""

    def __init__(self, default: Owner, dates: Dates, records: Records) -> None:
        self.unfinished = False  # the runtime cut the last line, and its rest is to come
        self.is_logcli = False
        self.prefixed: tuple[int, str] | None = None  # the last line without a time, if it had one
        self._dates, self._records = dates, records
        self._is_system_log = default.name.lower() in _SYSTEM_LOGS
        self._own = records.origin_of({})
        self._common: dict[str, str] = {}
        self._label_width = 1 << 20
        self._labelled = lru_cache(maxsize=4096)(self._origin_of_labels)
        self._named = lru_cache(maxsize=4096)(self._origin_of_name)
        self._prefixed = lru_cache(maxsize=4096)(self.origin_of_prefix)

    @property
    def is_ordinary(self) -> bool:
        """Whether a line can be read with no regard to the lines before it or the file's name."""
        return not (self.is_logcli or self._is_system_log)

    def read(self, line: str) -> Entry | None:
        """None where the line has no time of its own. Raises ValueError."""
        if line[0] == "{":
            return self._json(line)
        if stamp := _LEADING.match(line):
            return self._after_stamp(self._dates.read(stamp[1]), line[stamp.end() :])
        if prefix := _PREFIX.match(line):
            return self._after_prefix(prefix, line[prefix.end() :])
        if logfmt.OPENING.match(line) and (field := logfmt.TIME.of_each(line)[0]):
            names = logfmt.SERVICE.of_each(line) + logfmt.NAMESPACE.of_each(line)
            return self._dates.read(field), self.origin_of_fields(*names), line
        # Text that was copied from a web page may have no-break spaces.
        if stamp := _KLOG.match(line) or _EMBEDDED.match(line.replace("\xa0", " ")):
            return self._dates.read(stamp[1]), self._own, line
        return None

    def is_chatter(self, line: str) -> bool:
        """What logcli says on standard error. It names the labels that it leaves off the lines."""
        if not (said := CHATTER.match(line)):
            return False
        if said[1]:
            self.is_logcli, self._common = True, read_labels(said[1])
            self._own = self._records.origin_of(self._common)
            self._labelled.cache_clear()
        return True

    def _json(self, line: str) -> Entry:
        try:
            record, end = _decode(line)
        except (ValueError, RecursionError):
            raise ValueError("not valid JSON") from None
        if end < len(line) and line[end:].strip(" \t,"):
            raise ValueError("not valid JSON")
        if self._common and isinstance(labels := record.get("labels", {}), dict):
            record["labels"] = self._common | labels
        entry = self._records.read(record, line)
        if "log" in record and "stream" in record:  # Docker's
            self.unfinished = len(entry[2]) > CUT_LINE_CHARACTERS and not str(
                record["log"]
            ).endswith("\n")
        return entry

    def _after_stamp(self, time: float, text: str) -> Entry:
        if text[:3] == "std" and (cri := _CRI.match(text)):
            self.unfinished = cri[1] == "P"
            return time, self._own, text[cri.end() :]
        if text[:1] == "{" and (labels := _LABELS.match(text)):
            self.is_logcli = True
            # Labels are padded to one width; spaces beyond it indent a stack frame.
            if text[labels.end() : labels.end() + 3] not in ("at ", "Fil", "...", ""):
                self._label_width = min(labels.end(), self._label_width)
            start = labels.end()
            if labels.end(1) < self._label_width < start:
                start = self._label_width
            return time, self._labelled(labels[1]), text[start:]
        if self._is_system_log and (syslog := _SYSLOG.match(text)):
            return time, self._named(syslog[2], "", syslog[1]), text[syslog.end() :]
        return time, self._own, text

    def _after_prefix(self, prefix: re.Match[str], text: str) -> Entry | None:
        origin = self._prefixed(prefix[0])
        if text and not _PREFIX.match(text) and (entry := self.read(text)):
            return entry[0], origin if entry[1] == self._own else entry[1], entry[2]
        self.prefixed = origin, text
        return None

    def origin_of_prefix(self, text: str) -> int:
        if not (prefix := _PREFIX.match(text)):
            return self._own
        pod, container, name, replica = prefix.groups()
        return self._named(workload(pod) if pod else name, "", f"{pod} {container} {replica}")

    def origin_of_fields(self, service: str, namespace: str) -> int:
        return self._named(service, namespace, "") if service else self._own

    def _origin_of_labels(self, text: str) -> int:
        return self._records.origin_of(self._common | read_labels(text))

    def _origin_of_name(self, name: str, namespace: str, replica: str) -> int:
        return self._records.origin_of({"service": name, "namespace": namespace, "pod": replica})
