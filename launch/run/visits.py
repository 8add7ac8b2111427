"""Reading from hosts that may be gone: their stores, and their workers' copies."""

import asyncio
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from ...protocol.errors import Error, StorageError, UsageError
from ...runtime.storage.files import explained
from ..agent import messages
from ..agent.transfer import write_pieces
from ..hosts.hostfile import HostEntry
from ..hosts.plan import Plan
from ..hosts.remote import Remote, disconnect
from .directory import Record, RunDirectory, StorePath


class Visits:
    """Owns a connection to each host that it is asked for. One that fails is not waited for a second time."""

    def __init__(self, ssh_config: str | None, connected: Iterable[Remote] = ()) -> None:
        self._ssh_config = ssh_config
        self._borrowed = {remote.name: remote for remote in connected}
        self._own: dict[str, tuple[Remote, asyncio.Task[None]]] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for _remote, connecting in self._own.values():
            connecting.cancel()
        await asyncio.gather(*(connecting for _, connecting in self._own.values()), return_exceptions=True)
        await disconnect(remote for remote, _ in self._own.values())

    async def remote(self, host: HostEntry) -> Remote:
        if host.name in self._borrowed:
            return self._borrowed[host.name]
        if host.name not in self._own:
            remote = Remote(Plan(hosts=[host], ssh_config=self._ssh_config), host)
            self._own[host.name] = remote, asyncio.create_task(remote.connect())
        remote, connecting = self._own[host.name]
        await connecting
        return remote

    async def download(self, host: HostEntry, path: str | Path) -> AsyncIterator[list[messages.FilePiece]]:
        pipe = (await self.remote(host)).pipe
        while pieces := await pipe.ask(messages.Get(os.fsencode(path)), list[messages.FilePiece]):
            yield pieces


class BlankStoreError(StorageError):
    """It is a store, but has no states."""


class FetchError(StorageError):
    """This machine is at fault, and not the store's."""


def is_in_use(error: Error) -> bool:
    return "is in use by another broker" in str(error)


def is_loss(error: Error) -> bool:
    """Not if the store is there, and can be read once the user has done what the error says."""
    is_ours = isinstance(error, UsageError | FetchError)
    return not (is_ours or is_in_use(error) or "Upgrade syncline" in str(error))


@dataclass
class Fetched:
    """A run's stores on this machine."""

    paths: list[Path] = field(default_factory=list)  # each is whole, and has states
    errors: dict[str, Error] = field(default_factory=dict)  # of the others, by where they are

    @property
    def reasons(self) -> list[str]:
        return [f"Cannot use the store {where}: {error}" for where, error in self.errors.items()]

    @property
    def are_all_blank(self) -> bool:
        return not self.paths and all(isinstance(error, BlankStoreError) for error in self.errors.values())

    def obstacle(self) -> Error | None:
        """What to raise, if some store is not lost but cannot be read yet."""
        pairs = zip(self.reasons, self.errors.values(), strict=True)
        return next((StorageError(reason) for reason, error in pairs if not is_loss(error)), None)


async def fetch_stores(run: RunDirectory, record: Record, into: Path, visits: Visits) -> Fetched:
    """Other hosts' go `into` a folder. What is kept there for a later try has been checked, and is again."""

    async def local_path(store: StorePath) -> Path | Error:
        name = Path(store.path).name
        try:
            if not store.host:
                return await _checked(run.path_of(store))
            if (earlier := run.fetched / name).is_dir():
                try:
                    return await _checked(earlier)
                except StorageError:
                    shutil.rmtree(earlier, ignore_errors=True)
            return await _fetch(visits.download(store.host, store.path), into / name)
        except Error as error:
            return error

    fetched = Fetched()
    results = await asyncio.gather(*map(local_path, record.shards))
    for store, result in zip(record.shards, results, strict=True):
        if isinstance(result, Error):
            fetched.errors[f"{Path(store.path).name} on {store.disk or 'this machine'}"] = result
        else:
            fetched.paths.append(result)
    return fetched


async def _checked(path: Path) -> Path:
    from ...nodes.broker.archive import summarize

    if not (await asyncio.to_thread(summarize, path)).has_states:
        raise BlankStoreError("it is blank.")
    return path


async def _fetch(download: AsyncIterator[list[messages.FilePiece]], path: Path) -> Path:
    partial = path.with_suffix(f".{secrets.token_hex(4)}.part")  # two exports may run at once
    try:
        async for pieces in download:
            try:
                with explained("write", partial):
                    write_pieces(partial, pieces, durable=True)
            except StorageError as error:
                raise FetchError(*error.args) from None
        await _checked(partial)
        if not path.is_dir():
            with explained("write", path):
                partial.rename(path)
        return path
    finally:
        shutil.rmtree(partial, ignore_errors=True)
