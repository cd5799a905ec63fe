"""Rollouts and their look-alikes, on real servers."""

import numpy as np
import pytest

from opsagent.util.units import DAY, MINUTE
from tests.support.kubernetes import alive, app, healthy, kube_state, onset, target
from tests.support.scenes import PROGRAMS, Scenes
from tests.support.stand_ins import meddling
from tests.support.telemetry import seconds_from

SCENES = Scenes()
OLD, NEW = "7d9f8b6c4", "5c6d7f8b9"
SHOP = {"namespace": "shop", "deployment": "checkout"}


def failing(out, step):
    healthy(out)
    app(out, target("checkout", 7), failing=step(0, 8))
    return onset(out)


def pod(out, n, revision, version, sidecar="1.20.0", name="checkout", built=True, **more):
    labels = target(name, n, revision=revision, **more)
    where = {key: labels[key] for key in ("namespace", "pod")} | more
    for container, image in (
        (name, f"reg:5000/{name}:v{version}"),
        ("istio-proxy", f"p:{sidecar}"),
    ):
        out.gauge(
            "kube_pod_container_info", kube_state(**where, container=container, image=image), 1
        )
    out.gauge("process_start_time_seconds", labels, 1e9 + n)
    if built:
        out.gauge("shop_build_info", labels | {"version": version, "revision": f"c{version}"}, 1)


def replica_set(out, revision, replicas):
    labels = kube_state(namespace="shop", replicaset=f"checkout-{revision}")
    out.gauge("kube_replicaset_spec_replicas", labels, replicas)


def roll(out, start, old, new):
    """Replace four pods, a minute apart."""
    for n in range(4):
        with alive(out, end=start + (n + 1) * MINUTE):
            pod(out, n, OLD, **old)
        with alive(out, start + n * MINUTE):
            pod(out, n, NEW, **new)
    replica_set(out, OLD, np.where(out.times < start + 4 * MINUTE, 4, 0))
    with alive(out, start):
        replica_set(out, NEW, 4)
        created = kube_state(namespace="shop", replicaset=f"checkout-{NEW}")
        out.gauge("kube_replicaset_created", created, start - 5)
    out.gauge("kube_deployment_metadata_generation", kube_state(**SHOP), 7 + (out.times >= start))
    out.gauge("kube_deployment_spec_replicas", kube_state(**SHOP), 4)


@SCENES.add()
def rollout(out, step):
    roll(out, failing(out, step) - 5 * MINUTE, {"version": "1.4.0"}, {"version": "1.5.0"})
    for n in range(8):
        pod(out, n, OLD, "3.0.0", name="cart")


@SCENES.add()
def new_sidecar(out, step):
    versions = {"version": "1.4.0"}, {"version": "1.4.0", "sidecar": "1.21.0"}
    roll(out, failing(out, step) - 5 * MINUTE, *versions)


@SCENES.add()
def rolled_back(out, step):
    at = failing(out, step)
    labels = {"job": "shop/checkout", "instance": "a"}
    bad = (out.times >= at - 2 * MINUTE) & (out.times < at + 15 * MINUTE)
    for version, present in (("1.4.0", ~bad), ("1.5.0", bad)):
        out.gauge(
            "target_info", labels | {"service_version": version}, np.where(present, 1, np.nan)
        )


@SCENES.add()
def generation_only(out, step):
    late = out.times >= failing(out, step) - 3 * MINUTE
    out.gauge("kube_deployment_metadata_generation", kube_state(**SHOP), 7 + late)


@SCENES.add()
def scaled_down(out, step):
    late = out.times >= failing(out, step) - MINUTE
    out.gauge("kube_deployment_metadata_generation", kube_state(**SHOP), 7 + late)
    out.gauge("kube_deployment_spec_replicas", kube_state(**SHOP), np.where(late, 2, 6))


@SCENES.add()
def restarted(out, step):
    at = failing(out, step)
    for n in range(3):
        again = at - 200 + 40 * n
        starts = np.where(out.times >= again, again, 1e9)
        out.gauge("process_start_time_seconds", target("checkout", n), starts)


