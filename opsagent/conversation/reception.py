"""The reception role: greets, asks what a vague request lacks, and keeps the defaults."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.router import (
    clauses_of,
    heard_by,
    is_fragment,
    is_unhappy,
    is_vague,
    time_words,
)
from opsagent.conversation.state import (
    CurrentSubject,
    Defaults,
    Handoff,
    ModelHandoff,
    RoleModel,
    RoleReply,
    RoleTool,
    Turn,
)
from opsagent.domain.answer import Outcome, Part, Role
from opsagent.domain.evidence import Firing, ListedAlert
from opsagent.domain.model import Model
from opsagent.errors import UsageError
from opsagent.timeparse.parse import TimeFlags, asked_time, without_times
from opsagent.timeparse.zones import CHINESE_PLACES, PLACES, read_zone
from opsagent.util.text import one_line, printable
from opsagent.util.units import counted, duration, listed

ABILITIES = """I can:
- find a cause: "why is SERVICE slow?", then "why do you think so?"
- measure: "what was SERVICE's p99 yesterday?", "show its error logs"
- look in your runbooks and past incidents: "has this happened before?"
- say what is connected, which services exist and which alerts fire
- keep a default service, window or zone: "use SERVICE from now on"
- write a brief for a person: "get me a human"
To send a report to Slack or Jira, run `opsagent publish ID`."""
GREETING = "Hello. Ask me why something broke, for a number, or for a runbook or past incident."
WELCOME = "All right. Ask again whenever you need to."
OUTSIDE = f"That is not something I can help with. {ABILITIES}"
WAYS_ON = (
    "Sorry that did not help. You can name the service and the time, ask for a number or the "
    'logs, ask "what did you rule out?", or say "get me a human" for a contact and a brief.'
)
_MAX_SERVICES, _MAX_ALERTS = 60, 20

_JOINT = re.compile(r"[,;。、]|\.\s|\b(?:and|but|with)\b|并且?|然后|和", re.IGNORECASE | re.ASCII)

_ALL = re.compile(
    r"\b(?:all|every\w*|any|whole|no idea|not sure|dunno|(?:don['’]?t|do not) know)\b"
    r"|所有|全部|都|整个|不知道|不确定|不清楚",
    re.IGNORECASE | re.ASCII,
)
_MAX_HANDED_CHARACTERS = 500

_MAX_CHARACTERS = 900
_FIGURE_OR_NAME = re.compile(r"(?ai)\d+|[a-z][\w-]*[-_](?:service|svc)|https?://")
# Reception has measured nothing, changed nothing and called nobody.
_CLAIM = re.compile(
    r"\bI(?:['’]ve| have)? (?:set|changed|switched|paged|notified|checked)\b|\bis now\b"
    r"|\b(?:looks?|seems?) (?:healthy|fine|normal)\b"
    r"|已经?(?:为你|为您|帮你)?[将把改设切通]|一切正常",
    re.IGNORECASE,
)

Setting = Literal["service", "window", "zone"]


class Pending(Model):
    """What reception's last question was for."""

    request: str | None = None
    setting: Setting | None = None


def said(
    turn: Turn, text: str, outcome: Outcome = Outcome.ANSWERED, pending: Pending | None = None
) -> RoleReply:
    part = Part(role=Role.RECEPTION, question=turn.question, outcome=outcome, text=text)
    return RoleReply(part, note=pending or Pending())


def known_names(turn: Turn) -> ServiceNames:
    return turn.bench.locate("", turn.focus.defaults, turn.context).names


def no_such_service(words: str, known: ServiceNames) -> str:
    nearest = known.nearest(words)
    hint = f"The nearest: {listed(nearest)}." if nearest else "No source lists any service."
    return f'No service is called "{one_line(words, 60)}". {hint}'


def connections(turn: Turn) -> str:
    if connected := turn.bench.connected():
        return f"Connected: {', '.join(map(one_line, connected))}."
    return "Nothing is connected. Give --prometheus, --loki or --from, or try --demo."


def services(turn: Turn) -> str:
    at = turn.bench.locate("", turn.focus.defaults, turn.context)
    if not (known := [one_line(name) for name in at.names.known]):
        at.check_sources(turn.context)
        return "No source lists any service. `opsagent doctor` says why."
    rest = " `opsagent services` lists them all." if len(known) > _MAX_SERVICES else ""
    return f"I know {counted(len(known), 'service')}: {listed(known, _MAX_SERVICES)}.{rest}"


def alerts(found: Firing) -> str:
    if not found.alerts:
        return f"{found.if_empty} {found.remark}".strip()
    lines = [f"Alertmanager lists {counted(len(found.alerts), 'alert')}:"]
    lines += [_alert(one, found.at) for one in found.alerts[:_MAX_ALERTS]]
    more = "`opsagent alerts` lists them all. " * (len(found.alerts) > _MAX_ALERTS)
    how = f"{more}To investigate one: `opsagent alerts NAME`."
    return "\n".join(filter(None, [*lines, how, found.remark]))


