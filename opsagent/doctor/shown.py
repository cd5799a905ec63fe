"""Masks all that `doctor` and `services` say."""

from collections.abc import Callable
from dataclasses import replace

from opsagent.domain.checks import Check, ListedService
from opsagent.util.text import one_line


def shown_check(check: Check, mask: Callable[[str], str]) -> Check:
    # A pattern such as ^acme- matches a name only on its own, not inside a sentence.
    hidden = {name: masked for name in check.services if (masked := mask(name)) != name}

    def shown(text: str) -> str:
        for name in sorted(hidden, key=len, reverse=True):
            text = text.replace(name, hidden[name])
        return one_line(mask(text))

    return replace(
        check,
        text=shown(check.text),
        fix=shown(check.fix),
        details=tuple(map(shown, check.details)),
        services=tuple(one_line(mask(name)) for name in check.services),
    )


def shown_service(service: ListedService, mask: Callable[[str], str]) -> ListedService:
    labels = {realm: one_line(mask(value)) for realm, value in service.labels.items()}
    return replace(service, name=one_line(mask(service.name)) or "unnamed", labels=labels)
