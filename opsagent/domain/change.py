"""Something that was done to a service."""

from enum import StrEnum

from opsagent.domain.model import Model


class ChangeKind(StrEnum):
    """From the likeliest to do harm."""

    RELEASE = "release"
    CONFIGURATION = "configuration"
    COMMIT = "commit"
    SCALING = "scaling"
    RESTART = "restart"


class Change(Model):
    kind: ChangeKind
    version: str | None = None  # what it brought: a version, a tag, a number of replicas
    previous: str | None = None
    commit: str | None = None
    remedy: bool = False  # a rollback or a hotfix, by its own account

    @property
    def name(self) -> str:
        """'release 2.14.0', or 'a restart'."""
        label = self.version or self.commit
        match self.kind:
            case ChangeKind.SCALING if self.version:
                since = f" from {self.previous}" if self.previous else ""
                return f"scaling{since} to {self.version} replica{'s' * (self.version != '1')}"
            case ChangeKind.SCALING:
                return "scaling"
            case ChangeKind.COMMIT if self.version and self.commit:
                return f"tag {self.version}"
            case ChangeKind.RESTART:
                return "a restart"
        noun = "configuration change" if self.kind is ChangeKind.CONFIGURATION else self.kind.value
        return f"{noun} {label}" if label else f"a {noun}"

    @property
    def described(self) -> str:
        """'release 2.14.0 (was 2.13.4, commit 3f9c2ab)'."""
        was = self.previous and self.kind is not ChangeKind.SCALING
        details = [f"was {self.previous}"] if was else []
        details += [f"commit {self.commit}"] if self.commit and self.version else []
        return f"{self.name} ({', '.join(details)})" if details else self.name

    @property
    def shrinks(self) -> bool:
        """Whether it is known to have taken replicas away."""
        try:
            replicas = float(self.version or "")
            return self.kind is ChangeKind.SCALING and replicas < float(self.previous or 1)
        except ValueError:
            return False

    def undoes(self, earlier: "Change") -> bool:
        back = earlier.previous and earlier.previous in (self.version, self.commit)
        return bool(back) and (self.kind is ChangeKind.SCALING) == (
            earlier.kind is ChangeKind.SCALING
        )
