"""Loads the prompts and skills that a model is given. A skill is a Markdown file of advice."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256
from importlib.resources import files
from json import detect_encoding
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from opsagent.domain.evidence import Gap
from opsagent.llm.chat import Prompt, describe_invalid, estimated_tokens
from opsagent.util.text import one_line

_BUILT_IN_SKILLS = Path(__file__).with_name("builtin_skills")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*\n(.*)", re.DOTALL)


class _SkillHeader(BaseModel):
    name: str | None = None
    agents: list[str] | str = Field(min_length=1)
    keywords: list[str] | str = Field(min_length=1)


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    agents: list[str]
    keywords: list[str]
    text: str

    def count_matches(self, topic: str) -> int:
        # Match at the start of a word. A short keyword must be whole: "GC" is not in "gcp".
        patterns = (
            rf"(?<![a-z]){re.escape(word)}" + "(?![a-z])" * (len(word) < 4)
            for word in self.keywords
        )
        return sum(bool(re.search(pattern, topic, re.IGNORECASE)) for pattern in patterns)


class Skills:
    """The built-in skills and those in `folders`. A later one replaces one of the same name."""

    def __init__(self, folders: Sequence[Path], mask: Callable[[str], str]) -> None:
        import yaml  # a run with no model needs only the prompts

        self.gaps: list[Gap] = []
        self._skills: dict[str, Skill] = {}
        for path in (
            file
            for folder in (_BUILT_IN_SKILLS, *folders)
            for file in sorted(folder.glob("*/SKILL.md"))
        ):
            try:
                skill = _read_skill(path, mask)
            except (OSError, ValueError, yaml.YAMLError) as error:
                reason = describe_invalid(error) if isinstance(error, ValidationError) else error
                text = f"Skipped the skill {path}: {reason}."
                self.gaps.append(Gap(text=one_line(mask(text), 400)))
            else:
                self._skills[skill.name] = skill

    def choose(self, role: str, topic: str, max_tokens: int) -> list[Skill]:
        """Return the role's best-matching skills that fit whole. The user's skills win a tie."""
        for_role = [skill for skill in reversed(self._skills.values()) if role in skill.agents]
        chosen = []
        for skill in sorted(for_role, key=lambda skill: -skill.count_matches(topic)):
            if skill.count_matches(topic) and (size := estimated_tokens(skill.text)) <= max_tokens:
                chosen.append(skill)
                max_tokens -= size
        return chosen


def load_prompt(name: str, package: str = "opsagent.agents") -> str:
    return files(package).joinpath(f"prompts/{name}.md").read_text("utf-8").strip()


def build_prompt(role: str, text: str, skills: Sequence[str] = ()) -> Prompt:
    """Join a role's prompt and its skills. The version is a hash of the prompt alone."""
    whole = "\n\n".join([text, *(f"Know-how: {skill}" for skill in skills)])
    return Prompt(role, whole, sha256(text.encode()).hexdigest()[:8])


def _read_skill(path: Path, mask: Callable[[str], str]) -> Skill:
    import yaml

    if not (parts := _FRONT_MATTER.fullmatch(path.read_text(detect_encoding(path.read_bytes())))):
        raise ValueError("it needs front matter between two --- lines, with agents and keywords")
    # The base loader keeps every value a string: a keyword may well be "no" or "503".
    header = _SkillHeader.model_validate(yaml.load(parts[1], yaml.BaseLoader))
    name = one_line(mask(header.name or path.parent.name), 60)
    return Skill(name, _as_list(header.agents), _as_list(header.keywords), mask(parts[2].strip()))


def _as_list(value: list[str] | str) -> list[str]:
    words = value.split(",") if isinstance(value, str) else value
    return [word.strip() for word in words if word.strip()]
