"""The `[changes]` table."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _as_list(value: object) -> object:
    """One text stands for a list of one."""
    return [value] if isinstance(value, str) else value


_Texts = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class ChangeSettings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)

    tags: _Texts = ()  # a Grafana annotation with one of these is a change
    repository: Path | None = None
    branch: str = "HEAD"
    paths: dict[str, _Texts] = Field(default_factory=dict)  # by service
