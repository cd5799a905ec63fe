"""Changes from a list that is taken to be complete: a file's, or the demo's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from opsagent.plugin import ChangeKind, Context, ListFeed, Wanted
from opsagent_changes.record import ChangeRecord

if TYPE_CHECKING:
    from opsagent.plugin import Simulation

_DEMO = "the demo's releases"


class ListedChanges(ListFeed[ChangeRecord]):
    def read(self, wanted: Wanted, context: Context) -> Sequence[ChangeRecord]:
        sees_all = ChangeRecord(time=wanted.span.end, query=self.name)
        return [*super().read(wanted, context), sees_all]


def demo_changes(shop: "Simulation") -> ListedChanges:
    records = (
        ChangeRecord(
            time=release.time,
            kind=ChangeKind.RESTART if release.version == release.previous else ChangeKind.RELEASE,
            service=release.service,
            version=release.version,
            previous=release.previous,
            query=_DEMO,
        )
        for release in shop.releases
    )
    return ListedChanges(_DEMO, records)
