"""The dialogue of --review."""

import sys

from opsagent.app.investigation import PlanDraft
from opsagent.cli.exits import Stderr
from opsagent.cli.keyboard import answer_to
from opsagent.errors import UsageError
from opsagent.render.terminal import as_text

_MENU = "Enter to run · drop TASK · keep TASK · window 22:00 | 21:30-23:00 | 2h · quit"


def edit(draft: PlanDraft, stderr: Stderr) -> None:
    """Returns to run the plan, or to have it made for another window."""
    asked = draft.request
    _show(draft)
    if draft.complaint:
        stderr.say(f"{draft.complaint.problem} The window stays as it was.")
    while draft.request is asked:
        line = answer_to("review> ")
        if line is None or line.lower() in ("q", "quit", "exit", "n", "no"):
            raise KeyboardInterrupt
        if line.lower() in ("", "run", "y", "yes"):
            return
        try:
            _obey(line, draft)
        except UsageError as error:
            stderr.say(str(error))


def _obey(line: str, draft: PlanDraft) -> None:
    verb, _, rest = " ".join(line.split()).partition(" ")
    if verb.lower() == "window" and rest:
        return draft.move(rest)
    change = {"drop": draft.drop, "keep": draft.keep}.get(verb.lower())
    if not (change and rest):
        raise UsageError(_MENU)
    before = draft.selection
    try:
        for name in rest.replace(",", " ").split():
            change(name)
    except UsageError:
        draft.selection = before
        raise
    return _show(draft)


def _show(draft: PlanDraft) -> None:
    print(f"\n{as_text(draft.shown, False, sys.stderr)}\n{_MENU}", file=sys.stderr)
