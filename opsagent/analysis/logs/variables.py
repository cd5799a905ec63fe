"""Finds the parts of a message that may be variables.

`without_variables` replaces those that are variable by their look alone, such as numbers and ids.
`split_tokens` marks those that only other messages can show to be, such as hosts and names. A value
is one token however long it is, so that all messages of a statement have one shape.
"""

import re
from enum import IntEnum, auto
from functools import lru_cache
from typing import NamedTuple

from opsagent.util.text import MASK

WILDCARD = "<*>"
_VARIABLE = re.compile(
    r"""
    (?<![A-Za-z0-9])
    (?:
        [0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}
      | (?<=-)(?=[a-z]*+\d)[a-z0-9]{8,10}-[a-z0-9]{5}\b          # the end of a pod's name
      | (?:[0-9a-f]{0,4}:){2,7}[0-9a-f]{1,4}\b(?<![a-z]{4})      # IPv6, a MAC address
      | \d\d/[A-Z][a-z]{2}/\d{4}
      # After a word or a number, `-` is a hyphen and not a sign.
      | (?:(?<![\])>.-])[-+])?\d++(?>(?:[.,]\d++)*)(?:[µμ]s|%|[A-Za-z0-9]*+)
      | (?P<word>[A-Za-z]++\d[A-Za-z0-9]*+)
      | [a-f]{8,}+\b
    )
    """,
    re.VERBOSE | re.ASCII,
)
# Names with a digit in them: s3, utf8mb4, OAuth2Client, sha256.
_READABLE = re.compile(
    r"(?![0-9a-f]{4,}$)(?:[a-z]+\d(?:[a-z]+\d?)?|[A-Z]+\d)"
    r"|[A-Z]*+[a-z]*+(?>(?:[A-Z][a-z]{2,}+)*)\d(?>(?:[A-Z][a-z]{2,}+)+)"
    r"|(?i:sha|base|u?int|float|utf|aes|x|win|ipv|oauth)(?:[246]|16|32|64|86|128|256|509|512)"
    r"|p(?:50|75|90|95|99|999)|i18n"
)
_HOST_AND_PORT = re.compile(r"[a-z]{2,}+\d{1,3}+:\d{2,5}+(?![\w:])")  # pg01:5432
_WILDCARD_RUN = re.compile(r"<\*>(?>(?:(?:[-:.,/+_ ]|, )?<\*>)+)")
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
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)
_RETURNED = re.compile(r"(?:returned|got|answered|received|with) $")


class Look(IntEnum):
    """What a token is, judging by its own text."""

    FIXED = auto()  # punctuation, or a word that says what went wrong
    NUMBER = auto()  # wildcards with their units, or a value that was left empty
    ID = auto()  # `job_<*>_a`, `node7`
    PATH = auto()
    HOST = auto()  # `mail.example.com`, `ledger:<*>`, `redis`
    PHRASE = auto()  # a quoted value of several words, or a list in brackets
    CODE = auto()  # `getUser`, `RUNNING`, or a verb such as `saved`
    WORD = auto()


class Cue(IntEnum):
    """What the words before a token say about it."""

    REASON = auto()  # `reason=fraud`, `failed to save`
    HOST = auto()  # `upstream=ledger`
    NAME = auto()  # `user alice`
    KEY = auto()  # `colour=red`
    CLEAR = auto()  # `for alice`, `'alice'`, `error: alice,`
    WEAK = auto()  # `to paris`
    NONE = auto()


class Token(NamedTuple):
    space: str  # the space before it, if any
    text: str
    look: Look
    cue: Cue
    value: str  # the text to compare; all numbers are alike
    shape: str  # messages that differ in this never merge


