"""A change as feeds give it, and the `[changes]` settings."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from opsagent.plugin import ChangeKind, Record


class ChangeRecord(Record):
    # With no kind it is no change, but says that a release of the service would have been seen;
    # with no service either, that a release of any service would have been.
    kind: ChangeKind | None = None
    service: str = ""
    namespace: str = ""
    hints: tuple[str, ...] = ()  # with no service: tags or folders that may name some
    version: str | None = None  # of scaling, the number of replicas
    previous: str | None = None
    commit: str | None = None
    description: str = ""
    files: tuple[str, ...] = ()
    witness: str = ""  # what showed it; one witness never reports one change twice
    remedy: bool = False  # its kind was given as a rollback or a hotfix
    blur: float = 0.0  # it may have come up to this many seconds earlier
    vague: bool = False  # a rollout whose kind is a guess, which any other witness may correct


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
