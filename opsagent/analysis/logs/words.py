"""Splits a message into words, and judges which of them could be a name and not its meaning."""

import re
from typing import NamedTuple

from opsagent.analysis.logs.variables import WILDCARD

# How many different words a position must show before it is taken for a variable.
_FIXED = 0  # never
AFTER_CLEAR_CUE = 2  # `user alice`, `city=paris`
_AFTER_WEAK_CUE = 3  # `to paris`
_WITHOUT_CUE = 4

# What went wrong, and in what. Messages that differ in one of these never merge.
_TELLING = frozenset(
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
_TELLING_CHINESE = (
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
_NAME_OF_A_PART = re.compile(r"(?:Exception|Error|[Ss]ervice|-svc)$|^[45]\d\d$|^E[A-Z]{4,}$")
_IDENTIFIER = re.compile(r"[a-z][A-Z]|^[A-Z_]{2,}$|\w\.[A-Za-z]|ed$")

_HAN = r"\u3400-\u9fff"
_KNOWN_CHINESE = f"{_TELLING_CHINESE}|用户|客户|账号|商品|车站|订单|从|到"
_TOKEN = re.compile(
    rf"( ?)({_KNOWN_CHINESE}|(?:(?!{_KNOWN_CHINESE})[{_HAN}])++"
    rf"|(?:<\*>|[^\W{_HAN}]++|(?<=[\w>])[-.$](?=[\w<]))++|\S)"
)
_CHINESE_TERM = re.compile(_TELLING_CHINESE)
_MAX_CHINESE_NAME_LENGTH = 4
_QUOTES = frozenset("\"'`“‘「")
_ASSIGNMENTS = frozenset("=:：")
_VALUE_ENDS = frozenset(("", *",;)]}，；\"'"))


class TemplateWord(NamedTuple):
    space: str  # what stands before it
    text: str
    variety_needed: int


def split_words(message: str, limit: int) -> tuple[TemplateWord, ...]:
    """The first words and punctuation marks of a message whose variables are replaced."""
    tokens = _TOKEN.findall(message)[:limit]
    texts = ["", "", "", *(text for _, text in tokens), "", ""]
    return tuple(
        TemplateWord(
            space, text, _variety_needed(text, space, texts[at : at + 3], texts[at + 4 : at + 6])
        )
        for at, (space, text) in enumerate(tokens)
    )


def telling_words(text: str) -> frozenset[str]:
    """The words that say what went wrong, such as "refused"."""
    return _TELLING.intersection(re.findall("[a-z]+", text.lower())).union(
        _CHINESE_TERM.findall(text)
    )


def _variety_needed(text: str, space: str, before: list[str], after: list[str]) -> int:
    if not (text[0].isalnum() or text.startswith(WILDCARD)) or _is_telling(text):
        return _FIXED
    needed = _cue(space, before, after)
    # Only a clear cue outweighs looking like code or like a verb.
    return _FIXED if needed != AFTER_CLEAR_CUE and _IDENTIFIER.search(text) else needed


def _is_telling(text: str) -> bool:
    if "\u3400" <= text[0] <= "\u9fff":
        return len(text) > _MAX_CHINESE_NAME_LENGTH or _CHINESE_TERM.fullmatch(text) is not None
    return text.lower() in _TELLING or _NAME_OF_A_PART.search(text) is not None


def _cue(space: str, before: list[str], after: list[str]) -> int:
    is_quoted = before[-1] in _QUOTES and after[0] in (before[-1], *"”’」")
    earlier, previous = (word.lower() for word in (before[:2] if is_quoted else before[1:]))
    if previous in _ASSIGNMENTS:
        if _KEY_OF_A_REASON.search(earlier) or _is_telling(earlier or " "):
            return _FIXED
        is_value = previous == "=" or after[0] in _VALUE_ENDS or earlier in _NAMES_FOLLOW
        return AFTER_CLEAR_CUE if is_value else _WITHOUT_CUE
    if is_quoted:
        return AFTER_CLEAR_CUE
    if previous in _NAMES_FOLLOW:
        # Chinese runs on without a space whether or not a name follows.
        return AFTER_CLEAR_CUE if space else _AFTER_WEAK_CUE
    if previous in _VERBS_FOLLOW or (previous == "to" and earlier in _VERBS_FOLLOW):
        return _FIXED
    if (previous, after[0]) == ("from", "to") or (before[0], previous) == ("from", "to"):
        return AFTER_CLEAR_CUE
    return _AFTER_WEAK_CUE if previous in _NAMES_MAY_FOLLOW else _WITHOUT_CUE
