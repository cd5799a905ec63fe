"""change-agent: what was released, reconfigured, scaled or restarted. See docs/changes.md.

Every run imports this file, so the rest is imported when it is used.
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
        from opsagent_changes.sweep import tools

        return tools(self.host, lead)

    def check(self, scope: Scope, context: Context) -> Iterable[Check]:
        from opsagent_changes.sweep import check

        return [check(feed, scope, context) for feed in self.host.feeds]

    @classmethod
    def live_feeds(cls, setup: Setup) -> Sequence[Feed[Any]]:
        grafana = setup.settings("grafana", ServerSettings)
        own = setup.settings("changes", ChangeSettings)
        feeds: list[Feed[ChangeRecord]] = []
        if setup.prometheus:
            from opsagent_changes.prometheus import PrometheusChanges

            feeds += map(PrometheusChanges, setup.prometheus)
        # The address alone is for links, and Grafana would refuse a caller with no credentials.
        signed = grafana.authorization or grafana.headers or grafana.cert_file
        if grafana.url and (signed or own.tags):
            from opsagent_changes.feeds import Annotations

            feeds.append(
                Annotations(setup.json_api("Grafana", grafana), own.tags, setup.namespaces)
            )
        if own.repository:
            from opsagent_changes.git import Commits

            feeds.append(Commits(own.repository, own.branch, own.paths))
        return feeds

    @classmethod
    def reads(cls, file: "DataFile") -> bool:
        from opsagent_changes.feeds import lists_changes

        return lists_changes(file)

    @classmethod
    def file_feeds(cls, files: Sequence["DataFile"]) -> Sequence[Feed[Any]]:
        from opsagent_changes.feeds import read_changes

        return list(map(read_changes, files))

    @classmethod
    def demo_feeds(cls, shop: "Simulation") -> Sequence[Feed[Any]]:
        from opsagent_changes.feeds import demo_changes

        return [demo_changes(shop)]
