"""The error rate and the slowdown that matter to a team: the setting `thresholds`."""

from pydantic import Field

from opsagent.domain.model import Model


class Tolerance(Model):
    """A value that is not set is left to opsagent's own thresholds."""

    error_rate: float | None = Field(default=None, gt=0, lt=1)
    slowdown: float | None = Field(default=None, gt=1, le=1000)


class Tolerances(Tolerance):
    services: dict[str, Tolerance] = Field(default_factory=dict)

    def of(self, service: str) -> Tolerance:
        """A service's own values, or else those for all."""
        own = self.services.get(service, self)
        return Tolerance(
            error_rate=own.error_rate or self.error_rate, slowdown=own.slowdown or self.slowdown
        )
