"""A fault in a randomly generated, unknown format is never called healthy."""

import json
import random

import numpy as np
import pytest

from opsagent.util.units import rfc3339
from tests.support import servers
from tests.support.scenes import Scenes
from tests.support.telemetry import ONSET, Telemetry

pytestmark = pytest.mark.slow


SEEDS = range(12)
SCENES = Scenes()
FAILURES = (
    "connection refused by {word}",
    "could not save {word} {n}",
    "{word} timed out after {n} tries",
    "failed to load {word} {n}",
    "{word} {n} is on fire",  # no word of failure at all
)
LAYOUTS = (
    lambda level, text: f"{level} {text}",
    lambda level, text: f"[{level}] {text}",
    lambda level, text: f'lvl={level} msg="{text}"',
    lambda level, text: json.dumps({"sev": level, "text": text}),
)


def word(chance):
    return "".join(chance.choice("bdgkmnpvz") + chance.choice("aeiou") for _ in range(3))


def spelling(chance):
    return chance.choice([str.upper, str.lower, str.title])(word(chance))


def invented_logs(telemetry, seed, faulty=True):
    chance = random.Random(seed)
    layout, calm, grave = chance.choice(LAYOUTS), spelling(chance), spelling(chance)
    for service in ("billing", "mail"):
        telemetry.log(service, layout(calm, f"sent {word(chance)} {{n}}"), 20)
    text = chance.choice(FAILURES).replace("{word}", word(chance))
    if faulty:
        telemetry.log("billing", layout(grave, text), chance.choice([5, 30, 180]), since=0)
    return telemetry


@pytest.mark.parametrize("seed", SEEDS)
def test_an_invented_level_in_a_file(ask, telemetry, seed):
    invented_logs(telemetry.service("billing").service("mail"), seed)

    report = ask().report

    assert report["verdict"] != "healthy"
    assert report["evidence"][0]["service"] == "billing"


@pytest.mark.parametrize("seed", SEEDS)
def test_an_invented_level_on_loki(investigate, loki, tmp_path, seed):
    telemetry = Telemetry(tmp_path, ONSET - (400 + 10 * seed) * 86400)
    servers.push(loki, invented_logs(telemetry, seed).lines)

    report = investigate("what broke?", "--loki", loki, "--at", rfc3339(telemetry.onset)).report

    assert report["verdict"] != "healthy"
    assert report["evidence"][0]["service"] == "billing"


@pytest.mark.parametrize("seed", SEEDS)
def test_an_invented_metric_in_a_table(ask, telemetry, seed):
    chance = random.Random(seed)
    usual = 10 ** chance.uniform(-2, 6)
    faulty = usual * chance.choice([0, 0.1, 5, 50])
    telemetry.service("billing").metric("billing", f"{word(chance)}_{word(chance)}", usual, faulty)

    assert ask().report["verdict"] != "healthy"


@pytest.mark.parametrize("seed", SEEDS[:4])
def test_the_same_forms_with_no_fault_are_healthy(ask, telemetry, seed):
    invented_logs(telemetry.service("billing").service("mail"), seed, faulty=False)
    telemetry.metric("billing", word(random.Random(seed)), 7)

    assert ask().report["verdict"] == "healthy"


def invented_series(seed, faulty=True):
    """Return unknown metrics beside a normal latency, so that the service counts as seen."""
    chance = random.Random(seed)
    job = {"job": "billing", "instance": "billing:80"}
    prefix = f"{word(chance)}_{word(chance)}"
    good, bad = spelling(chance), spelling(chance)

    def write(out, step):
        failing = step(0, 20) if faulty else np.zeros(len(out.times))
        out.requests("http_request_duration_seconds", job, 40, 0.1, buckets=False)
        if seed % 4 == 3:
            out.gauge(prefix, job, 3 + 10 * failing)
            return
        name, label = [
            ("grpc_server_handled_total", "grpc_code"),  # a known metric, with invented values
            (f"{prefix}_total", chance.choice(["status", "result", f"{word(chance)}_code"])),
            (f"{prefix}_server_requests_total", word(chance)),  # an invented label too
        ][seed % 4]
        out.counter(name, job | {label: "OK" if label == "grpc_code" else good}, 40 - failing)
        out.counter(name, job | {label: bad}, failing)

    return write


for number in SEEDS:
    SCENES.add(f"faulty {number}")(invented_series(number))
CALM = (0, 1, 3)  # the other form stays unread, with a fault or without
for number in CALM:
    SCENES.add(f"calm {number}")(invented_series(number, faulty=False))


@pytest.fixture(scope="module")
def verdict_of(tmp_path_factory):
    with SCENES.served(tmp_path_factory.mktemp("metrics"), "prometheus") as url:

        def verdict(investigate, scene):
            run = investigate("what broke?", "--prometheus", url, "--at", SCENES.onset(scene))
            return run.report["verdict"]

        yield verdict


@pytest.mark.parametrize("seed", SEEDS)
def test_an_invented_metric_or_status_on_prometheus(investigate, verdict_of, seed):
    assert verdict_of(investigate, f"faulty {seed}") != "healthy"


@pytest.mark.parametrize("seed", CALM)
def test_the_same_series_with_no_fault_are_healthy(investigate, verdict_of, seed):
    assert verdict_of(investigate, f"calm {seed}") == "healthy"


def test_a_file_that_was_skipped_withholds_the_all_clear(ask, telemetry):
    telemetry.service("billing").flags()
    (telemetry.folder / "billing.log").write_text("no time here, and all is on fire\n" * 50)

    report = ask().report

    assert report["verdict"] == "inconclusive"
    assert "billing.log" in report["summary"]
