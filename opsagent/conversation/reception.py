"""The reception role: greets, asks what a vague request lacks, and keeps the defaults."""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import BaseModel

from opsagent.analysis.service_names import ServiceNames
from opsagent.conversation.cues import matched_cues
from opsagent.conversation.router import (
    clauses_of,
    is_fragment,
    is_unhappy,
    is_vague,
    time_words,
)
from opsagent.conversation.state import (
    MAX_HANDOFF_LENGTH,
    CurrentSubject,
    Defaults,
    Handoff,
    ModelHandoff,
    RoleReply,
    RoleTool,
    Turn,
)
from opsagent.domain.answer import Outcome, Part, Role
from opsagent.domain.evidence import FiringAlerts, ListedAlert
from opsagent.domain.model import Model
from opsagent.errors import UsageError
from opsagent.timeparse.parse import TimeFlags, asked_time, without_times
from opsagent.timeparse.zones import CHINESE_PLACES, PLACES, read_zone
from opsagent.util.text import one_line
from opsagent.util.units import counted, duration, listed

_ABILITIES = """I can:
- find a cause: "why is SERVICE slow?", then "why do you think so?"
- measure: "what was SERVICE's p99 yesterday?", "show its error logs"
- look in your runbooks and past incidents: "has this happened before?"
- say what is connected, which services exist and which alerts fire
- keep a default service, window or zone: "use SERVICE from now on"
- write a brief for a person: "get me a human"
To send a report to Slack or Jira, run `opsagent publish ID`."""
_GREETING = "Hello. Ask me why something broke, for a number, or for a runbook or past incident."
_WELCOME = "All right. Ask again whenever you need to."
_OFF_TOPIC = f"That is not something I can help with. {_ABILITIES}"
_AFTER_COMPLAINT = (
    "Sorry that did not help. You can name the service and the time, ask for a number or the "
    'logs, ask "what did you rule out?", or say "get me a human" for a contact and a brief.'
)
_MAX_SERVICES, _MAX_ALERTS = 60, 20

_CLAUSE_BREAK = re.compile(
    r"[,;。、]|\.\s|\b(?:and|but|with)\b|并且?|然后|和", re.IGNORECASE | re.ASCII
)

_ALL_SERVICES = re.compile(
    r"\b(?:all|every\w*|any|whole|no idea|not sure|dunno|(?:don['’]?t|do not) know)\b"
    r"|所有|全部|都|整个|不知道|不确定|不清楚",
    re.IGNORECASE | re.ASCII,
)

_MAX_REPLY_LENGTH = 900
_FIGURE_OR_NAME = re.compile(r"(?ai)\d+|[a-z][\w-]*[-_](?:service|svc)|https?://")
# Claims that a model must not make, since its reply measures and changes nothing.
_FALSE_CLAIM = re.compile(
    r"\bI(?:['’]ve| have)? (?:set|changed|switched|paged|notified|checked)\b|\bis now\b"
    r"|\b(?:looks?|seems?) (?:healthy|fine|normal)\b"
    r"|已经?(?:为你|为您|帮你)?[将把改设切通]|一切正常",
    re.IGNORECASE,
)

_Setting = Literal["service", "window", "zone"]

_ASK_FOR_VALUE: dict[_Setting | None, str] = {
    "service": "Which service should be the default?",
    "window": 'Which window should be the default? Give one such as "last 2 hours".',
    "zone": "Which time zone? Give a city or a name such as Europe/Berlin.",
    None: 'Which default? For example, say "forget the default service".',
}


def _either_language(english: str, chinese: str) -> re.Pattern[str]:
    pattern = rf"(?<![\w/-])(?:{english})(?![\w/-])|{chinese}"
    return re.compile(pattern, re.IGNORECASE | re.ASCII)


