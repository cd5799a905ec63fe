"""Runs the laboratory by hand: python -m tests.laboratory"""

import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.laboratory.rig import FAULTS, laboratory
from tests.support import servers

MENU = f"Type a fault ({', '.join(FAULTS)}), or mend. Ctrl-D stops everything."


def main():
    if not servers.find("prometheus"):
        sys.exit("prometheus is not installed. Run scripts/install-test-tools.")
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder, loki = Path(stack.enter_context(TemporaryDirectory(prefix="laboratory-"))), None
        if servers.find("loki"):
            (folder / "loki").mkdir()
            loki = stack.enter_context(servers.loki(folder / "loki"))
        lab = stack.enter_context(laboratory(folder, loki=loki))
        sources = f"--prometheus {lab.prometheus}" + (f" --loki {loki}" if loki else "")
        print(f"The shop is at http://127.0.0.1:{lab.ports['storefront']}/checkout/1")
        print(f"Its logs are in {folder}. Give it a minute for a baseline, then ask:")
        print(f'  opsagent investigate "what is wrong?" --since 1m {sources}')
        print(MENU, flush=True)
        for word in map(str.strip, sys.stdin):
            if word in FAULTS:
                lab.inject(word)
            elif word == "mend":
                lab.mend()
            print("Done." if word in (*FAULTS, "mend") else MENU, flush=True)


main()
