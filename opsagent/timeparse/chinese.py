"""Token rules for Chinese. They match folded text: no spaces, and simplified characters."""

from opsagent.timeparse.tokens import (
    CHINESE_DURATION,
    FUTURE,
    MIDNIGHT,
    NUMERAL,
    RELATIVE,
    VAGUE,
    Clock,
    Connective,
    Date,
    DayPart,
    DaysBack,
    Half,
    Keyword,
    Lasting,
    Match,
    Offset,
    TokenRules,
    Trust,
    Value,
    Weekday,
    Zone,
    ago,
    chinese_number,
    chinese_seconds,
    written_clock,
)
from opsagent.timeparse.zones import CHINESE_PLACES

RULES = TokenRules()

_START = rf"(?<![\d.第])(?<!{NUMERAL})"
_NUMBER = rf"(?:\d\d?|{NUMERAL}{{1,3}})"

# Connectives

RULES.words("在|于|大约|大概|约|差不多|将近|接近", Connective.AT)
RULES.words("的|这|那", Connective.FILLER)
RULES.words("自从|自", Connective.SINCE)
RULES.words("从", Connective.FROM)
RULES.words("直到|截至|截止到|截止|一直到|持续到", Connective.UNTIL)
RULES.means(
    "比(?!如)|相比|相较于?|[和跟与](?=.{2,12}(?:相比|比起来|一样))",
    Connective.THAN,
    needs="比 较 样",
)
RULES.words("到|至", Connective.TO)
RULES.words("和|与|跟", Connective.AND)
RULES.means(
    "以来|至今|开始|起(?!来)|[以之]后|后(?![端台续])", Connective.ONWARDS, needs="来 今 始 起 后"
)
RULES.means("[以之]前|前(?![端台后天晚])", Connective.BEFOREHAND, needs="前")
RULES.words("之间|期间", Connective.IN_BETWEEN)
RULES.words("左右|前后|附近|的时候|那会儿|那会", Connective.OR_SO)
# 出现在 is "appears at", not "now".
RULES.means("(?<![出发体表])现在|目前|当前|此刻|刚才|刚刚", Keyword.NOW, needs="现在 前 此刻 刚")

# Lengths of time

_LENGTH = rf"{_START}(?P<length>{CHINESE_DURATION})"
_UNIT = "(?:秒钟?|分钟|小时|钟头|天|日|周|星期|礼拜)"
_ANY_UNIT = "秒 分 刻 小时 钟头 天 日 周 星期 礼拜"
_RECENT = "(?:过去|最近|近)的?"
# 发布前10分钟 counts back from the release, not from now.
_EVENT = "发布|上线|部署|发版|重启|故障|告警|崩溃|变更"

# Two digits in a row, as in 两三, mean "two or three".
_SEVERAL = (
    "(?:[一二两三四五六七八九]{2}十?|[一二两三四五六七八九]?十?[几数]十?|好几|若干"
    rf"|{_NUMBER}个?[多来])个?"
)
RULES.means(
    rf"(?:{_RECENT}|[前这]){_SEVERAL}(?:{_UNIT}|月)|{_SEVERAL}{_UNIT}[以之]?前",
    VAGUE,
    needs=_ANY_UNIT + " 月",
)
RULES.means(
    rf"[上本这]个?(?:周|星期|礼拜|月)(?![期一二三四五六日天1-7])|[上本这]?个?周末|去年|今年(?!{_NUMBER}月)"
    rf"|月[初底]|[前这]两天|前些天|前段时间|前一?阵子|那天|{_NUMBER}月份?(?![\d一二三四五六七八九十])"
    rf"|{_RECENT}(?:{_NUMBER}|半)个?[月年]|(?:{_NUMBER}|半)个?[月年][以之]?前",
    VAGUE,
    needs="周 星期 礼拜 月 年 天 时间 阵",
)
RULES.words("双十一|双11|双十二|国庆|春节|元旦|圣诞|除夕", VAGUE)
RULES.means(
    "(?<![说证表声查])明[天日早晚年]|(?<![之以然最])后天|下个?(?:周|星期|礼拜|月)",
    FUTURE,
    needs="明 后天 周 星期 礼拜 月",
)