def _alert(one: ListedAlert, now: float) -> str:
    where = f" on {one.subject}" if one.subject else ""
    state = f"{one.state}, began {duration(max(0, now - one.alert.started))} ago"
    summary = f": {one.alert.summary}" if one.alert.summary else ""
    return one_line(f"- {one.alert.name}{where} ({state}){summary}", 200)


LISTINGS = {"connected": connections, "services": services}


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


_QUESTIONS: dict[Setting | None, str] = {
    "service": "Which service should be the default?",
    "window": 'Which window should be the default? Give one such as "last 2 hours".',
    "zone": "Which time zone? Give a city or a name such as Europe/Berlin.",
    None: 'Which default? Say, for one, "forget the default service".',
}


def keep(turn: Turn, awaited: Setting | None) -> RoleReply:
    """One value that does not hold leaves all as they were."""
    if not (orders := orders_in(turn.question, awaited)):
        return said(turn, _shown(turn))
    new, services = turn.focus.defaults, list[str]()
    for order in orders:
        try:
            new = _obeyed(order, new, services, turn)
        except _InvalidDefaultError as unfit:
            text = f"{unfit} Nothing was changed. {_QUESTIONS[order.setting]}".strip()
            pending = Pending(setting=None if order.forgets else order.setting)
            return said(turn, text, Outcome.ASKED_BACK, pending)
    told = _described(new, turn)
    settings = dict.fromkeys(order.setting or "service" for order in orders)
    text = " ".join(f"The default {setting} is now {told[setting]}." for setting in settings)
    return replace(said(turn, text), defaults=new, subject=_subject(turn, new))


class _InvalidDefaultError(Exception):
    """Why a value cannot be a default."""


def _subject(turn: Turn, new: Defaults) -> CurrentSubject | None:
    """What was last talked about must not outweigh what has just been chosen."""
    old, subject = turn.focus.defaults, turn.focus.subject
    if new.services != old.services and new.services != subject.services:
        return CurrentSubject(services=new.services)
    return (
        subject.model_copy(update={"start": None, "end": None})
        if new.window != old.window
        else None
    )


def _obeyed(order: DefaultChange, old: Defaults, services: list[str], turn: Turn) -> Defaults:
    if order.setting is None:  # "stop using checkout"
        named = known_names(turn).named_in(order.value) if order.value else []
        if not set(named) & set(old.services):
            raise _InvalidDefaultError
        return old.model_copy(update={"services": tuple(s for s in old.services if s not in named)})
    if order.forgets:
        field = "services" if order.setting == "service" else order.setting
        return old.model_copy(update={field: getattr(Defaults(), field)})
    if not order.value:
        raise _InvalidDefaultError
    if order.setting == "zone":
        return old.model_copy(update={"zone": _zone(order.value)})
    if order.setting == "window":
        return old.model_copy(update={"window": _window(order.value, old, turn)})
    names = known_names(turn)
    if not (found := names.resolve(order.value)):
        raise _InvalidDefaultError(no_such_service(order.value, names))
    services += found
    return old.model_copy(update={"services": tuple(dict.fromkeys(services))})


def _zone(words: str) -> str:
    place = CHINESE_PLACES.get(words, words)
    place = {"hkt": "Asia/Hong_Kong"}.get(place) or PLACES.get(place.lower(), place)
    try:
        return read_zone(place).key
    except UsageError as error:
        raise _InvalidDefaultError(str(error).partition(" Give --tz")[0]) from None


def _window(words: str, defaults: Defaults, turn: Turn) -> str:
    now, zone = turn.bench.clock(defaults)
    lengthened = f"last {words}" if words.isascii() else f"最近{words}"
    for spelling in (lengthened, words) if words[0].isdigit() else (words, lengthened):
        try:
            whole = not without_times(spelling).strip()
            if whole and asked_time(spelling, TimeFlags(), now, zone):
                return spelling
        except UsageError:
            continue
    raise _InvalidDefaultError(f'I cannot read "{one_line(words, 60)}" as a window in the past.')


def _described(defaults: Defaults, turn: Turn) -> dict[str, str]:
    return {
        "service": ", ".join(defaults.services) or "unset (all services)",
        "window": f'"{defaults.window}"' if defaults.window else "unset",
        "zone": defaults.zone or f"unset ({turn.bench.clock(defaults)[1].key})",
    }


def _shown(turn: Turn) -> str:
    told = _described(turn.focus.defaults, turn)
    lines = [f"Default {setting}: {value}" for setting, value in told.items()]
    how = 'To change one: "use SERVICE from now on", "default to the last 2 hours", "use UTC".'
    return "\n".join([*lines, how])


def play(turn: Turn) -> RoleReply:
    heard = heard_by(Role.RECEPTION, turn.question)
    pending = (turn.leg.follows_up and turn.memory.noted(Pending)) or Pending()
    if "defaults" in heard or pending.setting:
        return keep(turn, pending.setting)
    if pending.request:
        return _completed(turn, pending.request)
    if is_unhappy(turn.question):
        return _worded(turn, said(turn, WAYS_ON))
    if listing := _listing(turn, heard):
        return listing
    if is_vague(turn.question):
        return _clarified(turn)
    if "abilities" in heard:
        return _worded(turn, said(turn, ABILITIES))
    if heard and "elsewhere" not in heard and is_fragment(turn.question):
        return _worded(turn, said(turn, WELCOME if "thanks" in heard else GREETING))
    if "elsewhere" not in heard and (
        services := _names(turn).named_in(turn.question, plurals=False)
    ):
        return _about(turn, services)
    courtesy = WELCOME if heard == {"thanks"} else GREETING
    text = courtesy if heard and "elsewhere" not in heard else OUTSIDE
    return _worded(turn, said(turn, text), may_hand_off=True)


