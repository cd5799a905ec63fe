"""The prompts and skills that a model is given."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import yaml
from pydantic import BaseModel, Field, ValidationError

from opsagent.domain.evidence import Gap
from opsagent.llm.chat import Prompt, estimated_tokens
from opsagent.llm.session import complaints
from opsagent.util.text import one_line

_BUILT_IN = Path(__file__).with_name("know_how")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*\n(.*)", re.DOTALL)


class _Header(BaseModel):
    name: str | None = None
    agents: list[str] | str = Field(min_length=1)
    keywords: list[str] | str = Field(min_length=1)


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    agents: list[str]
    keywords: list[str]
    text: str

    def hits(self, about: str) -> int:
        # Whole words or their beginnings, so that "GC" is not found in "gcp".
        patterns = (
            rf"(?<![a-z]){re.escape(k)}" + "(?![a-z])" * (len(k) < 4) for k in self.keywords
        )
        return sum(bool(re.search(pattern, about, re.IGNORECASE)) for pattern in patterns)


class Skills:
    def __init__(self, folders: Sequence[Path], mask: Callable[[str], str]) -> None:
        """A skill replaces a built-in one of the same name, or one in an earlier folder."""
        self.gaps: list[Gap] = []
        self._skills: dict[str, Skill] = {}
        for path in (p for one in (_BUILT_IN, *folders) for p in sorted(one.glob("*/SKILL.md"))):
            try:
                skill = _read(path, mask)
            except (OSError, ValueError, yaml.YAMLError) as error:
                why = complaints(error) if isinstance(error, ValidationError) else str(error)
                self.gaps.append(Gap(text=one_line(mask(f"Skipped the skill {path}: {why}."), 400)))
            else:
                self._skills[skill.name] = skill

    def choose(self, role: str, about: str, tokens: int) -> list[Skill]:
        """The best matches that fit, whole. On a tie the user's come first."""
        meant = [skill for skill in reversed(self._skills.values()) if role in skill.agents]
        chosen = []
        for skill in sorted(meant, key=lambda one: -one.hits(about)):
            if skill.hits(about) and (size := estimated_tokens(skill.text)) <= tokens:
                chosen.append(skill)
                tokens -= size
        return chosen


def _read(path: Path, mask: Callable[[str], str]) -> Skill:
    if not (parts := _FRONT_MATTER.fullmatch(path.read_text("utf-8-sig"))):
        raise ValueError("it needs front matter between two --- lines, with agents and keywords")
    # The base loader keeps every value a string: a keyword may well be "no" or "503".
    header = _Header.model_validate(yaml.load(parts[1], yaml.BaseLoader))
    name = one_line(mask(header.name or path.parent.name), 60)
    return Skill(name, _listed(header.agents), _listed(header.keywords), mask(parts[2].strip()))


def _listed(value: list[str] | str) -> list[str]:
    words = value.split(",") if isinstance(value, str) else value
    return [word.strip() for word in words if word.strip()]


def prompt_text(name: str) -> str:
    return files(__package__).joinpath(f"prompts/{name}.md").read_text("utf-8").strip()


def prompt_for(role: str, text: str, know_how: Sequence[str] = ()) -> Prompt:
    """Its version follows the role's own text, whichever skills are added."""
    whole = "\n\n".join([text, *(f"Know-how: {skill}" for skill in know_how)])
    return Prompt(role, whole, sha256(text.encode()).hexdigest()[:8])
