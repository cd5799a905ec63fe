"""Shows and changes the default service, window and zone. No model has a say in it."""

from dataclasses import replace

from opsagent.conversation.focus import CurrentSubject, Defaults
from opsagent.conversation.roles.reception import lobby
from opsagent.conversation.roles.reception.lobby import Pending, Setting, said
from opsagent.conversation.roles.reception.orders import DefaultChange, orders_in
from opsagent.conversation.turn import RoleReply, Turn
from opsagent.domain.answer import Outcome
from opsagent.errors import UsageError
from opsagent.timeparse.parse import TimeFlags, asked_time, without_times
from opsagent.timeparse.zones import CHINESE_PLACES, PLACES, read_zone
from opsagent.util.text import one_line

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
        named = lobby.known_names(turn).named_in(order.value) if order.value else []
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
    names = lobby.known_names(turn)
    if not (found := names.resolve(order.value)):
        raise _InvalidDefaultError(lobby.no_such_service(order.value, names))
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
