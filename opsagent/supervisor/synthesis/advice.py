"""Words a kind of cause for one suspect: what happened, and what to do about it."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

from opsagent.diagnosis.causes import cause_of, kind_shown_by
from opsagent.domain.diagnosis import Suspect
from opsagent.domain.report import DiagnosedFindings, Urgency
from opsagent.supervisor.synthesis.changes import changes_are_known
from opsagent.supervisor.synthesis.particulars import particulars

_CHOICES, _WORD = re.compile(r"\[([^][]*)]"), re.compile(r"\{(\w+)}")


def advice_for(case: DiagnosedFindings, suspect: Suspect) -> dict[str, str]:
    """Under `happened`, and under each urgency."""
    cause, words = cause_of(suspect.kind), particulars(case, suspect)
    texts = dict(zip(("happened", *Urgency), (cause.happened, *cause.actions), strict=True))
    if changes_are_known(case, suspect):
        texts |= _releases_known().get(suspect.kind, {})
    facts = case.cited(suspect)
    deciding = [facts[0], *(fact for fact in facts if kind_shown_by(fact) is suspect.kind)]
    for variant in cause.variants:
        known = all(_knows(words, _CHOICES.sub("", text)) for text in variant.texts.values())
        if known and variant.fits(deciding):
            texts |= variant.texts
            break
    return {key: filled(text, words) for key, text in texts.items()}


def filled(template: str, words: Mapping[str, str]) -> str:
    """The words go in last and all at once, so that brackets and braces in them stay text."""

    def choice(match: re.Match[str]) -> str:
        return next((one for one in match[1].split("|") if _knows(words, one)), "")

    return _WORD.sub(lambda match: words[match[1]], _CHOICES.sub(choice, template))


def _knows(words: Mapping[str, str], text: str) -> bool:
    return all(word in words for word in _WORD.findall(text))


@cache
def _releases_known() -> dict[str, dict[str, str]]:
    return tomllib.loads(files(__package__).joinpath("releases_known.toml").read_text("utf-8"))
