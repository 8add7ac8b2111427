import csv
import io
import json
import math
import re
import sys
import time

import numpy as np
import pytest
from support.cli_processes import cli, complaint, started, succeeded
from support.joining import eventually, serving
from support.statuses import HOSTILE
from tensorboard.backend.event_processing import data_provider, event_accumulator, plugin_event_multiplexer
from tensorboard.context import RequestContext

import syncline
from syncline.launch.board import Board
from syncline.launch.cli.history import history
from syncline.protocol.history import HistoryRow, HistoryRows

FORMULAS = ['=HYPERLINK("http://x","y")', "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", "＝1", "'=1"]
AWKWARD = [HOSTILE, "a,b", "\n", "\\n", "損失", *FORMULAS]

SCRIPT = """
import os, time, numpy, syncline
model = {"w": numpy.zeros(2)}
with syncline.join(model, every=1, codec="raw") as run:
    for step in range(4):
        model["w"] += 1
        run.step(samples=8, loss=1 / (1 + step))
        if step == 1:
            run.log(val_loss=0.5)
            print("resting", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.02)
run.log(val_loss=0.125)
"""


def scalars(directory):
    reader = event_accumulator.EventAccumulator(str(directory)).Reload()
    return {
        tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }


def served(directory):
    """What TensorBoard's server gives its page."""
    files = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(directory))
    files.Reload()
    provider = data_provider.MultiplexerDataProvider(files, str(directory))
    curves = provider.read_scalars(RequestContext(), experiment_id="", plugin_name="scalars", downsample=1000)
    return {tag: [(each.step, each.value) for each in curve] for tag, curve in curves["."].items()}


def test_a_run_has_its_history_while_it_goes_on_and_afterwards_and_tensorboard_follows_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    board = tmp_path / "board"
    began = time.time()
    with started("run", "-n", 1, "train.py", cwd=tmp_path) as launcher:
        assert "resting" in launcher.stdout.readline()
        with started("history", "--tensorboard", board, "--watch", "--timeout", 2, cwd=tmp_path) as watcher:
            eventually(lambda: board.exists() and "val_loss" in scalars(board))
            live = json.loads(succeeded(cli("history", "--json", cwd=tmp_path)))
            assert "logged   val_loss 0.5" in succeeded(cli("status", cwd=tmp_path))
            (tmp_path / "go").touch()
            assert watcher.communicate(timeout=60)[0].startswith("wrote 5 versions")
        assert (launcher.wait(60), watcher.returncode) == (0, 0)
    assert all(began < row.pop("time") < time.time() for row in live)
    assert live == [
        {"version": 0, "samples": 0, "loss": None, "event": None},
        {"version": 1, "samples": 8, "loss": 1.0, "event": None},
        {"version": 2, "samples": 16, "loss": 0.5, "event": None, "val_loss": 0.5},
    ]
    rows = csv.DictReader(io.StringIO(succeeded(cli("history", "model", "--csv", cwd=tmp_path))))
    assert [(row["version"], row["samples"], row["loss"], row["val_loss"]) for row in rows][2:] == [
        ("2", "16", "0.5", "0.5"),
        ("3", "24", str(1 / 3), ""),
        ("4", "32", "0.25", "0.125"),
    ]
    assert scalars(board) == {
        "samples": [(version, 8 * version) for version in range(5)],
        "loss": [(version, pytest.approx(1 / version)) for version in range(1, 5)],
        "val_loss": [(2, 0.5), (4, 0.125)],
    }
    assert "Name one of these: 'model'" in complaint(cli("history", "modle", cwd=tmp_path), 2)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory = tmp_path_factory.mktemp("store")
    with serving(directory) as hub, hub.join({"w": np.zeros(2)}) as run:
        run.step(samples=1234, loss=0.5)
        run.log(**{name: -number for number, name in enumerate(AWKWARD)}, broken=math.nan)
    return directory


def printed(capsys, **flags):
    history(**flags)
    text = capsys.readouterr().out
    assert text.replace("\n", "").isprintable()
    return text


def test_names_stay_text_and_apart_in_csv(store, capsys):
    heading, _, row = csv.reader(io.StringIO(printed(capsys, directory=store, as_csv=True)))
    assert len(set(heading)) == len(row) == 6 + len(AWKWARD)
    assert not [part for name in heading for part in name.split(";") if re.match(r"\s*[=+\-@＝]", part)]
    assert list(map(float, row[5:-1])) == [-number for number in range(len(AWKWARD))]
    assert {"a,b", "損失", "'+1"} < set(heading)


def test_names_are_exact_in_json_and_what_is_not_finite_is_null(store, capsys):
    row = json.loads(printed(capsys, directory=store, as_json=True), parse_constant=pytest.fail)[1]
    assert list(row)[5:-1] == AWKWARD
    assert row["broken"] is None


def test_names_stay_text_in_the_table(store, capsys):
    heading, _, row = printed(capsys, directory=store).splitlines()
    assert heading.split()[:4] == ["version", "time", "samples", "loss"]
    assert "\\x1b[2J[bold]" in heading
    assert re.match(r" +1  20\d\d-\d\d-\d\d \d\d:\d\d:\d\d +1,234 +0.5 .* nan$", row)


def test_tensorboard_has_a_tag_for_each_name_and_no_point_twice_after_a_second_export(store, tmp_path):
    for _ in range(2):
        history(directory=store, tensorboard=tmp_path / "new" / "board")
    for curves in (scalars(tmp_path / "new/board"), served(tmp_path / "new/board")):
        assert len(curves) == 3 + len(AWKWARD)
        assert all(tag.isprintable() for tag in curves)
        assert (curves["samples"], curves["a,b"]) == ([(0, 0), (1, 1234)], [(1, -1)])


def test_a_row_that_changes_adds_only_its_news_and_no_curve_steps_back(tmp_path):
    def rows(*each):
        made = [HistoryRow(version, 0.0, 1.0, None, "", values, 0) for version, values in each]
        return HistoryRows("model", ["a", "b"], made, 0)

    board = Board(tmp_path)
    board.write(rows((1, {}), (2, {0: 2.0}), (3, {})))
    board.write(rows((1, {0: 9.0, 1: 1.0}), (2, {0: 2.0}), (3, {0: 1e300})))
    curves = served(tmp_path)
    assert (curves["a"], curves["b"]) == ([(2, 2.0), (3, math.inf)], [(1, 1.0)])
    assert curves["loss"] == [(1, 1.0), (2, 1.0), (3, 1.0)]


def test_misuse_and_a_missing_tensorboard_are_explained(store, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for flags, cause in [
        ({"as_csv": True, "as_json": True}, "only one of"),
        ({"watch": True}, "--watch needs --tensorboard"),
        ({"directory": tmp_path / "absent"}, "no directory"),
        ({"directory": tmp_path}, "not a broker's directory"),
        ({"directory": store, "tensorboard": tmp_path / "file"}, "Cannot write .*another directory"),
    ]:
        with pytest.raises(syncline.Error, match=cause):
            history(**flags)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(syncline.Error, match=r"pip install 'syncline\[tensorboard\]'"):
        history(directory=store, tensorboard=tmp_path / "board")
    assert not (tmp_path / "board").exists()
