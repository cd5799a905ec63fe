"""Two names whose data comes from the same pods are one service."""

from collections import defaultdict

from opsagent.sources.identity.sightings import Sighting


class Workloads:
    def __init__(self) -> None:
        # By workload, then namespace, then source.
        self._names: defaultdict[str, defaultdict[str, defaultdict[str, set[str]]]]
        self._names = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
        self._workloads: defaultdict[Sighting, set[str]] = defaultdict(set)
        self._known: defaultdict[str, set[str]] = defaultdict(set)

    def learn(self, workload: str, sighting: Sighting) -> None:
        self._names[workload][sighting.namespace][sighting.source].add(sighting.name)
        self._workloads[sighting].add(workload)
        self._known[sighting.source].add(sighting.name)

    def name_of(self, sighting: Sighting) -> str:
        workloads = {sighting.name} if sighting.is_workload else self._workloads[sighting]
        names = {self._agreed(one, sighting) for one in workloads}
        return (names.pop() if len(names) == 1 else None) or sighting.name

    def _agreed(self, workload: str, sighting: Sighting) -> str | None:
        namespace, for_pods = sighting.namespace, sighting.is_workload
        by_source: defaultdict[str, set[str]] = defaultdict(set)
        for there, sources in self._names[workload].items():
            for source, names in (
                sources.items() if there in (namespace, "") or not namespace else ()
            ):
                by_source[source] |= names
        # A pod that goes by several names in one source has a sidecar, and proves nothing.
        single = {source: min(names) for source, names in by_source.items() if len(names) == 1}
        measured, logged = single.get("Prometheus"), single.get("Loki")
        if len(single) < len(by_source):
            return measured if for_pods else None
        if not (measured and logged):
            return (measured or logged) if for_pods else None
        if measured in self._known["Loki"] or logged in self._known["Prometheus"]:
            return measured if measured == logged else None
        return logged if logged in measured else measured  # without Helm's release prefix
