"""PYTHONPATH=tests python -m simulation [--seeds 10000] [--first 0] [--lost-disks | --rollbacks] [--trace]"""

import argparse
import logging
import sys
import time
import traceback
from collections import Counter

from syncline.protocol.messages import Ping, Report

from . import rollbacks, run

_SEEDS_FOR_EVERY_FAULT = 200


def show(clock, pipe, message):
    if not isinstance(message, Ping | Report):
        connection = pipe.connection
        client, server = connection.names
        arrow = "->" if pipe is connection.up else "<-"
        print(f"{clock.now:8.3f} {client} {arrow} {server} #{connection.number} {message!r:.300}")


def with_lost_disks(seed, *trace):
    focus = {"lost disks": True, "sampler": run.has_sampler(seed), "large": run.is_large(seed)}
    return run.simulate(seed, *trace, focus=focus)


def main():
    parser = argparse.ArgumentParser(description="Run the broker and worker cores under seeded faults.")
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--lost-disks", action="store_true", help="in every seed, and not in a third")
    parser.add_argument("--rollbacks", action="store_true", help="the runs that are rolled back")
    parser.add_argument("--trace", action="store_true", help="print every message and fault")
    arguments = parser.parse_args()
    logging.basicConfig(level="WARNING" if arguments.trace else "ERROR", stream=sys.stdout)
    fired, failed, started = Counter(), [], time.process_time()
    expected = rollbacks.EXPECTED if arguments.rollbacks else run.EXPECTED
    simulate = with_lost_disks if arguments.lost_disks else run.simulate
    simulate = rollbacks.simulate if arguments.rollbacks else simulate
    for seed in range(arguments.first, arguments.first + arguments.seeds):
        try:
            fired += (simulate(seed, show) if arguments.trace else simulate(seed))[0]
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
            if arguments.trace:
                traceback.print_exc(file=sys.stdout)
    print(", ".join(f"{kind} {fired[kind]}" for kind in expected))
    missed = [kind for kind in expected if not fired[kind] and arguments.seeds >= _SEEDS_FOR_EVERY_FAULT]
    missed = [kind for kind in missed if not (arguments.lost_disks and kind in ("shards 1", "spill"))]
    if missed:
        print("never happened:", ", ".join(missed))
    print(f"{arguments.seeds} seeds, {len(failed)} failed, {time.process_time() - started:.0f} s of CPU")
    return 1 if failed or missed else 0


sys.exit(main())
