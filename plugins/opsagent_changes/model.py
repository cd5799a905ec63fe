"""The change record that every feed returns and recordings store, and the `[changes]` settings."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from opsagent.plugin import ChangeKind, Record


class ChangeRecord(Record):
    """One source's report of a change.

    A record with no `kind` is a coverage record. It says that the feed would have seen a release
    of `service`, or of any service if that is empty.
    """

    kind: ChangeKind | None = None
    service: str = ""
    namespace: str = ""
    hints: tuple[str, ...] = ()  # tags or folders that may name a service, if `service` is empty
    version: str | None = None  # for scaling, the number of replicas
    previous: str | None = None
    commit: str | None = None
    description: str = ""
    files: tuple[str, ...] = ()
    witness: str = ""  # the metric, file or server that showed it; each reports a change once
    remedy: bool = False  # the source called it a rollback or a hotfix
    blur: float = 0.0  # the change may have happened up to this many seconds before `time`
    vague: bool = False  # a rollout whose kind is a guess, which any other witness may correct


def _as_list(value: object) -> object:
    """Accept a single string in place of a list."""
    return [value] if isinstance(value, str) else value


_StringList = Annotated[tuple[str, ...], BeforeValidator(_as_list)]


class ChangeSettings(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)

    tags: _StringList = ()  # a Grafana annotation with one of these is a change
    repository: Path | None = None
    branch: str = "HEAD"
    paths: dict[str, _StringList] = Field(default_factory=dict)  # path patterns, by service