@RULES.reads(
    rf"(?:(?<=[点半分\d])|(?<={_EVENT}))[以之]?(?P<side>前后|前|后)各?(?P<of>的)?{_LENGTH}"
    r"(?P<within>[以之]?[内里])?",
    needs="前 后",
)
def _offset(match: Match) -> list[Value]:
    seconds, side = chinese_seconds(match["length"]), match["side"]
    if side == "后" and not (match["of"] or match["within"]):
        return [Offset(seconds, seconds, looks_back=True)]
    return [Offset(-seconds * ("前" in side), seconds * ("后" in side), looks_back=True)]


@RULES.reads(rf"{_LENGTH}(?:左右)?[以之]?后(?![端台])", needs="后")
@RULES.reads(rf"(?<!超)过了{_LENGTH}", needs="过了")
def _later(match: Match) -> list[Value]:
    seconds = chinese_seconds(match["length"])
    return [Offset(seconds, seconds, looks_back=True)]


@RULES.reads(rf"{_LENGTH}(?:左右)?[以之]?前(?![端台])", needs="前")
def _ago(match: Match) -> list[Value]:
    return [ago(chinese_seconds(match["length"]), match["length"])]


@RULES.reads(rf"(?:{_RECENT}|前|这){_LENGTH}(?:[以之]?[内来])?", needs="过去 近 前 这")
def _recent(match: Match) -> list[Value]:
    return [Lasting(chinese_seconds(match["length"]), until_now=True)]


@RULES.reads(rf"(?:持续了?|(?<=[挂慢卡断崩停错宕]了))(?:大概|大约|约)?{_LENGTH}", needs="持续 了")
@RULES.reads(rf"(?:(?<=起)|(?<=开始))的?{_LENGTH}(?![前后以之])", needs="起 开始")
@RULES.reads(rf"(?<![前后]){_LENGTH}(?:[以之]?内|以?来|了)", needs="内 来 了")
def _lasting(match: Match) -> list[Value]:
    return [Lasting(chinese_seconds(match["length"]), until_now=False)]


# Days and their parts

RULES.words("今天|今日|今儿", DaysBack(0))
RULES.words("昨天|昨日|昨儿", DaysBack(1))
RULES.means("(?<![之以目当])前天", DaysBack(2), needs="前天")
RULES.words("大前天", DaysBack(3))
RULES.words("今早|今晨", DaysBack(0), DayPart.MORNING)
RULES.words("昨早|昨晨", DaysBack(1), DayPart.MORNING)
RULES.words("今晚|今夜|今晚上", DaysBack(0), DayPart.NIGHT)
RULES.words("昨晚|昨夜|昨晚上|昨夜里", DaysBack(1), DayPart.NIGHT)
RULES.means("(?<![之以目当])前晚", DaysBack(2), DayPart.NIGHT, needs="前晚")
RULES.words("凌晨", DayPart.SMALL_HOURS)
RULES.means("(?:早上|早晨|清晨|上午|一早)(?!好[,!. ]|好$)", DayPart.MORNING, needs="早 晨 上午")
RULES.words("中午|午间", DayPart.MIDDAY)
RULES.means("(?:下午|午后)(?!好[,!. ]|好$)", DayPart.AFTERNOON, needs="午")
RULES.words("傍晚", DayPart.EVENING)
RULES.means("(?:晚上|晚间|夜里|夜间|深夜|半夜)(?!好[,!. ]|好$)", DayPart.NIGHT, needs="晚 夜")
RULES.means(r"早(?=\d|[五六七八九十])", DayPart.MORNING, trust=Trust.BESIDE, needs="早")
RULES.means(r"晚(?=\d|[五六七八九十])", DayPart.NIGHT, trust=Trust.BESIDE, needs="晚")
RULES.words("这个时候|这时候|这个时间|同一时间|这个点", Keyword.SAME_TIME, trust=Trust.BESIDE)
RULES.words("次日|第二天", Connective.FILLER)

_WEEKS_BACK = {"上上": 2, "上": 1, "本": 0, "这": 0, "下": -1, None: None}


@RULES.reads(r"(?:(上上|[上本这下])个?)?(?:周|星期|礼拜)([一二三四五六日天])", needs="周 星期 礼拜")
def _weekday(match: Match) -> list[Value]:
    return [Weekday(min("一二三四五六日天".index(match[2]), 6), _WEEKS_BACK[match[1]])]


