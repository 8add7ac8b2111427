"""`--keep`, `export --version` and `rollback`, as a user runs them."""

import json
import re

import pytest
from ssh_hosts import HOME
from support.cli_processes import cli, complaint, succeeded
from support.launching import COUNT, SHARDED, counted, exported, launched, running
from support.machines import counting_machines, on


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "count.py").write_text(COUNT)


def test_a_live_run_goes_back_and_its_workers_follow(tmp_path):
    with running("-n", 2, "--shards", 2, "--keep", 1000, "--keep-every", 5, "count.py", 1e9, SHARDED) as run:
        run.expect(r"has version 11\n", 2)
        assert json.loads(succeeded(cli("status", "--json")))["states"][0]["kept"][:3] == [0, 5, 10]
        assert exported("--version", 5) == 10
        assert "Version 7 of state 'model' was not kept. Kept: " in complaint(
            cli("rollback", "model", "--to", 7), 2
        )
        said = succeeded(cli("rollback", "model", "--to", 5))
        version = int(re.fullmatch(r"version (\d+) of 'model' is version 5 again, at 10 samples\n", said)[1])
        run.expect("was rolled back to version 5", 2)
        (tmp_path / "enough").touch()
        output = run.finish()
    last = max(map(int, re.findall(r"has version (\d+)", output)))
    assert 10 <= exported() <= 10 + 2 * (last - version)


def test_a_stopped_run_goes_back_with_its_shards_on_other_hosts(tmp_path):
    with counting_machines(tmp_path, "desk", "one", "two") as hosts:
        desk = hosts["desk"]
        flags = ["--dir", "run", "--hosts", "one,two", "--broker-host", "one", "--shards", 2]

        def run(*more):
            with launched(desk.command(["syncline", "run", *map(str, [*flags, *more])], HOME)) as launch:
                return launch.finish()

        def export(*more):
            succeeded(on(desk, "syncline", "export", "model", "-o", "model", *more))
            return counted(desk.home / "model")

        run("--keep", 2, "--keep-every", 4, "count.py", 20, SHARDED)
        assert export("--version", "4") == 8
        assert "version 4 again, at 8 samples" in succeeded(
            on(desk, "syncline", "rollback", "model", "--to", "4")
        )
        assert export() == 8
        output = run("count.py", 12, SHARDED)
        assert "starts at 8" in output and "Moving" not in output


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["broker", "--keep", 3], "Add --dir, or leave out --keep"),
        (["run", "--no-durable", "--keep-every", 3, "count.py"], "Leave out --keep-every or --no-durable"),
        (["rollback", "model", "--to", 3], "No run was started from here"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(command, said):
    assert said in complaint(cli(*command), 2)
