"""A command's output file, which appears whole or not at all."""

import os
import secrets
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
    if not os.path.isdir(path.parent):
        raise UsageError(f"There is no directory {path.parent}. Make it, or give -o another path.")


@contextmanager
def replacing(path: Path, mode: int) -> Iterator[Path]:
    """Yield a file to fill, which then takes the place of `path`, with `mode` less the umask."""
    final = Path(os.path.realpath(path))
    unfinished = final.with_name(f".syncline-{secrets.token_hex(8)}.unfinished")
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
