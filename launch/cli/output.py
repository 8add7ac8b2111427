"""A command's output file or folder, which appears whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...protocol.errors import StorageError, UsageError
from ...runtime.storage.files import flush, flush_directory
from ...runtime.system import replace_file


def check_output(path: Path) -> None:
    """Call this before the slow work, so that a mistyped path costs nothing."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is not a regular file. Give -o the name of a file.")
    _check_parent(path)


def check_folder(path: Path) -> None:
    if os.path.exists(path) and not os.path.isdir(path):
        raise UsageError(f"{path} is not a folder. Remove it, or give -o another name.")
    _check_parent(path)


def _check_parent(path: Path) -> None:
    if not os.path.isdir(path.parent):
        raise UsageError(f"There is no directory {path.parent}. Make it, or give -o another path.")


@contextmanager
def replacing(path: Path, mode: int) -> Iterator[Path]:
    """Yield a file to fill, which then takes the place of `path`, with `mode` less the umask."""
    final = Path(os.path.realpath(path))
    unfinished = _unfinished_beside(final)
    try:
        unfinished.touch(mode, exist_ok=False)
        try:
            permissions = unfinished.stat().st_mode
            yield unfinished
            if unfinished.stat().st_mode != permissions:  # never on exFAT, where chmod can fail
                unfinished.chmod(permissions)  # safetensors puts a private file of its own in its place
            with unfinished.open("rb+") as file:
                flush(file.fileno())
            replace_file(unfinished, final)
        finally:
            unfinished.unlink(missing_ok=True)
        flush_directory(final.parent)
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from None


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, which then becomes `folder`. If that exists, its other files stay.

    Only then can a crash leave some files new and some old, and only during the renames at the end.
    """
    final = Path(os.path.realpath(folder))
    is_new = not final.exists()
    unfinished = _unfinished_beside(final if is_new else final / "file")
    try:
        try:
            unfinished.mkdir()
            yield unfinished
            if is_new:
                unfinished.rename(final)
            else:
                for file in sorted(unfinished.iterdir(), reverse=True):
                    file.replace(final / file.name)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        flush_directory(unfinished.parent)
    except OSError as error:
        raise StorageError(f"Cannot write {folder}: {error.strerror or error}.") from None


def _unfinished_beside(final: Path) -> Path:
    return final.with_name(f".syncline-{secrets.token_hex(8)}.unfinished")