# Words that say what went wrong, or with what. Messages that differ in one of them never merge.
_KEY_WORDS = frozenset(
    """
    abort aborted absent bad broken busy canceled cancelled cannot closed conflict corrupt crash
    deadline deadlock declined denied down duplicate empty eof err error errors exceeded exception
    exhausted expired fail failed failure false fatal forbidden found full illegal insufficient
    invalid killed leak limit locked lost malformed mismatch missing nil no none not null offline
    ok online open oom overflow panic read refused rejected reset retry slow stale start started
    stop stopped success successful syntax throttled timed timeout true unable unauthorized
    unavailable unexpected unhealthy unknown unreachable unsupported up write
    """.split()  # noqa: SIM905
)
# These are key words too, but not as part of a name such as `cache-7`.
_RESOURCES = frozenset(
    """
    cache certificate connection cpu database db disk dns heap memory network pool queue socket ssl
    tls
    """.split()  # noqa: SIM905
)
_PRODUCTS = frozenset(
    """
    cassandra elasticsearch kafka memcached mongo mongodb mysql postgres postgresql rabbitmq redis
    s3
    """.split()  # noqa: SIM905
)
_ALL_KEY_WORDS = _KEY_WORDS | _RESOURCES | _PRODUCTS
_CHINESE_KEY_WORDS = (
    "失败|成功|超时|拒绝|重置|异常|错误|不足|不存在|已存在|不可用|耗尽|中断|关闭|过期|无效|溢出|死锁|为空"
    "|数据库|缓存|连接|网络|磁盘|内存|权限|余额|库存|密码|服务"
    "|登录|注册|支付|退款|查询|创建|更新|删除|取消|发送|调用|读取|写入|请求"
)
_CHINESE_TERM = re.compile(_CHINESE_KEY_WORDS)
_MAX_CHINESE_NAME_LENGTH = 4
_ERROR_OR_SERVICE_NAME = re.compile(
    r"(?<![\w-])[\w-]*(?:Exception|Error|[Ss]ervice|-svc)\b|(?<!\w)(?:[45]\d\d|E[A-Z]{4,})\b"
)
_SERVICE_NAME = re.compile(r"(?<![\w-])[\w-]+(?:[Ss]ervice|-svc)\b")
_CODE = re.compile(r"[a-z][A-Z]|^[A-Z_]{2,}$|\w\.[A-Za-z]|ed$")
_DOMAIN = re.compile(r"[\w<*>.-]+\.([a-z]{2,})")
# In a public domain, a label that ends in "service" is no service of this system.
_PUBLIC_DOMAIN = re.compile(r"\.(?!svc|lan)[a-z]{2,3}(?::<\*>)?$")
_CONSTANT = re.compile(r"[A-Z_]{2,}")
_DIGITS = re.compile(r"<\*>|\d")

_NAMES_FOLLOW = frozenset(
    """
    account author city client customer item member merchant name owner player product station
    tenant user username 用户 客户 账号 商品 车站
    """.split()  # noqa: SIM905
)
_NAMES_MAY_FOLLOW = frozenset(("at", "by", "from", "in", "of", "to", "从", "到"))
_VERBS_FOLLOW = frozenset(("cannot", "not", "failed", "unable", "error", "while"))
_KEY_OF_A_REASON = re.compile(r"(?:reason|cause|code|status|state|result|err|error|type)$")
_KEY_OF_A_HOST = re.compile(
    r"(?:host(?:name)?|addr(?:ess)?|upstream|backend|target|dependency|callee|peer|server|service"
    r"|svc|broker|endpoint|ur[il]|dest(?:ination)?)$"
)
_QUOTES = frozenset("\"'`“‘「")
_ASSIGNMENTS = frozenset("=:：")
_VALUE_ENDS = frozenset(("", *",;)]}，；\"'"))

