"""Reads which defaults a message sets or forgets. It checks no value."""

import re
import unicodedata
from dataclasses import dataclass

from opsagent.conversation.roles.reception.lobby import Setting
from opsagent.timeparse.parse import without_times


def _words(english: str, chinese: str) -> re.Pattern[str]:
    pattern = rf"(?<![\w/-])(?:{english})(?![\w/-])|{chinese}"
    return re.compile(pattern, re.IGNORECASE | re.ASCII)


_SETTINGS: dict[Setting, re.Pattern[str]] = {
    "zone": _words(r"time ?zone|zone|tz", "时区"),
    "window": _words(r"window|range|lookback|period|time ?frame", "时间范围|时间窗口|时间段|窗口"),
    "service": _words("services?", "服务"),
}
_ASKS = _words(
    r"^(?:what\S*|which|is|are|was|does|do (?:i|we|you)|did|how|why|should|if|list|tell me"
    r"|show(?! (?:me )?(?:all )?(?:the )?(?:times?|timestamps|everything) in))",
    r"什么|哪|啥|多少|是不是|^(?!.*(?:能|可以)).*吗|^(?:查看|显示|看看|看一?下)",
)
_REFUSES = _words(r"don'?t|do not|never|keep|leave", "不要|别|不用|保持|不变")
_FORGETS = _words(
    r"forget|clear|reset|unset|remove|drop|stop (?:using|assuming|defaulting)|no default",
    "清除|清空|清掉|取消|重置|忘|去掉|删除|恢复",
)
_LASTING = _words(
    r"from (?:now|here) on|going forward|henceforth|for the rest of (?:this|the) \w+|for now"
    r"|unless i say otherwise",
    "从现在(?:开始|起)|从今以?后|今后|以后|往后|接下来|^之后",
)
_OLD_VALUE = _words(
    r"(?:instead of|rather than|not) .*|from (?!\d)(?:\S+ ){1,4}?to",
    r"而不是.*|从[^\d]{1,20}?(?=[改换切])",
)
_JOINT = re.compile(r"[,;。、]|\.\s|\b(?:and|but|with)\b|并且?|然后|和", re.IGNORECASE | re.ASCII)
_IN_A_ZONE = _words(
    r"time(?! ?(?:range|window|frame|period))|times|timestamps", "时间(?!范围|窗口|段)"
)
_ZONE_NAME = _words(
    r"(?:utc|gmt)(?: ?[+-] ?[\d:]+)?|[ecmp][sd]t|[jkbi]st|ces?t|sgt|hkt|ae[sd]t"
    r"|(?:africa|america|asia|australia|europe|pacific|atlantic|indian|etc)/[\w/+-]+",
    "(?!)",
)
_FILLER = _words(
    r"please|pls|ok|okay|thanks|hi|hey|(?:can|could|would) (?:you|we)|let'?s|i'?m|i|am|we|want|you"
    r"|set|change|switch|make|use|using|assume|focus|stick|pin|look(?:ing)?|show|widen|narrow|go"
    r"|default(?:s|ing)?|always|only|just|care|interested|about|back|over|should|be|is|it|me|all"
    r"|the|my|our|an?|to|on|in|at|as|by|of|for|now|then|also|everything|questions?|settings|scope",
    r"请|帮我|麻烦|把|将|给我|默认的?|设置?[为成]?|[改换调][为成到用]?|切换?[到成为]?|使?用|查看?|看|关注"
    r"|针对|按照?|显示|都|就|只|我们?的?|的?问题|一下|[吧了吗为是的]|能不能|可以|能|所有|全部",
)


@dataclass(frozen=True, slots=True)
class DefaultChange:
    setting: Setting | None  # None: the words do not say
    value: str = ""
    forgets: bool = False


def orders_in(message: str, awaited: Setting | None = None) -> list[DefaultChange]:
    """A question, or a "do not", orders nothing."""
    text = unicodedata.normalize("NFKC", message).replace("’", "'")
    orders: list[DefaultChange] = []
    forgets = idle = False
    for clause in _JOINT.split(_LASTING.sub(" ", text)):
        clause = clause.strip()
        if _ASKS.search(clause) or _REFUSES.search(clause):
            idle = True
            continue
        if _FORGETS.search(clause):
            forgets, idle = True, False
        elif re.search(r"(?i)\b(?:set|use|switch|change|make|default to)\b|[改换设用切]", clause):
            forgets = idle = False
        if not idle:  # "don't use cart and checkout" goes on past its "and"
            orders += _forgotten(clause) if forgets else _set(_OLD_VALUE.sub(" ", clause), awaited)
    return orders


def _bare(text: str) -> str:
    for pattern in (_SETTINGS["zone"], _SETTINGS["window"], _FILLER):
        text = pattern.sub(" ", text)
    return " ".join(text.split()).strip(" .!?:=\"'")


def _named(clause: str) -> list[Setting]:
    return [setting for setting, pattern in _SETTINGS.items() if pattern.search(clause)]


def _forgotten(clause: str) -> list[DefaultChange]:
    settings, value = _named(clause), _bare(_FORGETS.sub(" ", clause))
    if not settings and (_IN_A_ZONE.search(clause) or _ZONE_NAME.search(clause)):
        return (
            _set(_FORGETS.sub(" ", clause), None)
            if " to " in clause
            else [DefaultChange("zone", "", True)]
        )
    if re.search(r"\bto\b|[为成到]", clause) and value:  # "reset the zone to UTC"
        return _set(_FORGETS.sub(" ", clause), None)
    if settings:
        return [DefaultChange(setting, forgets=True) for setting in settings]
    if not value and re.search(
        r"(?i)defaults|settings|scope|\ball\b|everything|默认|所有|全部", clause
    ):
        return [DefaultChange(setting, forgets=True) for setting in _SETTINGS]
    return [DefaultChange(None, value, forgets=True)] if _FORGETS.search(clause) or value else []


def _set(clause: str, awaited: Setting | None) -> list[DefaultChange]:
    named, value = _named(clause), _bare(clause)
    if zone := _ZONE_NAME.search(clause):
        rest = _bare(_IN_A_ZONE.sub(" ", clause.replace(zone[0], " ")))
        return [DefaultChange("zone", zone[0]), *(_set(rest, None) if rest else [])]
    if "zone" in named or (_IN_A_ZONE.search(clause) and not re.search(r"\d", clause)):
        return [DefaultChange("zone", _bare(_IN_A_ZONE.sub(" ", clause)))]
    if "window" in named or awaited == "window":
        return [DefaultChange("window", value)]
    clause = re.sub(r"(?i)\b(?:default\w*|switch|it|back) to\b", " ", clause)  # not "until"
    timeless = without_times(clause)
    if when := "".join(a if a != b else " " for a, b in zip(clause, timeless, strict=True)).strip():
        rest = _bare(timeless)
        return [
            DefaultChange("window", " ".join(when.split())),
            *([DefaultChange("service", rest)] if rest else []),
        ]
    if re.fullmatch(r"\d+ ?[a-z]+|\d+个?(?:分钟|小时|天)", value):
        return [DefaultChange("window", value)]
    if named:
        return [DefaultChange("service", re.sub(r"(?i)^(?:services?\b|服务)", "", value).strip())]
    return [DefaultChange(awaited or "service", value)] if value else []