_SETTINGS: dict[_Setting, re.Pattern[str]] = {
    "zone": _either_language(r"time ?zone|zone|tz", "时区"),
    "window": _either_language(
        r"window|range|lookback|period|time ?frame", "时间范围|时间窗口|时间段|窗口"
    ),
    "service": _either_language("services?", "服务"),
}
_ASKS = _either_language(
    r"^(?:what\S*|which|is|are|was|does|do (?:i|we|you)|did|how|why|should|if|list|tell me"
    r"|show(?! (?:me )?(?:all )?(?:the )?(?:times?|timestamps|everything) in))",
    r"什么|哪|啥|多少|是不是|^(?!.*(?:能|可以)).*吗|^(?:查看|显示|看看|看一?下)",
)
_REFUSES = _either_language(r"don'?t|do not|never|keep|leave", "不要|别|不用|保持|不变")
_FORGETS = _either_language(
    r"forget|clear|reset|unset|remove|drop|stop (?:using|assuming|defaulting)|no default",
    "清除|清空|清掉|取消|重置|忘|去掉|删除|恢复",
)
_FROM_NOW_ON = _either_language(
    r"from (?:now|here) on|going forward|henceforth|for the rest of (?:this|the) \w+|for now"
    r"|unless i say otherwise",
    "从现在(?:开始|起)|从今以?后|今后|以后|往后|接下来|^之后",
)
_OLD_VALUE = _either_language(
    r"(?:instead of|rather than|not) .*|from (?!\d)(?:\S+ ){1,4}?to",
    r"而不是.*|从[^\d]{1,20}?(?=[改换切])",
)
_IN_A_ZONE = _either_language(
    r"time(?! ?(?:range|window|frame|period))|times|timestamps", "时间(?!范围|窗口|段)"
)
_ZONE_NAME = _either_language(
    r"(?:utc|gmt)(?: ?[+-] ?[\d:]+)?|[ecmp][sd]t|[jkbi]st|ces?t|sgt|hkt|ae[sd]t"
    r"|(?:africa|america|asia|australia|europe|pacific|atlantic|indian|etc)/[\w/+-]+",
    "(?!)",
)
_FILLER = _either_language(
    r"please|pls|ok|okay|thanks|hi|hey|(?:can|could|would) (?:you|we)|let'?s|i'?m|i|am|we|want|you"
    r"|set|change|switch|make|use|using|assume|focus|stick|pin|look(?:ing)?|show|widen|narrow|go"
    r"|default(?:s|ing)?|always|only|just|care|interested|about|back|over|should|be|is|it|me|all"
    r"|the|my|our|an?|to|on|in|at|as|by|of|for|now|then|also|everything|questions?|settings|scope",
    r"请|帮我|麻烦|把|将|给我|默认的?|设置?[为成]?|[改换调][为成到用]?|切换?[到成为]?|使?用|查看?|看|关注"
    r"|针对|按照?|显示|都|就|只|我们?的?|的?问题|一下|[吧了吗为是的]|能不能|可以|能|所有|全部",
)


class Pending(Model):
    """Reception's stored note: the request or setting that it has just asked about."""

    request: str | None = None
    setting: _Setting | None = None


@dataclass(frozen=True, slots=True)
class _DefaultChange:
    setting: _Setting | None  # None if the message does not say which
    value: str = ""
    forgets: bool = False


class _InvalidDefaultError(Exception):
    """A value cannot be used as a default. The message says why."""


def respond(turn: Turn) -> RoleReply:
    cues = matched_cues(Role.RECEPTION, turn.question)
    pending = (turn.step.follows_up and turn.memory.read_note(Pending)) or Pending()
    if "defaults" in cues or pending.setting:
        return _update_defaults(turn, pending.setting)
    if pending.request:
        return _complete_request(turn, pending.request)
    if is_unhappy(turn.question):
        return _reword(turn, _reply(turn, _AFTER_COMPLAINT))
    if listing := _list_reply(turn, cues):
        return listing
    if is_vague(turn.question):
        return _clarify(turn)
    if "abilities" in cues:
        return _reword(turn, _reply(turn, _ABILITIES))
    if cues and "elsewhere" not in cues and is_fragment(turn.question):
        return _reword(turn, _reply(turn, _WELCOME if "thanks" in cues else _GREETING))
    if "elsewhere" not in cues and (
        services := _known_names_or_empty(turn).named_in(turn.question, plurals=False)
    ):
        return _ask_about_services(turn, services)
    courtesy = _WELCOME if cues == {"thanks"} else _GREETING
    text = courtesy if cues and "elsewhere" not in cues else _OFF_TOPIC
    return _reword(turn, _reply(turn, text), may_hand_off=True)


