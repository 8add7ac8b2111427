import re
import sys
from pathlib import Path

from support.cli_processes import cli, succeeded
from support.nursery import QUIET

SCRIPT = Path(__file__).parent / "scripts/with_accelerate.py"


def test_two_groups_that_accelerate_launches_and_prepares_count_each_sample_once_and_end_alike(tmp_path):
    # --multi_gpu only chooses the launcher of several processes. The script asks for the CPU.
    flags = ["--multi_gpu", "--num_processes", 2, "--main_process_port", 0]
    launch = [sys.executable, "-m", "accelerate.commands.launch", *flags]

    output = succeeded(cli("run", "-n", 2, *launch, SCRIPT, cwd=tmp_path, env=QUIET))
    endings = dict(re.findall(r"rank (\d): (.*)", output))
    assert sorted(endings) == ["0", "1", "2", "3"]
    (ending,) = set(endings.values())
    wrapper, samples, _, unexplained = ending.split()
    assert (wrapper, samples) == ("DistributedDataParallel", "4096")
    assert float(unexplained) < 0.5
