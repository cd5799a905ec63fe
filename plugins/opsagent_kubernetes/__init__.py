"""kubernetes-agent reads a cluster's pods, events, nodes and Services.

See docs/reference/kubernetes.md.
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
    Setup,
    Tool,
)
from opsagent_kubernetes.model import KubernetesSettings, Snapshot

if TYPE_CHECKING:
    from opsagent.plugin import DataFile, Simulation


class KubernetesAgent(Agent):
    id = "kubernetes-agent"
    description = "Checks a cluster's pods, events, nodes, quotas, volumes, Services and rollouts."
    settings: ClassVar = {"kubernetes": KubernetesSettings}
    record = Snapshot
    lists_changes = True
    optional = True
    kinds = ("eviction", "rollout", "job", "pod")

    def unavailable(self) -> str | None:
        if self.host.feeds:
            return None
        return "No cluster was given. Add --kubernetes, or give kubectl's output to --from."

    def sweep(self, assignment: Assignment) -> Finding:
        from opsagent_kubernetes.sweep import sweep

        return sweep(self.host, assignment)

    def instructions(self) -> str:
        return Path(__file__).with_name("prompt.md").read_text("utf-8").strip()

    def tools(self, lead: Lead) -> Sequence[Tool]:
        from opsagent_kubernetes.tools import cluster_tools

        return cluster_tools(self.host, lead)

    def check(self, scope: Scope, context: Context) -> Iterable[Check]:
        from opsagent_kubernetes.tools import check_access

        return check_access(self.host.feeds[0], scope, context)

    @classmethod
    def live_feeds(cls, setup: Setup) -> Sequence[Feed[Any]]:
        settings = setup.settings("kubernetes", KubernetesSettings)
        if not settings.is_wanted:
            return []
        from opsagent_kubernetes.live import LiveCluster

        return [LiveCluster(settings, setup.namespaces or settings.namespaces)]

    @classmethod
    def reads(cls, file: "DataFile") -> bool:
        from opsagent_kubernetes.formats import is_output

        return is_output(file.opening)

    @classmethod
    def file_feeds(cls, files: Sequence["DataFile"]) -> Sequence[Feed[Any]]:
        from opsagent_kubernetes.files import read_files

        return read_files(files)

    @classmethod
    def demo_feeds(cls, shop: "Simulation") -> Sequence[Feed[Any]]:
        if not shop.cluster:
            return []
        from opsagent_kubernetes.demo import demo_cluster

        return [demo_cluster(shop)]