def _reply(
    turn: Turn, text: str, outcome: Outcome = Outcome.ANSWERED, pending: Pending | None = None
) -> RoleReply:
    part = Part(role=Role.RECEPTION, question=turn.question, outcome=outcome, text=text)
    return RoleReply(part, note=pending or Pending())


def _hand_to_investigator(turn: Turn, question: str) -> RoleReply:
    handoff = Handoff(to=Role.INVESTIGATOR, question=one_line(question, MAX_HANDOFF_LENGTH))
    return replace(_reply(turn, "", Outcome.HANDED_OFF), handoff=handoff)


def _clarify(turn: Turn) -> RoleReply:
    """Hand off a vague request if a service is implied, or else ask which service."""
    if services := turn.focus.subject.services or turn.focus.defaults.services:
        return _hand_to_investigator(turn, f"{', '.join(services)}: {turn.question}")
    known = _known_names_or_empty(turn).known
    text = "Which service, or all of them?" + (f" I know {listed(known, 8)}." if known else "")
    return _reword(turn, _reply(turn, text, Outcome.ASKED_BACK, Pending(request=turn.question)))


def _complete_request(turn: Turn, request: str) -> RoleReply:
    names = _known_names(turn)
    when = None if time_words(request) else time_words(turn.question)
    request = f"{request} {when}" if when else request
    if services := names.named_in(turn.question):
        return _hand_to_investigator(turn, f"{', '.join(services)}: {request}")
    if _ALL_SERVICES.search(turn.question):
        return _hand_to_investigator(turn, f"all services: {request}")
    text = "" if when else f"{_no_such_service(turn.question, names)} "
    text += "Which service, or all of them?"
    return _reply(turn, text, Outcome.ASKED_BACK, Pending(request=request))


def _ask_about_services(turn: Turn, services: list[str]) -> RoleReply:
    if not is_fragment(turn.question):
        return _hand_to_investigator(turn, turn.question)
    text = (
        f"What would you like to know about {listed(services)}: "
        "whether it is healthy, a number such as its p99, or a runbook?"
    )
    reply = _reply(turn, text, Outcome.ASKED_BACK)
    return _reword(turn, replace(reply, subject=CurrentSubject(services=tuple(services))))


def _known_names(turn: Turn) -> ServiceNames:
    return turn.backend.locate("", turn.focus.defaults, turn.context).names


def _known_names_or_empty(turn: Turn) -> ServiceNames:
    try:
        return _known_names(turn)
    except UsageError:  # reception must answer even with no source
        return ServiceNames((), {})


def _no_such_service(words: str, known: ServiceNames) -> str:
    nearest = known.nearest(words)
    hint = f"The nearest: {listed(nearest)}." if nearest else "No source lists any service."
    return f'No service is called "{one_line(words, 60)}". {hint}'


def _list_reply(turn: Turn, cues: set[str]) -> RoleReply | None:
    """Answer a request to list connections, services or alerts. Return None for any other."""
    by_clause = [matched_cues(Role.RECEPTION, clause) for clause in clauses_of(turn.question)]
    # A clause with no reception cue may narrow the others to a service or a time.
    asked = cues.union(*by_clause) if all(by_clause) else cues
    lists = [describe(turn) for name, describe in _LISTINGS.items() if name in asked]
    if "firing" in asked:
        if not (firing := turn.backend.firing(turn.context)):
            # With no Alertmanager, a report still names the alerts that Prometheus knows of.
            handed = _hand_to_investigator(turn, turn.question)
            return (
                replace(_reply(turn, "\n".join(lists)), handoff=handed.handoff) if lists else handed
            )
        lists.append(_list_alerts(firing))
    return _reply(turn, "\n".join(lists)) if lists else None


