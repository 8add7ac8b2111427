"""Spoiled messages and directories give only syncline's own errors, within a cap on memory."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")


def outcomes(target, cases):
    child = subprocess.run(
        [sys.executable, "-m", "fuzzing", target, "--cases", str(cases)],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout)


def test_the_decoder_gives_a_message_or_an_error():
    found = outcomes("decoder", 50_000)
    assert min(found["accepted"], found["refused"]) > 5000


def test_a_good_worker_goes_on_while_the_broker_is_fed_spoiled_conversations():
    found = outcomes("broker", 300)
    assert found["commits"] > 300 + 100  # the good worker's, and some of the fuzzer's
    assert min(found[f"refused with {message}"] for message in ("Bye", "Done", "Receipt")) > 0


def test_the_journal_reader_gives_an_error_or_a_state_that_was_once_true():
    found = outcomes("journal", 600)
    for damage in ("damaged file", "senseless record"):
        assert min(found[f"{damage} refused"], found[f"{damage} read"]) > 0
