"""Finds each Deployment's rollouts, and what each changed in the pod template."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise

from opsagent_kubernetes.model import Event, Json, Rollout
from opsagent_kubernetes.values import amounts, instant

_REVISION = "deployment.kubernetes.io/revision"
_SCALED = re.compile(r"Scaled (up|down) replica set (\S+)")
_FROM_ZERO = re.compile(r"from 0\b|set \S+ to \d+$")  # older versions leave "from 0" out
_Scalings = Mapping[tuple[str, str, str], Sequence[Event]]  # by namespace, name, and up or down
_MAX_ROLLOUTS = 3  # the latest ones of each Deployment
_POD_FIELDS = {
    "nodeSelector": "the node selector",
    "affinity": "the affinity",
    "tolerations": "the tolerations",
    "serviceAccountName": "the service account",
    "volumes": "the volumes",
    "dnsPolicy": "the DNS policy",
    "dnsConfig": "the DNS settings",
}
_CONTAINER_FIELDS = {
    "command": "the command",
    "args": "the arguments",
    "ports": "the ports",
    "envFrom": "the sources of variables",
    "volumeMounts": "the mounts",
    **{f"{kind}Probe": f"the {kind} probe" for kind in ("liveness", "readiness", "startup")},
}


def rollouts_in(replica_sets: Iterable[Json], events: Iterable[Event]) -> Iterator[Rollout]:
    """Yield a rollout for each replica set that followed another."""
    scalings = defaultdict(list)
    for event in events:
        if scaled := _SCALED.match(event.message):
            scalings[event.namespace, scaled[2], scaled[1]].append(event)
    by_owner = defaultdict(list)
    for item in replica_sets:
        meta = item["metadata"]
        revision = str((meta.get("annotations") or {}).get(_REVISION))
        if revision.isdecimal() and _pod_spec(item):
            owner = meta.get("namespace") or "", str(meta["name"]).rpartition("-")[0]
            by_owner[owner].append((int(revision), item))
    for (namespace, name), revisions in by_owner.items():
        revisions.sort(key=lambda revision: revision[0])
        for (_, old), (_, new) in pairwise(revisions[-_MAX_ROLLOUTS - 1 :]):
            if time := _time_of(old, new, scalings):
                rollout = Rollout(workload=name, namespace=namespace, time=time)
                yield _rollout(rollout, _pod_spec(old), _pod_spec(new))


def _time_of(old: Json, new: Json, scalings: _Scalings) -> float | None:
    """Return when `new` took over, or None if nothing says."""
    earlier, created = (instant(item["metadata"].get("creationTimestamp")) for item in (old, new))
    if created and created >= (earlier or 0):
        return created
    # `describe` does not date a replica set, and a rollback uses an old one. Events date both.
    # So those rollouts are seen only until their events expire.
    ups, downs = (
        scalings.get((item["metadata"].get("namespace") or "", item["metadata"]["name"], way), ())
        for item, way in ((new, "up"), (old, "down"))
    )
    starts = (event.last for event in ups if _FROM_ZERO.search(event.message))
    start = max(starts, default=None)
    # If the old one was gone by then, this was only a workload that woke from zero replicas.
    was_running = old["spec"].get("replicas") or any(e.last >= (start or 0) - 60 for e in downs)
    return start if was_running else None


def _pod_spec(item: Json) -> Json:
    return ((item.get("spec") or {}).get("template") or {}).get("spec") or {}


def _rollout(rollout: Rollout, old: Json, new: Json) -> Rollout:
    """Name what differs. Values are left out, because a variable or an argument may be a secret."""
    before, after = (
        {row["name"]: row for row in spec.get("containers") or ()} for spec in (old, new)
    )
    differences = [text for key, text in _POD_FIELDS.items() if old.get(key) != new.get(key)]
    differences += [f"the container {name}" for name in sorted(before.keys() ^ after.keys())]
    versions: dict[str, str] = {}
    for name in (name for name in after if name in before):
        was, now = before[name], after[name]
        if was.get("image") != now.get("image"):
            differences.insert(0, f"the image of {name}, to {now.get('image')}")
            tags = {"previous": _tag(was), "version": _tag(now)}
            versions = versions or (tags if len({*tags.values()}) > 1 else {})
        differences += _container_differences(was, now)
    return rollout.model_copy(update={**versions, "differences": tuple(dict.fromkeys(differences))})


def _container_differences(was: Json, now: Json) -> Iterator[str]:
    yield from (text for key, text in _CONTAINER_FIELDS.items() if was.get(key) != now.get(key))
    old, new = ({row["name"]: row for row in side.get("env") or ()} for side in (was, now))
    names = sorted(old.keys() | new.keys())
    yield from (f"the variable {name}" for name in names if old.get(name) != new.get(name))
    for key in ("requests", "limits"):
        first, second = (amounts((side.get("resources") or {}).get(key)) for side in (was, now))
        changed = (
            name for name in sorted({*first, *second}) if first.get(name) != second.get(name)
        )
        yield from (f"the {name} {key[:-1]}" for name in changed)


def _tag(container: Json) -> str:
    name, _, digest = str(container.get("image")).rpartition("/")[2].partition("@")
    return name.partition(":")[2] or digest[:19] or "latest"