def _list_connections(turn: Turn) -> str:
    if connected := turn.backend.connected():
        return f"Connected: {', '.join(map(one_line, connected))}."
    return "Nothing is connected. Give --prometheus, --loki or --from, or try --demo."


def _list_services(turn: Turn) -> str:
    resolved = turn.backend.locate("", turn.focus.defaults, turn.context)
    if not (known := [one_line(name) for name in resolved.names.known]):
        resolved.check_sources(turn.context)
        return "No source lists any service. `opsagent doctor` says why."
    rest = " `opsagent services` lists them all." if len(known) > _MAX_SERVICES else ""
    return f"I know {counted(len(known), 'service')}: {listed(known, _MAX_SERVICES)}.{rest}"


def _list_alerts(firing: FiringAlerts) -> str:
    if not firing.alerts:
        return f"{firing.empty_message} {firing.simulation_note}".strip()
    lines = [f"Alertmanager lists {counted(len(firing.alerts), 'alert')}:"]
    lines += [_alert_line(alert, firing.at) for alert in firing.alerts[:_MAX_ALERTS]]
    more = "`opsagent alerts` lists them all. " * (len(firing.alerts) > _MAX_ALERTS)
    how = f"{more}To investigate one: `opsagent alerts NAME`."
    return "\n".join(filter(None, [*lines, how, firing.simulation_note]))


def _alert_line(entry: ListedAlert, now: float) -> str:
    where = f" on {entry.subject}" if entry.subject else ""
    state = f"{entry.state}, began {duration(max(0, now - entry.alert.started))} ago"
    summary = f": {entry.alert.summary}" if entry.alert.summary else ""
    return one_line(f"- {entry.alert.name}{where} ({state}){summary}", 200)


_LISTINGS = {"connected": _list_connections, "services": _list_services}


def _update_defaults(turn: Turn, awaited: _Setting | None) -> RoleReply:
    """Show or change the defaults, with no model. One invalid value cancels every change."""
    if not (changes := _parse_changes(turn.question, awaited)):
        return _reply(turn, _show_defaults(turn))
    new, services = turn.focus.defaults, list[str]()
    for change in changes:
        try:
            new = _apply_change(change, new, services, turn)
        except _InvalidDefaultError as error:
            text = f"{error} Nothing was changed. {_ASK_FOR_VALUE[change.setting]}".strip()
            pending = Pending(setting=None if change.forgets else change.setting)
            return _reply(turn, text, Outcome.ASKED_BACK, pending)
    values = _describe_defaults(new, turn)
    settings = dict.fromkeys(change.setting or "service" for change in changes)
    text = " ".join(f"The default {setting} is now {values[setting]}." for setting in settings)
    return replace(_reply(turn, text), defaults=new, subject=_subject_after_change(turn, new))


def _subject_after_change(turn: Turn, new: Defaults) -> CurrentSubject | None:
    """Reset the subject where it would override a default that was just chosen."""
    old, subject = turn.focus.defaults, turn.focus.subject
    if new.services != old.services and new.services != subject.services:
        return CurrentSubject(services=new.services)
    return (
        subject.model_copy(update={"start": None, "end": None})
        if new.window != old.window
        else None
    )


def _apply_change(
    change: _DefaultChange, old: Defaults, services: list[str], turn: Turn
) -> Defaults:
    if change.setting is None:  # "stop using checkout"
        named = _known_names(turn).named_in(change.value) if change.value else []
        if not set(named) & set(old.services):
            raise _InvalidDefaultError
        return old.model_copy(update={"services": tuple(s for s in old.services if s not in named)})
    if change.forgets:
        field = "services" if change.setting == "service" else change.setting
        return old.model_copy(update={field: getattr(Defaults(), field)})
    if not change.value:
        raise _InvalidDefaultError
    if change.setting == "zone":
        return old.model_copy(update={"zone": _read_zone(change.value)})
    if change.setting == "window":
        return old.model_copy(update={"window": _read_window(change.value, old, turn)})
    names = _known_names(turn)
    if not (matches := names.resolve(change.value)):
        raise _InvalidDefaultError(_no_such_service(change.value, names))
    services += matches
    return old.model_copy(update={"services": tuple(dict.fromkeys(services))})


