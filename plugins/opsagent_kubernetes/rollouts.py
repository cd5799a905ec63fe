"""Finds each Deployment's rollouts, and what each changed in the pod template."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from opsagent_kubernetes.model import Json, Rollout
from opsagent_kubernetes.values import amounts, instant

_REVISION = "deployment.kubernetes.io/revision"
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


def rollouts_in(replica_sets: Iterable[Json]) -> Iterator[Rollout]:
    """Yield a rollout for each replica set that followed another. A rollback creates none."""
    by_owner = defaultdict(list)
    for item in replica_sets:
        meta = item["metadata"]
        revision = str((meta.get("annotations") or {}).get(_REVISION))
        created = instant(meta.get("creationTimestamp"))
        if revision.isdecimal() and created and (spec := _pod_spec(item)):
            owner = meta.get("namespace") or "", str(meta["name"]).rpartition("-")[0]
            by_owner[owner].append((int(revision), created, spec))
    for (namespace, name), revisions in by_owner.items():
        revisions.sort(key=lambda revision: revision[0])
        for (_, earlier, old), (_, created, new) in pairwise(revisions[-_MAX_ROLLOUTS - 1 :]):
            if created >= earlier:
                yield _rollout(Rollout(workload=name, namespace=namespace, time=created), old, new)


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
