"""What a leader tells its launcher about the workers' copies, whenever that changes."""

from msgspec import Struct


class Custody(Struct, tag=True):
    ranks: list[int] | None  # some that hold a copy of every state. None while there is no state
    term: int  # the highest in which a shard was replaced
    is_whole: bool  # no state waits for a lost shard's part
    is_stranded: bool  # one does, and no worker is sending it
