"""The GPT example: five lines from a plain script, and on its schedule through kills and a stop."""

import re
import subprocess
import sys

import pytest
import resuming

ITERATIONS = 1000


def test_without_its_five_lines_it_is_a_script_for_one_machine(tmp_path):
    plain = resuming.SCRIPT.read_text()
    plain, replaced = re.subn(r"(?m)^( *)\S.*  # was: ", r"\1", plain)
    plain, blocks = re.subn(r"(?m)^with .*  # added$", "if True:", plain)
    plain, added = re.subn(r"(?m)^.*  # added\n", "", plain)
    assert replaced + blocks + added == 5
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.modules['syncline'] = None\n{plain}",
        "--iterations=60",
    ]
    output = subprocess.check_output([*command, "--warm-up=10"], cwd=tmp_path, text=True)
    assert "iteration 49:" in output and float(output.split()[-1]) < 3.2


@pytest.mark.timeout(400)
def test_its_rate_follows_the_schedule_while_workers_are_killed_and_the_run_is_resumed(tmp_path):
    rates, loss = resuming.train(tmp_path, 0, ITERATIONS, is_disturbed=True)
    assert min(rates) > 0
    assert resuming.drift(rates, ITERATIONS) < 2 * resuming.MOST_DRIFT * ITERATIONS
    assert resuming.drift(rates[:500] * 2, ITERATIONS) > 400
    assert loss < 2