@SCENES.add()
def look_alikes(out, step):
    at = failing(out, step) - 4 * MINUTE
    before, after = (np.where(side, 1, np.nan) for side in (out.times < at, out.times >= at))
    with alive(out, end=at):  # pod churn
        pod(out, 0, OLD, "1.4.0")
    with alive(out, at):
        pod(out, 1, OLD, "1.4.0")
        pod(out, 0, OLD, "2.0.0", name="web")  # first scraped only now
    gap = np.where(abs(out.times - at + 6 * MINUTE) < 6 * MINUTE, np.nan, 1)
    for version, present in (("3.0.0", gap), ("3.1.0", 1)):  # a standing canary
        out.gauge("shop_build_info", target("cart", 3) | {"version": version}, present)
    wobbling = 1e9 + (out.times // 300) % 2
    out.gauge("process_start_time_seconds", target("cart", 3), wobbling)
    exporter = target("checkout", 2, instance="10.9.9.9:9121")
    out.gauge("process_start_time_seconds", exporter, np.where(out.times >= at, at, 1e9))
    for version, run, present in (("1", "29510000", before), ("2", "29510060", after)):
        out.gauge("redis_exporter_build_info", exporter | {"version": version}, present)
        job = {"namespace": "shop", "pod": f"checkout-{run}-x2x9b", "container": "checkout"}
        out.gauge("kube_pod_container_info", kube_state(**job, image=f"job:{version}"), present)


@SCENES.add()
def released_in_staging(out, step):
    at = onset(out)
    for env in ("prod", "staging"):
        app(out, target("checkout", env=env), failing=step(0, 8 * (env == "prod")))
    pod(out, 0, OLD, "1.4.0", env="prod")
    with alive(out, end=at - MINUTE):
        pod(out, 1, OLD, "1.4.0", env="staging")
    with alive(out, at - MINUTE):
        pod(out, 1, NEW, "1.5.0", env="staging")


def released(out, step, delay):
    late = out.times >= failing(out, step) + delay
    for version, present in (("1.4.0", ~late), ("1.5.0", late)):
        labels = target("checkout", 7) | {"version": version}
        out.gauge("shop_build_info", labels, np.where(present, 1, np.nan))


SCENES.add("harms_at_once", scrape=15)(lambda out, step: released(out, step, 0))
SCENES.add("a_minute_late", scrape=15)(lambda out, step: released(out, step, MINUTE))
SCENES.add("90_s_late", scrape=15)(lambda out, step: released(out, step, 90))


@pytest.fixture(scope="module", params=PROGRAMS)
def server(request, tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), request.param) as url:
        yield url


@pytest.fixture
def ask(investigate, server):
    def run(scene, *flags, url=server):
        return investigate("what broke?", "--prometheus", url, "--at", SCENES.onset(scene), *flags)

    return run


def changes(run):
    return [
        (fact["service"], *(fact["change"][key] for key in ("kind", "previous", "version")))
        for fact in run.report["evidence"]
        if fact["change"]
    ]


@pytest.mark.parametrize(
    ("scene", "expected", "minutes_before"),
    [
        ("rollout", [("release", "1.4.0", "1.5.0")], 5),
        ("new_sidecar", [("configuration", None, None)], 5),
        ("rolled_back", [("release", "1.4.0", "1.5.0"), ("release", "1.5.0", "1.4.0")], 2),
        ("generation_only", [("release", None, None)], 3),
        ("scaled_down", [("scaling", "6", "2")], 1),
        ("restarted", [("restart", None, None)], 200 / 60),
    ],
)
def test_each_change_is_found_once_at_its_start(ask, scene, expected, minutes_before):
    run = ask(scene)

    assert not run.report["degraded"], run.gaps
    assert changes(run) == [("checkout", *change) for change in expected]
    first = next(fact for fact in run.report["evidence"] if fact["change"])
    assert first["id"] == run.report["suspects"][0]["trigger"]
    assert seconds_from(first["onset"], SCENES.onset(scene) - minutes_before * MINUTE) <= 30


@pytest.mark.parametrize(
    ("scene", "length", "blamed"),
    [
        ("harms_at_once", 30 * MINUTE, True),
        ("a_minute_late", 30 * MINUTE, False),
        ("harms_at_once", DAY, True),
        ("90_s_late", DAY, False),  # a day's metrics are dated to the minute
    ],
)
def test_cause_is_told_from_cure(investigate, server, scene, blamed, length):
    end = SCENES.onset(scene) + 20 * MINUTE + 17
    window = ("--start", int(end - length), "--end", int(end))

    run = investigate("what broke?", "--prometheus", server, *window)

    assert changes(run) == [("checkout", "release", "1.4.0", "1.5.0")]
    assert bool(run.report["suspects"][0]["trigger"]) is blamed


def test_look_alikes_are_no_change(ask):
    run = ask("look_alikes")

    assert (changes(run), run.cause, run.report["degraded"]) == ([], ("checkout", "errors"), False)
    assert run.report["ruled_out"][0]["text"].startswith("A release of checkout: no release seen")


def test_a_namesakes_release_is_not_blamed_and_a_label_leaves_it_out(ask):
    run = ask("released_in_staging")

    assert (len(changes(run)), run.report["suspects"][0]["trigger"]) == (1, None)
    assert changes(ask("released_in_staging", "--label", "env=prod")) == []


def test_only_what_changed_comes_back(ask, server):
    answers = []

    def note(request, body):
        if "opsagent_workload" in request.path and "%40" in request.path:
            answers.append(body["data"]["result"])

    with meddling(server, note) as url:
        ask("rollout", url=url)

    over_time = [rows for rows in answers if any(len(row["values"]) > 1 for row in rows)]
    assert max(map(len, over_time)) == 3  # two images and a sidecar's, for 16 pods
    assert "cart" not in str(answers)


def test_a_recording_replays_the_trigger(ask, investigate, tmp_path):
    live = ask("rollout", "--record", tmp_path / "kept")

    replayed = investigate("what broke?", "--from", tmp_path / "kept")

    assert changes(replayed) == changes(live) != []
    assert replayed.report["actions"] == live.report["actions"]