@RULES.reads(
    rf"{_START}(?:(\d{{4}}|{NUMERAL}{{4}})年)?({_NUMBER})月({_NUMBER})(?:[日号]|(?![\d点:]))",
    needs="月",
)
# 3号机 is machine number 3.
@RULES.reads(
    rf"{_START}()()({_NUMBER})[日号](?![志机线库楼]|节点|实例|服务器|分[片区]|容器|集群|副本|主机|pod|node)",
    needs="日 号",
)
def _date(match: Match) -> list[Value]:
    year, month = (int(chinese_number(number)) if number else None for number in match.group(1, 2))
    return [Date(year, month, int(chinese_number(match[3])))]


# Times of day

_HOUR = rf"(?P<hour>{_NUMBER})"
# The number after the hour is not a minute in 10点3个节点 ("3 nodes") or 10点一直 ("constantly").
_MINUTE = (
    rf"(?P<minute>半|[一三]刻|{_NUMBER}(?=分)|(?:\d\d|{NUMERAL}{{2,3}}|十)"
    rf"(?![\d个次条台%秒倍万]|{NUMERAL}|ms\b|xx))"
)
_MINUTES = {"半": 30, "一刻": 15, "三刻": 45, None: 0}
# If one of these follows 点 and a number, the 点 is a decimal point.
_QUANTITY = r"(?:[秒倍%万亿毫兆核]|个?小时|个百分|分钟|ms\b|[sgmk]b?\b)"
_NO_DECIMAL = rf"(?!{_NUMBER}{_QUANTITY})"
_NO_POINTS = "(?![击赞点儿]|建议|原因|问题|疑问|要求|意见|结论)"
# 一点 is also "a little".
_A_LITTLE = "一点(?![半钟整多]|左右|前后|[一三]刻|[\\d零一二三四五十]{1,3}分)"
# In 周三十点, the hour follows another numeral.
_HOUR_START = rf"(?:{_START}|(?<=[周期拜][一二三四五六]))"

RULES.means("[一二两三四五六七八九]{2}点多?钟?", VAGUE, needs="点")
RULES.words("午夜", MIDNIGHT)
RULES.words("正午", Clock(12, half=Half.PM))


@RULES.reads(
    rf"{_HOUR_START}(?<!提高|升高|增加|下降|降低)(?!{_A_LITTLE}){_HOUR}点{_NO_POINTS}{_NO_DECIMAL}[钟整]?"
    rf"(?:过?{_MINUTE}(?:分(?:(?P<second>{_NUMBER})秒)?)?)?(?:多钟?)?",
    needs="点",
)
@RULES.reads(
    rf"{_START}(?P<hour>一)点(?![都也慢卡高]){_NO_POINTS}{_NO_DECIMAL}{_MINUTE}?",
    Trust.CUED,
    needs="一点",
)
@RULES.reads(rf"{_START}{_HOUR}时{_MINUTE}分(?:(?P<second>{_NUMBER})秒)?", needs="时")
# Alone, 3时 may be "when it is 3".
@RULES.reads(rf"{_START}{_HOUR}时(?![间候段区])[整许]?", Trust.BESIDE, needs="时")
@RULES.reads(rf"{_START}(?P<hour>1[3-9]|2[0-3])时(?![间候段区])[整许]?", needs="时")
@RULES.reads(
    rf"{_START}{_HOUR}(?=[到至~-]{_NUMBER}点{_NO_POINTS}{_NO_DECIMAL})", Trust.SURE, needs="点"
)
def _clock(match: Match) -> list[Value]:
    groups = match.groupdict()
    hour, minute = groups["hour"], groups.get("minute")
    return [
        written_clock(
            hour if hour.isascii() else str(int(chinese_number(hour))),
            _MINUTES[minute] if minute in _MINUTES else int(chinese_number(minute or "0")),
            chinese_number(groups.get("second") or "0"),
            unpadded=Half.EITHER,
        )
    ]


RULES.means(rf"差{_NUMBER}[分刻]钟?{_NUMBER}点|{_NUMBER}点差{_NUMBER}[分刻]?", RELATIVE, needs="差")


@RULES.reads(rf"({'|'.join(CHINESE_PLACES)})时间|(东八区)", needs="时间 东八区")
def _zone(match: Match) -> list[Value]:
    return [Zone(CHINESE_PLACES[match[1] or "北京"])]
