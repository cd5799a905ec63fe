"""Groups log events by the statement that logged them.

As in Drain, obvious variables are replaced first, and messages of one shape are then compared word
by word. Unlike in Drain, groups are split from the top down instead of grown line by line, so the
result does not depend on the order of the lines.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from opsagent.analysis.logs.events import LogEvent
from opsagent.analysis.logs.levels import Level
from opsagent.util.text import MASK, one_line

WILDCARD = "<*>"
_VARIABLE = re.compile(
    r"""
    (?<![A-Za-z0-9])
    (?:
        [0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}
      | (?<=-)(?=[a-z]*+\d)[a-z0-9]{8,10}-[a-z0-9]{5}\b          # the end of a pod's name
      | (?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b(?<![a-z]{4})      # IPv6, a MAC address
      | \d\d/[A-Z][a-z]{2}/\d{4}
      | (?:(?<![^=:(\[])[-+])?\d++(?:[.,]\d++)*+(?:[µμ]s|%|[A-Za-z0-9]*+)
      | (?P<word>[A-Za-z]++\d[A-Za-z0-9]*+)
      | [a-f]{8,}+\b
    )
    """,
    re.VERBOSE | re.ASCII,
)
# Names with a digit in them: s3, utf8mb4, OAuth2Client, sha256.
_READABLE = re.compile(
    r"(?![0-9a-f]{4,}$)(?:[a-z]+\d(?:[a-z]+\d?)?|[A-Z]+\d)"
    r"|[A-Z]*+[a-z]*+(?:[A-Z][a-z]{2,}+)*+\d(?:[A-Z][a-z]{2,}+)++"
    r"|(?i:sha|base|u?int|float|utf|aes|x|win|ipv|oauth)(?:[246]|16|32|64|86|128|256|509|512)"
    r"|p(?:50|75|90|95|99|999)|i18n"
)
_WILDCARD_RUN = re.compile(r"<\*>(?:(?:[-:.,/+_ ]|, )?<\*>)++")
_DATE_WORDS = re.compile(
    r"\b(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? (?:<\*> )?)?"
    r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) (?=<\*>)"
)
_FAILURE_CODE = re.compile(r"[45](?<![\w.,/-].)\d\d(?![\w%/-]|[.,:]\d| ?(?:ms|bytes)\b)", re.ASCII)
_BEFORE_STATUS = re.compile(
    r"""(?:
        (?i:status|code|\bhttp|response|responded(?:\ with)?|状态码)["']?\ ?[=:：]?\ ?["'\[(]?
      | HTTP/[\d.]+"?\ | ^"[^"]*"\ | \b(?:GET|POST|PUT|PATCH|DELETE|HEAD)\ \S+\ (?:->\ |-\ )?
    )$""",
    re.VERBOSE,
)
_AFTER_STATUS = re.compile(
    r"[ :]{1,2}\(?(?i:bad |unauth|forbidden|not found|conflict|too many|internal|service una"
    r"|gateway|server error|client error|from )|$"
)
_RETURNED = re.compile(r"(?:returned|got|answered|received|with) $")

# How many different words must occur at a position before it counts as a variable.
_FIXED = 0  # never a variable
_AFTER_CLEAR_CUE = 2  # `user alice`, `city=paris`
_AFTER_WEAK_CUE = 3  # `to paris`
_WITHOUT_CUE = 4
_CHINESE_KEY_WORDS = (
    "失败|成功|超时|拒绝|重置|异常|错误|不足|不存在|已存在|不可用|耗尽|中断|关闭|过期|无效|溢出|死锁|为空"
    "|数据库|缓存|连接|网络|磁盘|内存|权限|余额|库存|密码|服务"
    "|登录|注册|支付|退款|查询|创建|更新|删除|取消|发送|调用|读取|写入|请求"
)
_NAMES_FOLLOW = frozenset(
    """
    account author city client customer for item member merchant name owner player product
    station tenant user username 用户 客户 账号 商品 车站
    """.split()  # noqa: SIM905
)
_NAMES_MAY_FOLLOW = frozenset(("at", "by", "from", "in", "of", "to", "从", "到"))
_VERBS_FOLLOW = frozenset(("cannot", "not", "failed", "unable", "error", "while"))
_KEY_OF_A_REASON = re.compile(r"(?i)(?:reason|cause|code|status|state|result|err|error|type)$")
_ERROR_OR_SERVICE_NAME = re.compile(r"(?:Exception|Error|[Ss]ervice|-svc)$|^[45]\d\d$|^E[A-Z]{4,}$")
_IDENTIFIER = re.compile(r"[a-z][A-Z]|^[A-Z_]{2,}$|\w\.[A-Za-z]|ed$")
_HAN = r"\u3400-\u9fff"
_KNOWN_CHINESE = f"{_CHINESE_KEY_WORDS}|用户|客户|账号|商品|车站|订单|从|到"
_TOKEN = re.compile(
    rf"( ?)({_KNOWN_CHINESE}|(?:(?!{_KNOWN_CHINESE})[{_HAN}])++"
    rf"|(?:<\*>|[^\W{_HAN}]++|(?<=[\w>])[-.$](?=[\w<]))++|\S)"
)
_CHINESE_TERM = re.compile(_CHINESE_KEY_WORDS)
_MAX_CHINESE_NAME_LENGTH = 4
_QUOTES = frozenset("\"'`“‘「")
_ASSIGNMENTS = frozenset("=:：")
_VALUE_ENDS = frozenset(("", *",;)]}，；\"'"))

_MAX_TEMPLATE_LENGTH = 200
# Beyond these limits, a message is mostly payload.
_MAX_CHARACTERS_READ = 600
_MAX_WORDS_READ = 60
_MAX_LITERALS = 3
_MIN_LITERAL_LENGTH = 4
_NOT_CONSTANT = re.compile(f"{re.escape(WILDCARD)}|{re.escape(MASK)}|…")
FAILURE_STATUS = re.compile(r"\b[45]\d\d\b")  # every other number has become a wildcard
_PIECE = re.compile(r"\w+|\W")


# Words that say what went wrong, or where. Messages that differ in one of them never merge.
_KEY_WORDS = frozenset(
    """
    abort aborted absent bad broken busy canceled cancelled cannot closed conflict corrupt crash
    deadline deadlock declined denied down duplicate empty eof err error errors exceeded exception
    exhausted expired fail failed failure false fatal forbidden found full illegal insufficient
    invalid killed leak limit locked lost malformed mismatch missing nil no none not null offline
    ok online open oom overflow panic read refused rejected reset retry slow stale start started
    stop stopped success successful syntax throttled timed timeout true unable unauthorized
    unavailable unexpected unhealthy unknown unreachable unsupported up write
    cache cassandra certificate connection cpu database db disk dns elasticsearch heap kafka
    memcached memory mongo mongodb mysql network pool postgres postgresql queue rabbitmq redis s3
    socket ssl tls
    """.split()  # noqa: SIM905
)


class _TemplateWord(NamedTuple):
    space: str  # the space before it, if any
    text: str
    variety_needed: int  # how many different words make this position a variable


_Message = tuple[_TemplateWord, ...]


@dataclass(frozen=True)
class Template:
    """A message with wildcards for its variables, and the events that match it."""

    text: str
    level: Level
    events: tuple[LogEvent, ...]  # of one service, by time


def mine_templates(events: Iterable[LogEvent]) -> list[Template]:
    """Return the templates of the events, most frequent first. Each event is in exactly one.

    Events with different exceptions stay apart, so two templates can have the same text.
    """
    generalise, read_cause = cache(without_variables), cache(_key_words)
    alike: defaultdict[tuple[Hashable, str], list[LogEvent]] = defaultdict(list)
    for event in events:
        origin = (event.service, event.level, event.exception, read_cause(event.cause))
        alike[origin, generalise(event.message[:_MAX_CHARACTERS_READ])].append(event)

    shapes: defaultdict[Hashable, dict[_Message, list[LogEvent]]] = defaultdict(dict)
    split = cache(_split_words)
    for (group, text), members in alike.items():
        message = split(text, _MAX_WORDS_READ)
        shape = tuple(word.variety_needed or word.text for word in message)
        shapes[group, shape].setdefault(message, []).extend(members)

    templates = [
        _build_template(cluster, [event for message in cluster for event in by_message[message]])
        for by_message in shapes.values()
        for cluster in _clusters(sorted(by_message))
    ]
    return sorted(templates, key=lambda t: (-len(t.events), t.text, _event_order(t.events[0])))


def constant_fragments(template: Template) -> tuple[str, ...]:
    """Return the longest constant fragments that every event's line contains, a status first."""
    lines = {event.line for event in template.events}
    fragments = {
        fragment.strip()
        for constant in _NOT_CONSTANT.split(template.text)
        for fragment in _verbatim(constant, lines)
    }
    chosen: list[str] = []
    for fragment in sorted(fragments, key=lambda text: (-len(text), text)):
        is_useful = len(fragment) >= _MIN_LITERAL_LENGTH and any(map(str.isalnum, fragment))
        if is_useful and not any(fragment in longer for longer in chosen):
            chosen.append(fragment)
    chosen.sort(key=lambda text: not FAILURE_STATUS.search(text))
    return tuple(chosen[:_MAX_LITERALS])


def without_variables(message: str) -> str:
    """Replace numbers, ids, addresses and times with wildcards, keeping 4xx and 5xx statuses."""
    pieces = []
    start = 0
    for code in _FAILURE_CODE.finditer(message):
        if _is_status(message, code):
            pieces += [_replace_variables(message[start : code.start()]), code[0]]
            start = code.end()
    pieces.append(_replace_variables(message[start:]))
    return _tidy("".join(pieces))


def _is_status(message: str, code: re.Match[str]) -> bool:
    before = message[max(0, code.start() - 200) : code.start()]
    if _BEFORE_STATUS.search(before):
        return True
    after = _AFTER_STATUS.match(message, code.end())
    if after is None:
        return False
    has_reason = after[0].strip() not in ("", "from")
    return has_reason or _RETURNED.search(before) is not None


def _replace_variables(text: str) -> str:
    # Most words recur, so replacing word by word lets the cache do the work.
    return " ".join(map(_replace_in_word, text.split(" ")))


@lru_cache(maxsize=8192)
def _replace_in_word(word: str) -> str:
    return _VARIABLE.sub(_wildcard, word.replace(MASK, WILDCARD))


def _wildcard(match: re.Match[str]) -> str:
    return match[0] if match.lastgroup and _READABLE.fullmatch(match[0]) else WILDCARD


@lru_cache(maxsize=2048)
def _tidy(text: str) -> str:
    """Collapse whitespace, and use one wildcard for a whole date, address or list of numbers."""
    return _WILDCARD_RUN.sub(WILDCARD, _DATE_WORDS.sub("", " ".join(text.split())))


def _split_words(message: str, limit: int) -> tuple[_TemplateWord, ...]:
    """Split a message, whose variables are already replaced, into at most `limit` tokens."""
    tokens = _TOKEN.findall(message)[:limit]
    texts = ["", "", "", *(text for _, text in tokens), "", ""]
    return tuple(
        _TemplateWord(
            space, text, _variety_needed(text, space, texts[at : at + 3], texts[at + 4 : at + 6])
        )
        for at, (space, text) in enumerate(tokens)
    )


def _key_words(text: str) -> frozenset[str]:
    """Return the words that say what went wrong, such as "refused"."""
    return _KEY_WORDS.intersection(re.findall("[a-z]+", text.lower())).union(
        _CHINESE_TERM.findall(text)
    )


def _variety_needed(text: str, space: str, before: list[str], after: list[str]) -> int:
    if not (text[0].isalnum() or text.startswith(WILDCARD)) or _is_key_word(text):
        return _FIXED
    needed = _variety_from_context(space, before, after)
    # A word that looks like code or a verb is fixed, unless it follows a clear cue.
    return _FIXED if needed != _AFTER_CLEAR_CUE and _IDENTIFIER.search(text) else needed


def _is_key_word(text: str) -> bool:
    if "\u3400" <= text[0] <= "\u9fff":
        return len(text) > _MAX_CHINESE_NAME_LENGTH or _CHINESE_TERM.fullmatch(text) is not None
    return text.lower() in _KEY_WORDS or _ERROR_OR_SERVICE_NAME.search(text) is not None


def _variety_from_context(space: str, before: list[str], after: list[str]) -> int:
    """Return the variety that a word needs, judging by the words on either side of it."""
    is_quoted = before[-1] in _QUOTES and after[0] in (before[-1], *"”’」")
    earlier, previous = (word.lower() for word in (before[:2] if is_quoted else before[1:]))
    if previous in _ASSIGNMENTS:
        if _KEY_OF_A_REASON.search(earlier) or _is_key_word(earlier or " "):
            return _FIXED
        is_value = previous == "=" or after[0] in _VALUE_ENDS or earlier in _NAMES_FOLLOW
        return _AFTER_CLEAR_CUE if is_value else _WITHOUT_CUE
    if is_quoted:
        return _AFTER_CLEAR_CUE
    if previous in _NAMES_FOLLOW:
        # Chinese has no space here whether or not a name follows, so the cue is weaker.
        return _AFTER_CLEAR_CUE if space else _AFTER_WEAK_CUE
    if previous in _VERBS_FOLLOW or (previous == "to" and earlier in _VERBS_FOLLOW):
        return _FIXED
    if (previous, after[0]) == ("from", "to") or (before[0], previous) == ("from", "to"):
        return _AFTER_CLEAR_CUE
    return _AFTER_WEAK_CUE if previous in _NAMES_MAY_FOLLOW else _WITHOUT_CUE


def _clusters(messages: list[_Message]) -> Iterator[list[_Message]]:
    """Split messages of one shape until those that remain together differ only in names."""
    columns = ({word.text for word in column} for column in zip(*messages, strict=True))
    varying = {at: values for at, values in enumerate(columns) if len(values) > 1}
    sample = messages[0]
    doubtful = [at for at, values in varying.items() if not _is_variable(sample[at], values)]
    constant = sum(word.text[0].isalnum() for at, word in enumerate(sample) if at not in varying)
    if not varying or (not doubtful and len(varying) <= _max_varying(sample, varying, constant)):
        yield messages
        return
    # The position with the fewest values is the likeliest to tell statements apart.
    position = min(doubtful or varying, key=lambda at: len(varying[at]))
    parts: defaultdict[str, list[_Message]] = defaultdict(list)
    for message in messages:
        parts[message[position].text].append(message)
    for part in parts.values():
        yield from _clusters(part)


def _is_variable(word: _TemplateWord, values: set[str]) -> bool:
    # `node7` was left readable where `node12` was replaced.
    is_numbered = WILDCARD in values and not any(value.isalpha() for value in values)
    return is_numbered or len(values) >= word.variety_needed


def _max_varying(sample: _Message, varying: Collection[int], constant_words: int) -> int:
    """Return how many positions may vary. It is halved unless they all follow a clear cue."""
    all_cued = all(sample[at].variety_needed == _AFTER_CLEAR_CUE for at in varying)
    return constant_words if all_cued else constant_words // 2


def _build_template(messages: list[_Message], events: list[LogEvent]) -> Template:
    text = "".join(
        column[0].space + (column[0].text if len({w.text for w in column}) == 1 else WILDCARD)
        for column in zip(*messages, strict=True)
    )
    if len(messages[0]) == _MAX_WORDS_READ:
        text += "…"
    # The cut must not leave half a wildcard.
    text = re.sub(r"<\*?…$", "…", one_line(text, _MAX_TEMPLATE_LENGTH))
    return Template(text, events[0].level, tuple(sorted(events, key=_event_order)))


def _event_order(event: LogEvent) -> tuple[float, str, str, str, str, int, str]:
    what = (event.line, event.message, event.cause, event.level, event.exception or "")
    return (event.time, event.service, *what)


def _verbatim(constant: str, lines: Collection[str]) -> Iterator[str]:
    """Yield the parts of `constant` that every line contains. Escapes or fields may split it."""
    if all(constant in line for line in lines):
        yield constant
        return
    run = ""
    for piece in _PIECE.findall(constant):
        if all(run + piece in line for line in lines):
            run += piece
        else:
            yield run
            run = piece if piece.isalnum() and all(piece in line for line in lines) else ""
    yield run
