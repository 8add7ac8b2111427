import os
import re
import signal

import pytest
from support.cli_processes import cli, complaint, started, succeeded
from support.idx_files import NAMES, write_idx
from support.needs import need_fashion_mnist

from syncline.learners import Dataset


def accuracy_in(output):
    return float(re.fullmatch(r"test accuracy (\d\.\d{4})", output.splitlines()[-1])[1])


def saving_in(output):
    return float(re.search(r"raw: ([\d.]+)x fewer", output)[1])


@pytest.mark.timeout(600)
def test_four_workers_reach_the_published_accuracy_with_a_seventh_of_the_bytes():
    output = succeeded(cli("demo", "--data", need_fashion_mnist(), "-n", 4, timeout=550))
    assert "codec q4" in output
    assert accuracy_in(output) >= 0.8833
    assert saving_in(output) >= 7


def test_the_default_data_is_generated_and_raw_moves_what_the_summary_says_it_would(tmp_path):
    (tmp_path / "syncline").mkdir()  # as beside a fresh clone
    result = cli("demo", "-n", 2, "--epochs", 1, "--codec", "raw", cwd=tmp_path)
    output = succeeded(result)
    assert re.match("data +generated", output)
    assert accuracy_in(output) > 0.6
    assert 0.9 <= saving_in(output) <= 1  # headers and pings come on top, and a slow run has more of those
    assert re.search(r"compute +encode +send +wait +merge +apply\nrank 0 .*\nrank 1 .*\nbroker ", output)
    assert re.search(r"waiting +[\d.]+ s", output)
    assert re.search("100% done, loss", result.stderr)
    assert os.listdir(tmp_path) == ["syncline"]


def test_a_truncated_file_is_one_line(tmp_path):
    file = write_idx(tmp_path, Dataset.generate(train=20, test=5)) / NAMES["test_images"]
    file.write_bytes(file.read_bytes()[:1000])
    assert f"{file} is truncated" in complaint(cli("demo", "--data", tmp_path), 2)


def test_ctrl_c_exits_130_and_leaves_no_files(tmp_path):
    data = write_idx(tmp_path / "data", Dataset.generate(train=256, test=5))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with started("demo", "-n", 1, "--data", data, "--epochs", 300, env=environment) as demo:
        assert "% done" in demo.stderr.readline()
        demo.send_signal(signal.SIGINT)
        output, log = demo.communicate(timeout=60)
    assert demo.returncode == 130
    assert "accuracy" not in output and "Traceback" not in log
    assert os.listdir(tmp_path) == ["data"]
