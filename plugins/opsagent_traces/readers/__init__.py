"""Where traces come from: Jaeger, Tempo and files. A reader is imported only when it is used."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from pydantic import SecretStr

from opsagent.plugin import Check, Context, Feed, Scope, ServerSettings, Setup
from opsagent_traces.readers.formats import format_of
from opsagent_traces.trace import Trace

if TYPE_CHECKING:
    from opsagent.plugin import DataFile

__all__ = ["SETTINGS", "check", "file_feeds", "live_feeds", "reads"]

SETTINGS = {"jaeger": ServerSettings, "tempo": ServerSettings}


def live_feeds(setup: Setup) -> list[Feed[Trace]]:
    """One for each tenant, which needs no federation and lets one fail alone."""
    feeds: list[Feed[Trace]] = []
    if (jaeger := setup.settings("jaeger", ServerSettings)).url:
        from opsagent_traces.readers.jaeger import JaegerFeed

        for tenant in jaeger.tenants or ("",):
            own = {"x-tenant": SecretStr(tenant)} if tenant else {}  # Jaeger's name for it
            server = jaeger.model_copy(update={"tenant": tenant, "headers": own | jaeger.headers})
            feeds.append(JaegerFeed(setup.json_api("Jaeger", server), tenant))
    if (tempo := setup.settings("tempo", ServerSettings)).url:
        from opsagent_traces.readers.tempo import TempoFeed

        for tenant in tempo.tenants or ("",):
            server = tempo.model_copy(update={"tenant": tenant})
            feeds.append(TempoFeed(setup.json_api("Tempo", server), tenant))
    return feeds


def reads(file: "DataFile") -> bool:
    return format_of(file) is not None


def file_feeds(files: Sequence["DataFile"]) -> list[Feed[Trace]]:
    """One feed for all, since a trace's spans may lie in several files."""
    if not files:
        return []
    from opsagent_traces.readers.files import FileFeed

    return [FileFeed(files)]


def check(feeds: Sequence[Feed[Trace]], scope: Scope, context: Context) -> Iterable[Check]:
    from opsagent_traces.readers.checkup import check_feed

    return [found for feed in feeds for found in check_feed(feed, scope, context)]
