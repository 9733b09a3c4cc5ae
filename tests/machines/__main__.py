"""Exits with 0 if the guide holds, 1 if it does not, and 77 if its networks cannot be made here."""

import argparse
import os
import signal
import sys
import time

from tests.machines.guide import ROOT, Guide
from tests.machines.journeys import JOURNEYS
from tests.machines.network import Network, objection
from tests.machines.reader import Reader

CANNOT_RUN = 77


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.machines", description=__doc__)
    parser.add_argument("--only", choices=JOURNEYS, help="follow the guide on this one network")
    only = parser.parse_args().only
    os.environ["PATH"] += f"{os.pathsep}/usr/sbin{os.pathsep}/sbin"
    if reason := objection():
        print(f"the guide cannot be checked here: {reason}", file=sys.stderr)
        sys.exit(CANNOT_RUN)
    for number in (signal.SIGINT, signal.SIGTERM):  # an ignored SIGINT would pass to ssh, which then takes no Ctrl-C
        signal.signal(number, signal.default_int_handler)
    guide, started_at = Guide(), time.monotonic()
    source = "".join(path.read_text() for path in (ROOT / "swarm").rglob("*.py"))
    unknown = [message for message in guide.messages() if message not in source]
    assert guide.messages() and not unknown, f"the guide lists messages that swarm does not have: {unknown}"
    for name in [only] if only else JOURNEYS:
        with Network() as network:
            JOURNEYS[name](network, Reader(guide, network))
    assert only or not guide.left(), f"nothing ran these commands of the guide: {guide.left()}"
    print(f"the guide holds ({time.monotonic() - started_at:.0f} s)")


main()
