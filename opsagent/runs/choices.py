"""Where to read and with what, as flags or keyword arguments give it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class RunOptions:
    prometheus: str | None = None
    loki: str | None = None
    alertmanager: str | None = None
    context: str | None = None
    paths: Sequence[Path] = ()
    demo: bool = False
    scenario: str | None = None  # of the demo
    services: Sequence[str] = ()
    namespaces: Sequence[str] = ()
    labels: Sequence[str] = ()
    tz: str | None = None
    now: str | None = None
    model: str | None = None  # empty for none, even if one is set
    timeout: float | None = None
    plugins: Sequence[Path] = ()
    runbooks: Sequence[Path] = ()
    save: bool = False  # to the history
    save_simulated: bool = False  # too, in a store of their own

    @property
    def narrowed(self) -> bool:
        return bool(self.namespaces or self.labels)

    def as_settings(self) -> dict[str, object]:
        """Those that were given, in the shape of the settings file."""
        urls = {"prometheus": self.prometheus, "loki": self.loki, "alertmanager": self.alertmanager}
        servers = {name: {"url": url} for name, url in urls.items() if url is not None}
        others = {"timeout": self.timeout, "timezone": self.tz, "model": self.model}
        return {**servers, **{name: value for name, value in others.items() if value is not None}}