def _read_zone(words: str) -> str:
    place = CHINESE_PLACES.get(words, words)
    place = {"hkt": "Asia/Hong_Kong"}.get(place) or PLACES.get(place.lower(), place)
    try:
        return read_zone(place).key
    except UsageError as error:
        raise _InvalidDefaultError(str(error).partition(" Give --tz")[0]) from None


def _read_window(words: str, defaults: Defaults, turn: Turn) -> str:
    now, zone = turn.backend.clock(defaults)
    lengthened = f"last {words}" if words.isascii() else f"最近{words}"
    for spelling in (lengthened, words) if words[0].isdigit() else (words, lengthened):
        try:
            whole = not without_times(spelling).strip()
            if whole and asked_time(spelling, TimeFlags(), now, zone):
                return spelling
        except UsageError:
            continue
    raise _InvalidDefaultError(f'I cannot read "{one_line(words, 60)}" as a window in the past.')


def _describe_defaults(defaults: Defaults, turn: Turn) -> dict[str, str]:
    return {
        "service": ", ".join(defaults.services) or "unset (all services)",
        "window": f'"{defaults.window}"' if defaults.window else "unset",
        "zone": defaults.zone or f"unset ({turn.backend.clock(defaults)[1].key})",
    }


def _show_defaults(turn: Turn) -> str:
    values = _describe_defaults(turn.focus.defaults, turn)
    lines = [f"Default {setting}: {value}" for setting, value in values.items()]
    how = 'To change one: "use SERVICE from now on", "default to the last 2 hours", "use UTC".'
    return "\n".join([*lines, how])


def _parse_changes(message: str, awaited: _Setting | None = None) -> list[_DefaultChange]:
    """Read which defaults a message sets or clears. A question or a "do not" changes none."""
    text = unicodedata.normalize("NFKC", message).replace("’", "'")
    changes: list[_DefaultChange] = []
    forgets = idle = False
    for clause in _CLAUSE_BREAK.split(_FROM_NOW_ON.sub(" ", text)):
        clause = clause.strip()
        if _ASKS.search(clause) or _REFUSES.search(clause):
            idle = True
            continue
        if _FORGETS.search(clause):
            forgets, idle = True, False
        elif re.search(r"(?i)\b(?:set|use|switch|change|make|default to)\b|[改换设用切]", clause):
            forgets = idle = False
        if not idle:  # "don't use cart and checkout" continues past its "and"
            changes += (
                _parse_clear(clause)
                if forgets
                else _parse_set(_OLD_VALUE.sub(" ", clause), awaited)
            )
    return changes


def _parse_clear(clause: str) -> list[_DefaultChange]:
    settings, value = _settings_named(clause), _bare_value(_FORGETS.sub(" ", clause))
    if not settings and (_IN_A_ZONE.search(clause) or _ZONE_NAME.search(clause)):
        return (
            _parse_set(_FORGETS.sub(" ", clause), None)
            if " to " in clause
            else [_DefaultChange("zone", "", True)]
        )
    if re.search(r"\bto\b|[为成到]", clause) and value:  # "reset the zone to UTC"
        return _parse_set(_FORGETS.sub(" ", clause), None)
    if settings:
        return [_DefaultChange(setting, forgets=True) for setting in settings]
    if not value and re.search(
        r"(?i)defaults|settings|scope|\ball\b|everything|默认|所有|全部", clause
    ):
        return [_DefaultChange(setting, forgets=True) for setting in _SETTINGS]
    return [_DefaultChange(None, value, forgets=True)] if _FORGETS.search(clause) or value else []


