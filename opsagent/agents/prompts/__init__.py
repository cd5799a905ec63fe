"""Each role's prompt is a file beside this one."""

from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files

from opsagent.llm.chat import Prompt


def prompt_text(name: str) -> str:
    return files(__package__).joinpath(f"{name}.md").read_text("utf-8").strip()


def prompt_for(role: str, text: str, know_how: Sequence[str] = ()) -> Prompt:
    """Its version follows the role's own text, whichever skills are added."""
    whole = "\n\n".join([text, *(f"Know-how: {skill}" for skill in know_how)])
    return Prompt(role, whole, sha256(text.encode()).hexdigest()[:8])