_KNOWN_CHINESE = f"{_CHINESE_KEY_WORDS}|用户|客户|账号|商品|车站|订单|从|到"
# Slow to compile, so it is left to the first message that needs it.
_CHINESE_WORD = rf"{_KNOWN_CHINESE}|(?>(?:(?!{_KNOWN_CHINESE})[\u3400-\u9fff])+)"
_JOINT = r"(?:-++|[.$@])"
_NAME = rf"(?>(?:<\*>|\w++|(?<=[\w>]){_JOINT}(?=[\w<]))+)"
_UNIT = r"(?:[kKMGT]i?B|B|bytes?|[mnuµ]?s|(?:milli)?sec(?:ond)?s?|min(?:ute)?s?|hours?|days?)"
_AMOUNT = rf"[<>~\#*]?<\*>(?!\w|{_JOINT}[\w<])\#?(?:\ {_UNIT}\b(?![-=]))?"
_TOKEN = re.compile(
    rf"""
    (?P<space>\ ?) \0*+
    (?:
        # A longer quotation is a message of its own, and is compared word by word.
        (?P<PHRASE>
            (?<=[\s=:(\[](?P<quote>["'])) \w[\w.-]*+(?:\ [\w.<*>-]++){{1,2}} (?=(?P=quote))
          | (?<=\[) {_NAME}(?>(?:,\ ?{_NAME})+) (?=\]) )
      | (?P<NUMBER>
            {_AMOUNT}(?>(?:,?\ ?{_AMOUNT}|\ ?\({_AMOUNT}\))*)
          | (?<=\()(?=\)) | (?<=\[)(?=\]) )
      | (?P<HOST> [a-z][a-z\d+]{{1,15}}://(?:<\*>|[\w.:@-])*(?:<\*>|\w) )
      | (?P<PATH>
            (?:\b[A-Z]:|(?<![\w>])[.~]{{1,2}})?
            [/\\](?>(?:<\*>|[\w/\\?&=%+~@$\#*-]|[.:]++(?=[\w</\\]))*) )
      | {_NAME}(?::<\*>(?![\w.-]\w)|\(<\*>\))?
      | [^\s\0]
    )
    """,
    re.VERBOSE,
)
# A place in the code says which failure this is.
_SOURCE_LINE = re.compile(r'\.(?:java|kt|scala|go|py|rb|[jt]s|cs|php|rs|c|cpp)(?::|"?,? line )<\*>')
_EMPTY_VALUE = re.compile(r"(?<=\w=)(?=[,;)\]]|$| [\w.-]++=)")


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
    if _announces_status(before.translate(_DIGITS_TO_ZERO)):
        return True
    after = _AFTER_STATUS.match(message, code.end())
    if after is None:
        return False
    has_reason = after[0].strip() not in ("", "from")
    return has_reason or _RETURNED.search(before) is not None


@lru_cache(maxsize=2048)
def _announces_status(before: str) -> bool:
    # With its digits zeroed, the text before a status recurs.
    return _BEFORE_STATUS.search(before) is not None


def _replace_variables(text: str) -> str:
    # Most words recur, so replacing word by word lets the cache do the work.
    return " ".join(map(_replace_in_word, text.split(" ")))


@lru_cache(maxsize=8192)
def _replace_in_word(word: str) -> str:
    if word.isascii() and word.isdigit():
        return WILDCARD
    return _VARIABLE.sub(_wildcard, word.replace(MASK, WILDCARD))


def _wildcard(match: re.Match[str]) -> str:
    is_name = match.lastgroup and (
        _READABLE.fullmatch(match[0]) or _HOST_AND_PORT.match(match.string, match.start())
    )
    return match[0] if is_name else WILDCARD


@lru_cache(maxsize=2048)
def _tidy(text: str) -> str:
    """Collapse whitespace, and use one wildcard for a whole date, address or list of numbers."""
    return _WILDCARD_RUN.sub(WILDCARD, _DATE_WORDS.sub("", " ".join(text.split())))


def key_words(text: str) -> frozenset[str]:
    """Return the words that say what went wrong, such as "refused"."""
    words = _ALL_KEY_WORDS.intersection(re.findall("[a-z]+", text.lower()))
    return words.union(_CHINESE_TERM.findall(text))


class _Piece(NamedTuple):
    space: str
    text: str
    look: Look


def split_tokens(message: str, limit: int) -> tuple[Token, ...]:
    """Split a message, whose variables are already replaced, into at most `limit` tokens."""
    pieces = _pieces(message)[:limit]
    texts = ["", "", "", *(piece.text.lower() for piece in pieces), ""]
    tokens = []
    for at, (space, text, look) in enumerate(pieces):
        is_key = texts[at + 4] == "=" and WILDCARD not in text
        if is_key or look is Look.FIXED:
            tokens.append(_token(space, text, Look.FIXED, Cue.NONE))
            continue
        cue = _cue(space, texts[at : at + 3], texts[at + 4])
        if cue is Cue.NAME:
            texts[at + 3] = WILDCARD  # a user who is called `user` is no cue for the next word
        tokens.append(_token(space, text, look, cue))
    return tuple(tokens)


def _pieces(message: str) -> list[_Piece]:
    if not message.isascii():  # Chinese has no spaces, so mark the ends of its words
        message = re.sub(_CHINESE_WORD, "\0\\g<0>\0", message)
    pieces: list[_Piece] = []
    for match in _TOKEN.finditer(message):
        space, kind = match["space"], match.lastgroup or "space"
        text = match[0].lstrip(" \0")
        look = _look(text) if kind == "space" else Look[kind]
        if "." in text and _SOURCE_LINE.match(message, match.end() - len(text) + text.rfind(".")):
            look = Look.FIXED
        if look is Look.ID and pieces and _is_same_series(pieces[-1].text, text):
            last = pieces.pop()
            space, text = last.space, last.text + space + text
        pieces.append(_Piece(space, text, look))
        lacks_path = kind == "HOST" and not message.startswith("/", match.end())
        if lacks_path or (text == "=" and _EMPTY_VALUE.match(message, match.end())):
            pieces.append(_Piece("", "", Look.NUMBER))
    return pieces