def _parse_set(clause: str, awaited: _Setting | None) -> list[_DefaultChange]:
    named, value = _settings_named(clause), _bare_value(clause)
    if zone := _ZONE_NAME.search(clause):
        rest = _bare_value(_IN_A_ZONE.sub(" ", clause.replace(zone[0], " ")))
        return [_DefaultChange("zone", zone[0]), *(_parse_set(rest, None) if rest else [])]
    if "zone" in named or (_IN_A_ZONE.search(clause) and not re.search(r"\d", clause)):
        return [_DefaultChange("zone", _bare_value(_IN_A_ZONE.sub(" ", clause)))]
    if "window" in named or awaited == "window":
        return [_DefaultChange("window", value)]
    clause = re.sub(r"(?i)\b(?:default\w*|switch|it|back) to\b", " ", clause)  # not "until"
    timeless = without_times(clause)
    if when := "".join(a if a != b else " " for a, b in zip(clause, timeless, strict=True)).strip():
        rest = _bare_value(timeless)
        return [
            _DefaultChange("window", " ".join(when.split())),
            *([_DefaultChange("service", rest)] if rest else []),
        ]
    if re.fullmatch(r"\d+ ?[a-z]+|\d+个?(?:分钟|小时|天)", value):
        return [_DefaultChange("window", value)]
    if named:
        return [_DefaultChange("service", re.sub(r"(?i)^(?:services?\b|服务)", "", value).strip())]
    return [_DefaultChange(awaited or "service", value)] if value else []


def _bare_value(text: str) -> str:
    for pattern in (_SETTINGS["zone"], _SETTINGS["window"], _FILLER):
        text = pattern.sub(" ", text)
    return " ".join(text.split()).strip(" .!?:=\"'")


def _settings_named(clause: str) -> list[_Setting]:
    return [setting for setting, pattern in _SETTINGS.items() if pattern.search(clause)]


class _ReceptionReply(ModelHandoff):
    text: str = ""


class _NoArguments(BaseModel):
    """The arguments of a tool that takes none."""


def _reword(turn: Turn, draft: RoleReply, *, may_hand_off: bool = False) -> RoleReply:
    """Let the model, if there is one, put the draft into the user's language."""
    if not (role_model := turn.role_model):
        return draft
    seen = [draft.part.text]

    def tool(name: str, description: str, listing: str) -> RoleTool:
        def run(_: _NoArguments) -> list[str]:
            seen.append(turn.context.mask(_LISTINGS[listing](turn)))
            return seen[-1:]

        return RoleTool(name, description, _NoArguments, run)

    tools = [
        tool("list_connections", "The sources, runbooks and model in use.", "connected"),
        tool("list_service_names", "The names of the services that exist.", "services"),
    ]
    if not (
        reply := role_model.consult(
            turn.question, f"Draft: {draft.part.text}", _ReceptionReply, tools
        )
    ):
        return draft
    working = (Role.KNOWLEDGE, Role.QUERY, Role.INVESTIGATOR)
    if may_hand_off and reply.handoff and reply.handoff.to in working:
        handoff = Handoff(to=reply.handoff.to, question=one_line(turn.question, MAX_HANDOFF_LENGTH))
        return replace(_reply(turn, "", Outcome.HANDED_OFF), handoff=handoff)
    text = reply.text.strip()
    if not _is_acceptable(text, "\n".join(seen), draft.part.outcome is Outcome.ASKED_BACK):
        return draft
    return replace(draft, part=draft.part.model_copy(update={"text": text, "by_model": True}))


def _is_acceptable(text: str, seen: str, must_ask: bool) -> bool:
    """Check that the model's text claims no action, and adds no number, service or URL."""
    if not text or len(text) > _MAX_REPLY_LENGTH or _FALSE_CLAIM.search(text):
        return False
    if must_ask and len(re.findall("[?？]", text)) != 1:
        return False
    return set(_FIGURE_OR_NAME.findall(text)) <= set(_FIGURE_OR_NAME.findall(seen))
