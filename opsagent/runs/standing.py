"""Desks for the many runs of one process."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from opsagent.errors import OpsagentError, UsageError
from opsagent.masking import Masker
from opsagent.runs.choices import RunOptions
from opsagent.runs.desk import OpenSources, Runtime, ShowReading, unseen
from opsagent.settings.loading import load_settings


class SettingsChangedError(OpsagentError):
    """The settings were right at the start, and are wrong now. No caller is to blame."""


class ServerRuntime(Runtime):
    """Runs each plugin's file and reads each --from file once, as a pipe allows no more."""

    def __init__(self, choices: RunOptions) -> None:
        super().__init__(choices)
        self._files: OpenSources | None = None
        self._secrets: list[str] = []

    def hide(self, secret: str) -> None:
        self._secrets.append(secret)
        self.mask = self._masker()

    def open(self, showing: ShowReading = unseen) -> OpenSources:
        if self._files:
            return replace(self._files, now=self.clock(None)[0])
        opened = super().open(showing)
        if self.choices.paths and not opened.replayed:  # a replay, like a server, serves one run
            self._files = opened
        return opened

    def for_a_run(self, services: Sequence[str] = ()) -> Runtime:
        """With the settings and token files as they are now, and no other run's faults."""
        desk = copy(self)
        desk.choices = chosen = replace(self.choices, services=services)
        desk.roster = roster = copy(self.roster)
        roster.members = list(map(copy, roster.members))
        try:
            desk.settings = load_settings(chosen.as_settings(), chosen.context, roster.schema())
            roster.switch_off(desk.settings.disabled_agents)
            desk.mask = desk._masker()
        except UsageError as error:
            raise SettingsChangedError(error.problem, error.fix) from None
        if desk.settings.context != self.settings.context:
            raise SettingsChangedError(
                "The settings now choose another context.", "Restart the server."
            )
        return desk

    def _masker(self) -> Masker:
        return Masker(self.settings.mask, [*self.settings.secrets, *self._secrets])
