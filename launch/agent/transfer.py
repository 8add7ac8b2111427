"""Directories as a stream of pieces, for copying them to and from a host."""

import os
import secrets
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...protocol.errors import UsageError
from ...runtime.storage.files import flush, flush_directory
from ..terminal import show_bytes
from .messages import FilePiece

BATCH_BYTES = 2 << 20
MAX_COPY_BYTES = 1_000_000_000
_NEVER_COPIED = {".git", ".syncline", "__pycache__"}
# Hosts that share a file system may receive the same file at once.
_PARTIAL = f".{secrets.token_hex(4)}.part"


def working_files(root: Path) -> list[Path]:
    """What --copy sends: no virtual environment, no run directory, and nothing that git ignores."""
    ignored = _ignored_by_git(root)
    files = []
    total = 0
    for parent, folders, names in os.walk(root):
        folders[:] = [name for name in folders if _is_worth_copying(Path(parent, name), ignored)]
        for path in (Path(parent, name) for name in names):
            if path.is_file() and path not in ignored and path.name not in _NEVER_COPIED:
                files.append(path)
                total += path.stat().st_size
                if total > MAX_COPY_BYTES:
                    raise UsageError(
                        f"{root} holds over {show_bytes(MAX_COPY_BYTES)}, too much for --copy. "
                        "Put the data on the hosts yourself, and list it in .gitignore or move it out."
                    )
    return files


def _is_worth_copying(folder: Path, ignored: set[Path]) -> bool:
    marked = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta", "run.lock"))
    return not marked and folder.name not in _NEVER_COPIED and folder not in ignored


def _ignored_by_git(root: Path) -> set[Path]:
    command = ["git", "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"]
    try:
        listing = subprocess.run(command, cwd=root, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):  # not a repository
        return set()
    return {root / os.fsdecode(name) for name in listing.split(b"\0") if name}


def all_files(root: Path) -> list[Path]:
    return sorted(path for path in root.rglob("*") if path.is_file())


def read_pieces(root: Path, files: Iterable[Path]) -> Iterator[list[FilePiece]]:
    batch: list[FilePiece] = []
    room = BATCH_BYTES
    for path in files:
        name = os.fsencode(path.relative_to(root))
        mode = path.stat().st_mode & 0o777
        with path.open("rb") as file:
            last = False
            while not last:
                offset = file.tell()
                data = file.read(room)
                last = len(data) < room
                batch.append(FilePiece(name, offset, data, mode, last))
                room -= len(data) + len(name) + 64
                if room <= 0:
                    yield batch
                    batch = []
                    room = BATCH_BYTES
    if batch:
        yield batch


def write_pieces(root: Path, pieces: list[FilePiece], durable: bool) -> None:
    """A file appears only once it is whole."""
    root.mkdir(0o700, parents=True, exist_ok=True)
    for piece in pieces:
        name = Path(os.fsdecode(piece.path))
        if name.is_absolute() or ".." in name.parts:
            raise UsageError(f"{name} lies outside {root}.")
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(_PARTIAL)
        with partial.open("ab" if piece.offset else "wb") as file:
            file.write(piece.data)
            if piece.last and durable:
                file.flush()
                flush(file.fileno())
        if piece.last:
            partial.chmod(piece.mode)
            partial.replace(path)
            if durable:
                for folder in path.parents[: len(name.parts) + 3]:  # and the folders made for it
                    flush_directory(folder)
