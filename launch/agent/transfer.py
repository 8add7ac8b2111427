"""Directories as a stream of pieces, for copying them to and from a host."""

import os
import secrets
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...protocol.errors import UsageError
from ...runtime.storage.files import flush, flush_directory
from ..terminal import show_bytes
from .messages import FilePiece

BATCH_BYTES = 2 << 20
MAX_COPY_BYTES = 1_000_000_000
_NEVER_COPIED = {".git", ".syncline", "__pycache__"}
_MARKS_OF_NO_COPY = ("pyvenv.cfg", "conda-meta", "run.lock")
_MOST_NAMED = 10
_LINK_BYTES = 1_000_000  # what following a link counts as: folders that link to one another multiply
# Hosts that share a file system may receive the same file at once.
_PARTIAL = f".{secrets.token_hex(4)}.part"


class WorkingFiles:
    """What --copy sends: no virtual environment, no run directory, and nothing that git ignores.

    A link is sent as what it leads to, which a host may not have. Whatever else is left out is in `notes`.
    """

    def __init__(self, root: Path) -> None:
        self.files: list[Path] = []
        self._left_out: list[tuple[Path, str]] = []
        self._room = MAX_COPY_BYTES
        ignored = _ignored_by_git(root)
        links: list[Path] = []
        self._add_folder(root, ignored, links)
        if self._room < 0:
            raise UsageError(
                f"{root} holds over {show_bytes(MAX_COPY_BYTES)}, too much for --copy. "
                "Put the data on the hosts yourself, and list it in .gitignore or move it out."
            )
        for link in links:
            self._add_if_it_fits(link)
        named = [f"{str(path.relative_to(root))!r} ({why})" for path, why in self._left_out[:_MOST_NAMED]]
        if len(self._left_out) > _MOST_NAMED:
            named.append(f"and {len(self._left_out) - _MOST_NAMED} more")
        self.notes = [f"--copy leaves out {', '.join(named)}."] if named else []

    def _add_if_it_fits(self, link: Path) -> None:
        """A link to a large folder is usually one to the data set, which is no reason to refuse the run."""
        files = len(self.files)
        left_out = len(self._left_out)
        room = self._room
        links = [link]
        while links and self._room >= 0:
            folder = links.pop()
            target = folder.resolve()
            self._room -= _LINK_BYTES
            if any(above.resolve().is_relative_to(target) for above in folder.parents):
                self._left_out.append((folder, "a link to a folder that holds it"))
            else:
                # git does not look through a link, which may lead into another repository.
                self._add_folder(folder, _ignored_by_git(folder), links)
        if self._room < 0:
            del self.files[files:]
            self._left_out[left_out:] = [(link, f"it would bring the copy over {show_bytes(MAX_COPY_BYTES)}")]
            self._room = room

    def _add_folder(self, folder: Path, ignored: set[Path], links: list[Path]) -> None:
        """Links to folders are only put in `links`."""
        try:
            paths = sorted(folder.iterdir())
        except OSError as error:
            self._left_out.append((folder, str(error.strerror)))
            return
        for path in paths:
            if self._room < 0 or path in ignored or path.name in _NEVER_COPIED:
                continue
            if os.path.isfile(path):
                self.files.append(path)
                self._room -= path.stat().st_size
            elif not os.path.isdir(path):
                self._left_out.append(
                    (path, "not a regular file" if os.path.exists(path) else "a broken link")
                )
            elif any(os.path.exists(path / mark) for mark in _MARKS_OF_NO_COPY):
                continue
            elif path.is_symlink():
                links.append(path)
            else:
                self._add_folder(path, ignored, links)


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
            with suppress(PermissionError):  # on exFAT, files belong to whoever mounted it
                partial.chmod(piece.mode)
            partial.replace(path)
            if durable:
                for folder in path.parents[: len(name.parts) + 3]:  # and the folders made for it
                    flush_directory(folder)
