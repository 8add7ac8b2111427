"""Output cut into lines, and directories cut into pieces."""

import itertools
import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from syncline.launch.agent import transfer
from syncline.launch.agent.children import MAX_LINE_BYTES, Lines
from syncline.launch.agent.messages import FilePiece
from syncline.protocol.errors import UsageError


@given(st.lists(st.sampled_from([b"a", b"\xff", b"\n", b"\r\n", b"\rb"])), st.integers(1, 5))
def test_lines_do_not_depend_on_how_the_pipe_cuts_them(parts, size):
    data, whole, cut = b"".join(parts), Lines(0), Lines(0)
    lines = [line for start in range(0, len(data), size) for line in cut.feed(data[start : start + size], 0)]
    assert lines + cut.finish(0) == whole.feed(data, 0) + whole.finish(0)


def test_a_progress_bar_is_shown_now_and_then_and_at_its_end():
    lines = Lines(now=0)
    shown = [line for second in range(12) for line in lines.feed(b"\r%d%%" % second, now=second)]
    assert shown + lines.feed(b"\r100%\n", now=12) == [b"4%", b"9%", b"100%"]


def test_output_without_a_newline_does_not_pile_up():
    assert Lines(now=0).feed(b"x" * (MAX_LINE_BYTES + 1), now=0) == [b"x" * (MAX_LINE_BYTES + 1)]


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def test_a_copy_leaves_out_environments_runs_and_what_git_ignores(tmp_path):
    wanted = {"train.py", "lib/model.py", ".gitignore"}
    make(tmp_path, *wanted, "env/pyvenv.cfg", "old/run.lock", "old/key", ".syncline/a/key", "data/big")
    (tmp_path / ".gitignore").write_text("data/\n")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    assert set(transfer.WorkingFiles(tmp_path).files) == {tmp_path / name for name in wanted}


def test_a_directory_too_large_to_copy_is_refused(tmp_path):
    make(tmp_path, "data")
    os.truncate(tmp_path / "data", transfer.MAX_COPY_BYTES + 1)
    with pytest.raises(UsageError, match="too much for --copy"):
        transfer.WorkingFiles(tmp_path)


@pytest.mark.parametrize("size", [0, 1, transfer.BATCH_BYTES, 2 * transfer.BATCH_BYTES + 1])
def test_files_arrive_whole_with_their_names_and_modes(tmp_path, size):
    source, copy = tmp_path / "source", tmp_path / "copy"
    make(source, "a b/$c'", "z")
    (source / "a b/$c'").write_bytes(os.urandom(size))
    (source / "z").chmod(0o750)
    for pieces in transfer.read_pieces(source, transfer.all_files(source)):
        transfer.write_pieces(copy, pieces, durable=False)

    def contents(root):
        return {f.relative_to(root): (f.read_bytes(), f.stat().st_mode) for f in transfer.all_files(root)}

    assert contents(copy) == contents(source)


def test_a_piece_cannot_be_written_outside_its_directory(tmp_path):
    for name in ("../escaped", f"{tmp_path}/escaped"):
        with pytest.raises(UsageError, match="lies outside"):
            transfer.write_pieces(tmp_path / "copy", [FilePiece(name.encode(), 0, b"", 0o600, True)], False)
    assert not (tmp_path / "escaped").exists()


def copied(root):
    working = transfer.WorkingFiles(root)
    return {str(path.relative_to(root)) for path in working.files}, "".join(working.notes)


def test_a_link_is_copied_as_what_it_leads_to(tmp_path):
    make(tmp_path, "job/lib/a.py", "common/b.py", "common/cache/big", "third/c.py", "env/pyvenv.cfg")
    (tmp_path / "common/.gitignore").write_text("cache\n.gitignore\n")
    subprocess.run(["git", "init", "-q", tmp_path / "common"], check=True)
    links = {"job/same": "lib", "job/common": "../common", "job/env": "../env", "job/c.py": "../third/c.py"}
    for link, target in (links | {"common/third": "../third"}).items():
        (tmp_path / link).symlink_to(target)
    assert copied(tmp_path / "job") == (
        {"lib/a.py", "same/a.py", "common/b.py", "common/third/c.py", "c.py"},
        "",
    )


@pytest.mark.parametrize(
    ("target", "why"),
    [
        ("nothing", "a broken link"),
        ("odd\nname", "a broken link"),
        (".", "a link to a folder that holds it"),
        ("..", "a link to a folder that holds it"),
        ("/", "a link to a folder that holds it"),
        ("../pipe", "not a regular file"),
        (os.devnull, "not a regular file"),
        ("../data", "it would bring the copy over 1 GB"),
    ],
)
def test_what_cannot_be_copied_is_named_and_the_rest_is_sent(tmp_path, target, why):
    make(tmp_path, "job/train.py", "data/a small one", "data/big", "lib/z.py")
    os.truncate(tmp_path / "data/big", transfer.MAX_COPY_BYTES)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "job/odd\nname").symlink_to(target)
    (tmp_path / "job/then").symlink_to("../lib")
    assert copied(tmp_path / "job") == ({"train.py", "then/z.py"}, f"--copy leaves out 'odd\\nname' ({why}).")


def test_folders_that_all_link_to_one_another_are_not_followed_for_ever(tmp_path):
    make(tmp_path, "job/train.py", *(f"web/{index}/file" for index in range(12)))
    for source, target in itertools.permutations(range(12), 2):
        (tmp_path / f"web/{source}/{target}").symlink_to(f"../{target}")
    (tmp_path / "job/web").symlink_to("../web")
    files, note = copied(tmp_path / "job")
    assert files == {"train.py"}
    assert note.startswith("--copy leaves out 'web' (")
