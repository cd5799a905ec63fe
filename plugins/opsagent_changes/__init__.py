"""change-agent finds what was released, reconfigured, scaled or restarted.

See docs/reference/changes.md.
Every run imports this file, so the other modules are imported only when they are used.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from opsagent.plugin import (
    Agent,
    Assignment,
    Check,
    Context,
    Feed,
    Finding,
    Lead,
    Scope,
    ServerSettings,
    Setup,
    Tool,
)
from opsagent_changes.model import ChangeRecord, ChangeSettings

if TYPE_CHECKING:
    from opsagent.plugin import DataFile, Simulation


class ChangeAgent(Agent):
    id = "change-agent"
    description = "Finds releases, configuration changes, commits, scaling and restarts."
    settings: ClassVar = {"grafana": ServerSettings, "changes": ChangeSettings}
    record = ChangeRecord
    lists_changes = True

    def unavailable(self) -> str | None:
        if self.host.feeds:
            return None
        return "No releases or other changes: give --prometheus, or a changes.csv with --from."

    def sweep(self, assignment: Assignment) -> Finding:
        from opsagent_changes.sweep import sweep

        return sweep(self.host, assignment)

    def instructions(self) -> str:
        return Path(__file__).with_name("prompt.md").read_text("utf-8").strip()

    def tools(self, lead: Lead) -> Sequence[Tool]:
        from opsagent_changes.sweep import change_tools

        return change_tools(self.host, lead)

    def check(self, scope: Scope, context: Context) -> Iterable[Check]:
        from opsagent_changes.sweep import check_feed

        return [check_feed(feed, scope, context) for feed in self.host.feeds]

    @classmethod
    def live_feeds(cls, setup: Setup) -> Sequence[Feed[Any]]:
        grafana = setup.settings("grafana", ServerSettings)
        settings = setup.settings("changes", ChangeSettings)
        feeds: list[Feed[ChangeRecord]] = []
        if setup.prometheus:
            from opsagent_changes.prometheus import PrometheusChanges

            feeds += map(PrometheusChanges, setup.prometheus)
        # A URL alone is only for links: Grafana would refuse a caller with no credentials.
        has_credentials = grafana.authorization or grafana.headers or grafana.cert_file
        if grafana.url and (has_credentials or settings.tags):
            from opsagent_changes.feeds import GrafanaChanges

            feeds.append(
                GrafanaChanges(setup.json_api("Grafana", grafana), settings.tags, setup.namespaces)
            )
        if settings.repository:
            from opsagent_changes.git import GitChanges

            feeds.append(GitChanges(settings.repository, settings.branch, settings.paths))
        return feeds

    @classmethod
    def reads(cls, file: "DataFile") -> bool:
        from opsagent_changes.feeds import is_change_file

        return is_change_file(file)

    @classmethod
    def file_feeds(cls, files: Sequence["DataFile"]) -> Sequence[Feed[Any]]:
        from opsagent_changes.feeds import read_changes

        return list(map(read_changes, files))

    @classmethod
    def demo_feeds(cls, shop: "Simulation") -> Sequence[Feed[Any]]:
        from opsagent_changes.feeds import demo_changes

        return [demo_changes(shop)]
