"""PYTHONPATH=tests python -m fuzzing decoder|broker|journal [--cases N] [--seed N]"""

import argparse
import json
import logging
import os
import resource
import tempfile
from pathlib import Path
from random import Random

MEMORY_BYTES = 512 << 20


def main():
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each of its threads would reserve a part of the cap
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    from .targets import TARGETS

    parser = argparse.ArgumentParser(description="Feed syncline spoiled input, under a memory cap.")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="syncline-fuzzing-") as scratch:
        outcomes = TARGETS[arguments.target](Random(arguments.seed), arguments.cases, Path(scratch))
    print(json.dumps(outcomes, sort_keys=True))


main()