def _listing(turn: Turn, heard: set[str]) -> RoleReply | None:
    each = [heard_by(Role.RECEPTION, clause) for clause in clauses_of(turn.question)]
    # A clause that is not reception's may narrow the rest to a service or a time.
    asked = heard.union(*each) if all(each) else heard
    lists = [tell(turn) for name, tell in LISTINGS.items() if name in asked]
    if "firing" in asked:
        if not (found := turn.bench.firing(turn.context)):
            # With no Alertmanager, a report still names the alerts that Prometheus knows of.
            handed = _handed(turn, turn.question)
            return (
                replace(said(turn, "\n".join(lists)), handoff=handed.handoff) if lists else handed
            )
        lists.append(alerts(found))
    return said(turn, "\n".join(lists)) if lists else None


def _names(turn: Turn) -> ServiceNames:
    try:
        return known_names(turn)
    except UsageError:  # with no source there is still someone to greet
        return ServiceNames((), {})


def _worded(turn: Turn, reply: RoleReply, *, may_hand_off: bool = False) -> RoleReply:
    if not turn.voice:
        return reply

    return worded(turn, turn.voice, reply, may_hand_off)


def _handed(turn: Turn, question: str) -> RoleReply:
    handoff = Handoff(to=Role.INVESTIGATOR, question=one_line(question, _MAX_HANDED_CHARACTERS))
    return replace(said(turn, "", Outcome.HANDED_OFF), handoff=handoff)


def _clarified(turn: Turn) -> RoleReply:
    if services := turn.focus.subject.services or turn.focus.defaults.services:
        return _handed(turn, f"{', '.join(services)}: {turn.question}")
    known = _names(turn).known
    text = "Which service, or all of them?" + (f" I know {listed(known, 8)}." if known else "")
    return _worded(turn, said(turn, text, Outcome.ASKED_BACK, Pending(request=turn.question)))


def _completed(turn: Turn, request: str) -> RoleReply:
    names = known_names(turn)
    when = None if time_words(request) else time_words(turn.question)
    request = f"{request} {when}" if when else request
    if services := names.named_in(turn.question):
        return _handed(turn, f"{', '.join(services)}: {request}")
    if _ALL.search(turn.question):
        return _handed(turn, f"all services: {request}")
    text = "" if when else f"{no_such_service(turn.question, names)} "
    text += "Which service, or all of them?"
    return said(turn, text, Outcome.ASKED_BACK, Pending(request=request))


def _about(turn: Turn, services: list[str]) -> RoleReply:
    if not is_fragment(turn.question):
        return _handed(turn, turn.question)
    text = (
        f"What would you like to know about {listed(services)}: "
        "whether it is healthy, a number such as its p99, or a runbook?"
    )
    reply = said(turn, text, Outcome.ASKED_BACK)
    return _worded(turn, replace(reply, subject=CurrentSubject(services=tuple(services))))


class Wording(ModelHandoff):
    text: str = ""


class NoArguments(BaseModel):
    pass


def worded(turn: Turn, voice: RoleModel, draft: RoleReply, may_hand_off: bool) -> RoleReply:
    seen = [draft.part.text]

    def tool(name: str, description: str, listing: str) -> RoleTool:
        def run(_: NoArguments) -> list[str]:
            seen.append(turn.context.mask(LISTINGS[listing](turn)))
            return seen[-1:]

        return RoleTool(name, description, NoArguments, run)

    tools = [
        tool("list_connections", "The sources, runbooks and model in use.", "connected"),
        tool("list_service_names", "The names of the services that exist.", "services"),
    ]
    if not (reply := voice.consult(turn.question, f"Draft: {draft.part.text}", Wording, tools)):
        return draft
    working = (Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR)
    if may_hand_off and reply.handoff and reply.handoff.to in working:
        handoff = Handoff(to=reply.handoff.to, question=one_line(turn.question, 500))
        return replace(said(turn, "", Outcome.HANDED_OFF), handoff=handoff)
    text = turn.context.mask(printable(reply.text)).strip()
    if not _holds(text, "\n".join(seen), draft.part.outcome is Outcome.ASKED_BACK):
        return draft
    return replace(draft, part=draft.part.model_copy(update={"text": text, "by_model": True}))


def _holds(text: str, seen: str, must_ask: bool) -> bool:
    if not text or len(text) > _MAX_CHARACTERS or _CLAIM.search(text):
        return False
    if must_ask and len(re.findall("[?？]", text)) != 1:
        return False
    return set(_FIGURE_OR_NAME.findall(text)) <= set(_FIGURE_OR_NAME.findall(seen))
