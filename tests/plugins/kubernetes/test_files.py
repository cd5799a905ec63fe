"""The forms of kubectl's output that --from takes, and input that is damaged."""

import json
import random
import re
import textwrap

import pytest
import yaml

from tests.plugins.kubernetes.objects import FLAGS, crashing, pod, text_in, written

PODS = """\
$ kubectl get pods -n shop
NAME                   READY   STATUS             RESTARTS      AGE
cart-7d9f8b6c4-x2x9q   0/1     CrashLoopBackOff   4 (40s ago)   6m
web-5c8d7f9b6-k4k8z    1/1     Running            0             9d
"""
EVENT = (
    "40s (x9 over 5m)   Warning   BackOff   pod/cart-7d9f8b6c4-x2x9q   "
    "Back-off restarting failed container cart\n"
)
HEADER = "LAST SEEN          TYPE      REASON    OBJECT                     MESSAGE\n"
DESCRIBED = """\
Name:             cart-7d9f8b6c4-x2x9q
Namespace:        shop
Node:             node-1/10.0.0.1
Start Time:       Tue, 10 Mar 2026 11:54:00 +0000
Labels:           app=cart
Status:           Running
Controlled By:  ReplicaSet/cart-7d9f8b6c4
Containers:
  cart:
    Image:          shop/cart:1
    State:          Waiting
      Reason:       CrashLoopBackOff
    Last State:     Terminated
      Reason:       Error
      Exit Code:    1
      Started:      Tue, 10 Mar 2026 11:58:55 +0000
      Finished:     Tue, 10 Mar 2026 11:59:00 +0000
    Ready:          False
    Restart Count:  4
    Environment:
      FLAVOUR:  peppermint
Conditions:
  Type              Status
  Ready             False
Events:             <none>
"""
SPEC = {"env": [{"name": "FLAVOUR", "value": "peppermint"}]}
LIST = {"apiVersion": "v1", "kind": "List", "items": [pod("cart", crashing(), age=6, spec=SPEC)]}
WELL = LIST | {"items": [pod("web")]}
WELL_PODS = re.sub("cart.*\n", "", PODS)
FORMS = {
    "json": json.dumps(LIST, indent=4),
    "yaml": yaml.safe_dump(LIST),
    "describe": DESCRIBED,
    "table": PODS,
    "table with CRLF": PODS.replace("\n", "\r\n"),
    "events": HEADER + EVENT,
    "events after tail": "$ kubectl get events -n shop | tail\n" + EVENT,
    "several pasted": f"{PODS}\n$ kubectl describe pod cart\n{DESCRIBED}",
    "coloured": re.sub(r"(?m)^\S+|CrashLoopBackOff", "\x1b[1;31m\\g<0>\x1b[0m", PODS),
    "indented fence": "1. Pods:\n" + textwrap.indent(f"```\n{PODS}```\n", "   "),
    "table after JSON": f"{json.dumps(WELL, indent=4)}\n{PODS}",
    "JSON after a table": f"{WELL_PODS}[me@box ~]$ kubectl get pods -o json\n{json.dumps(LIST)}\n",
    "table after YAML": f"{yaml.safe_dump(WELL)}{PODS}",
}
FORMS |= {
    f"fenced {form}": f"See:\n\n```sh\nmake deploy\n```\n\n```{form}\n{FORMS[form]}\n```\n"
    "Any ideas?  It worked: yesterday.\n"
    for form in ("json", "yaml", "describe", "table", "events")
}


def saved(folder, text):
    (folder / "output.txt").write_bytes(text.encode())
    return ("--from", folder / "output.txt", *FLAGS)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_shows_the_crash_loop_and_replays_without_values(investigate, tmp_path, form):
    recording = tmp_path / "recording"

    run = investigate("what is wrong?", *saved(tmp_path, FORMS[form]), "--record", recording)
    replay = investigate("what is wrong?", "--from", recording, *FLAGS)

    assert run.cause == replay.cause == ("cart", "crash")
    assert run.report["summary"] == replay.report["summary"]
    assert "peppermint" not in text_in(recording)


def test_json_that_is_cut_off_is_refused_with_the_fix(investigate, tmp_path):
    flags = written(tmp_path, LIST["items"])
    flags[1].write_text(flags[1].read_text()[:-40])

    run = investigate("what is wrong?", *flags)

    assert run.code == 2
    assert "cluster.json" in run.err
    assert "Save it again" in run.err


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (FORMS["json"].replace("8080", '"peppermint"'), "the Pod shop/cart-7d9f8b6c4-x2x9q"),
        (DESCRIBED.replace("Count:  4", "Count:  peppermint"), "the object cart-7d9f8b6c4-x2x9q"),
        (PODS.replace("1/1", "one"), "the row of web-5c8d7f9b6-k4k8z"),
    ],
    ids=["json", "describe", "table"],
)
def test_an_object_of_the_wrong_shape_is_named_without_its_values(
    investigate, tmp_path, text, name
):
    run = investigate("what is wrong?", *saved(tmp_path, text))

    assert run.code == 2
    assert f"{name} has the wrong shape" in " ".join(run.err.split())
    assert "peppermint" not in run.err


def test_the_report_says_what_the_files_leave_out(investigate, tmp_path):
    run = investigate("what is wrong?", *saved(tmp_path, WELL_PODS))

    assert "events, nodes and Services are not in output.txt" in run.gaps


@pytest.mark.parametrize("form", ["json", "yaml", "describe", "table", "events"])
def test_damaged_output_is_never_healthy_and_never_a_crash(investigate, tmp_path, form):
    chance = random.Random(form)
    for _ in range(25):
        words = FORMS[form].split(" ")
        filled = [index for index, word in enumerate(words) if word]
        for index in chance.sample(filled, 2):
            tail = "\n" if words[index].endswith("\n") else ""
            words[index] = chance.choice(["", "null", "[]", "-1", "9" * 30, "{x}", "é/"]) + tail

        run = investigate("what is wrong?", *saved(tmp_path, " ".join(words)))

        assert run.code == 2 or run.report["verdict"] != "healthy"
        assert run.code == 2 or not run.report["degraded"], run.gaps