def _is_same_series(earlier: str, text: str) -> bool:
    return _DIGITS.sub("", earlier.rpartition(" ")[2]) == _DIGITS.sub("", text)


@lru_cache(maxsize=8192)
def _look(text: str) -> Look:
    if "\u3400" <= text[0] <= "\u9fff":
        is_term = len(text) > _MAX_CHINESE_NAME_LENGTH or _CHINESE_TERM.fullmatch(text)
        return Look.FIXED if is_term else Look.WORD
    word = text.lower()
    is_punctuation = len(text) == 1 and not text.isalpha()
    # The only number that is still there is a status.
    if is_punctuation or text.isdigit() or word in _KEY_WORDS or word in _RESOURCES:
        return Look.FIXED
    domain = _DOMAIN.fullmatch(text)
    has_port = text.endswith(f":{WILDCARD}")
    if has_port or word in _PRODUCTS or (domain and domain[1] not in _KEY_WORDS):
        return Look.HOST
    if _DIGITS.search(text):
        return Look.ID
    return Look.CODE if _CODE.search(text) else Look.WORD


def _cue(space: str, before: list[str], after: str) -> Cue:
    """Return what the three tokens before a token, and the one after it, say about it."""
    is_quoted = before[-1] in _QUOTES and after in (before[-1], *"”’」")
    earlier, previous = before[:2] if is_quoted else before[1:]
    if previous in _ASSIGNMENTS:
        if _KEY_OF_A_REASON.search(earlier) or key_words(earlier) == {earlier}:
            return Cue.REASON
        if _KEY_OF_A_HOST.search(earlier):
            return Cue.HOST
        if earlier in _NAMES_FOLLOW:
            return Cue.NAME
        if previous == "=":
            return Cue.KEY
        return Cue.CLEAR if after in _VALUE_ENDS else Cue.NONE
    if previous in _NAMES_FOLLOW:
        # Chinese has no space here whether or not a name follows, so the cue is weaker.
        return Cue.NAME if space or is_quoted else Cue.WEAK
    if is_quoted or previous == "for":
        return Cue.CLEAR
    if previous in _VERBS_FOLLOW or (previous == "to" and earlier in _VERBS_FOLLOW):
        return Cue.REASON
    if (previous, after) == ("from", "to") or (before[0], previous) == ("from", "to"):
        return Cue.CLEAR
    return Cue.WEAK if previous in _NAMES_MAY_FOLLOW else Cue.NONE


@lru_cache(maxsize=8192)
def _token(space: str, text: str, look: Look, cue: Cue) -> Token:
    if cue is Cue.REASON and look in (Look.NUMBER, Look.HOST, Look.PATH):
        cue = Cue.NONE
    if look is Look.FIXED or cue is Cue.REASON or (look is Look.CODE and _is_code(text, cue)):
        return Token(space, text, Look.FIXED, cue, text, text)
    value = WILDCARD if look is Look.NUMBER else text
    shape = " ".join(["", cue.name, *_telling_parts(text, look)])
    return Token(space, text, look, cue, value, shape)


def _telling_parts(text: str, look: Look) -> list[str]:
    """Return the parts of a value that name a failure or a service."""
    if look is Look.HOST:
        return [] if _PUBLIC_DOMAIN.search(text) else _SERVICE_NAME.findall(text)
    words = re.findall(r"(?<=[/=])[a-z]+(?=&|$)" if look is Look.PATH else "[a-z]+", text.lower())
    return [*sorted(_KEY_WORDS.intersection(words)), *_ERROR_OR_SERVICE_NAME.findall(text)]


def _is_code(text: str, cue: Cue) -> bool:
    """Return whether a word that looks like code is a part of the statement, and not a value."""
    if cue is Cue.CLEAR:
        return _CONSTANT.fullmatch(text) is not None  # `from HEALTHY to DEGRADED`
    return cue in (Cue.WEAK, Cue.NONE)
