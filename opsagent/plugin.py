"""Everything that a plugin may import. See docs/plugins.md.

Types that are only needed for annotations, and are slow to load, are imported on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from opsagent.agents.base import (
    Agent,
    Assignment,
    Host,
    Lead,
    OfService,
    Setup,
    Tool,
    ToolResult,
    attempt,
)
from opsagent.agents.digging import Trouble, looked_up, sampled_breakdown
from opsagent.agents.evidence import judge
from opsagent.agents.states import LastWords, change_fact, last_words, placement_fact, state_fact
from opsagent.analysis.service_names import ServiceNames
from opsagent.domain.checks import Check, Status, Subject
from opsagent.domain.events import Context
from opsagent.domain.evidence import (
    Call,
    Change,
    ChangeKind,
    Curve,
    Evidence,
    Fault,
    Finding,
    Gap,
    Impact,
)
from opsagent.domain.logs import LineCounts, LineFilter, LineKind, LineRequest, LogLine
from opsagent.domain.products import product_named
from opsagent.domain.scope import Scope
from opsagent.domain.signals import Series, Signal, Subtype
from opsagent.errors import SourceError, ToolRefusedError, UsageError, install_command
from opsagent.settings.connections import ServerSettings
from opsagent.sources.protocols import Feed, ListFeed, Record, Wanted
from opsagent.util.concurrency import side_by_side
from opsagent.util.text import excerpt, one_line, printable
from opsagent.util.units import Span, Unit, counted, duration, listed, quantity

__all__ = [
    "Agent", "Assignment", "Call", "Change", "ChangeKind", "Check", "Context", "Curve", "DataFile",
    "DirectPromql", "Evidence", "Fault", "Feed", "Finding", "Gap", "Host", "Impact", "JsonApi",
    "LastWords", "Lead", "LineCounts", "LineFilter", "LineKind", "LineRequest", "ListFeed",
    "LogLine", "MetricRow", "OfService", "Record", "Scope", "Series", "ServerSettings",
    "ServiceNames", "Setup", "Signal", "Simulation", "SourceError", "Span", "Status", "Subject",
    "Subtype", "Tool", "ToolRefusedError", "ToolResult", "Trouble", "Unit", "UsageError", "Wanted",
    "attempt", "change_fact", "counted", "duration", "excerpt", "install_command", "judge",
    "last_words", "listed", "looked_up", "one_line", "placement_fact", "printable", "product_named",
    "quantity", "sampled_breakdown", "side_by_side", "state_fact",
]  # fmt: skip

if TYPE_CHECKING:
    from opsagent.demo.simulation import Simulation
    from opsagent.http.client import JsonApi
    from opsagent.sources.files.data_file import DataFile
    from opsagent.sources.prometheus.source import DirectPromql, MetricRow
else:
    _MODULES = {
        "DataFile": "sources.files.data_file",
        "DirectPromql": "sources.prometheus.source",
        "JsonApi": "http.client",
        "MetricRow": "sources.prometheus.source",
        "Simulation": "demo.simulation",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"opsagent.{_MODULES[name]}"), name)
