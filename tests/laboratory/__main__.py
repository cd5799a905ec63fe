"""Runs the laboratory by hand: python -m tests.laboratory [shop|stack]"""

import argparse
import os
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.laboratory import rig as shop_rig
from tests.laboratory.stack import rig as stack_rig
from tests.laboratory.stack.faults import UnavailableError
from tests.support import servers


def start_shop(cleanup, folder, loki):
    lab = cleanup.enter_context(shop_rig.laboratory(folder, loki=loki))
    print(f"The shop is at http://127.0.0.1:{lab.ports['storefront']}/checkout/1")
    return lab, folder


def start_stack(cleanup, folder, loki):
    volume = os.environ.get("LABORATORY_VOLUME")
    lab = cleanup.enter_context(stack_rig.stack(folder, loki=loki, volume=volume))
    lab.await_scrapes()
    print(f"nginx is at http://127.0.0.1:{lab.ports['nginx']}/checkout/1")
    print(f"Postgres is on port {lab.ports['postgresql']}, and Redis on {lab.ports['redis']}.")
    return lab, lab.log_folder


SYSTEMS = {
    "shop": (start_shop, shop_rig.FAULTS, ["prometheus"]),
    "stack": (start_stack, stack_rig.FAULTS, stack_rig.PROGRAMS),
}


def obey(lab, faults):
    menu = f"Type a fault ({', '.join(faults)}), or mend. Ctrl-D stops everything."
    print(menu, flush=True)
    for word in map(str.strip, sys.stdin):
        answer = "Done."
        if word == "mend":
            lab.mend()
        elif word not in faults:
            answer = menu
        else:
            try:
                if fact := lab.inject(word):
                    answer = f"Done. A good report says: {fact}"
            except UnavailableError as error:
                answer = str(error)
        print(answer, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.laboratory")
    parser.add_argument("system", nargs="?", default="shop", choices=SYSTEMS)
    start, faults, programs = SYSTEMS[parser.parse_args().system]
    if missing := [program for program in programs if not servers.find(program)]:
        sys.exit(f"Not installed: {', '.join(missing)}. See docs/development.md.")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as cleanup:
        folder, loki = Path(cleanup.enter_context(TemporaryDirectory(prefix="laboratory-"))), None
        if servers.find("loki"):
            (folder / "loki").mkdir()
            loki = cleanup.enter_context(servers.loki(folder / "loki"))
        lab, log_folder = start(cleanup, folder, loki)
        sources = f"--prometheus {lab.prometheus}" + (f" --loki {loki}" if loki else "")
        print(f"The logs are in {log_folder}. Give it a minute for a baseline, then ask:")
        print(f'  opsagent investigate "what is wrong?" --since 1m {sources}')
        obey(lab, faults)


main()
