"""Something that was done to a service."""

from enum import StrEnum

from opsagent.domain.model import Model


class ChangeKind(StrEnum):
    RELEASE = "release"
    CONFIGURATION = "configuration"
    COMMIT = "commit"
    SCALING = "scaling"
    RESTART = "restart"


class Change(Model):
    kind: ChangeKind
    version: str | None = None  # what it brought: a version, a commit, a number of replicas
    previous: str | None = None
