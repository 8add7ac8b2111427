"""Runs the scripts in tests/frameworks/scripts, and reads what they have seen."""

import json
import socket
from collections import Counter

from support import ROOT

EXACT = {"auto": False, "codec": "raw", "rule": "mean", "every": 5}


class Stage:
    def __init__(self, nursery, script, folder):
        self._nursery = nursery
        self._script = ROOT / "tests/frameworks/scripts" / script  # or a whole path
        self.folder = folder

    def start(self, hub, rank=0, workers=1, cwd=None, variables=None, **settings):
        cwd = cwd or self.folder
        cwd.mkdir(exist_ok=True)
        where = {"cwd": cwd, "hub": hub, "rank": rank, "workers": workers}
        return self._nursery.start(self._script, json.dumps(settings), **where, **variables or {})

    def group(self, hub, rank, workers, processes=2, variables=None, **settings):
        """As torchrun starts it under `syncline run`."""
        return [
            self.start(hub, rank, workers, None, own | (variables or {}), **settings)
            for own in torchrun(processes)
        ]

    def with_a_restart(self, hub, **settings):
        """The results of two workers, of which the second was killed. Their first weights differ."""
        steady = self.start(hub, 0, 2, wait=True, **settings)
        assert self.start(hub, 1, 2, die=True, seed=1, **settings).wait() == -9
        restarted = self.start(hub, 1, 2, seed=1, **settings)
        return steady.result(), restarted.result()

    def require_each_sample(self, size, times):
        """What the killed worker had trained may or may not have counted."""
        killed = self.folder / "killed"
        seen = {path.name: Counter(map(int, path.read_text().split())) for path in self.folder.glob("seen-*")}
        doubtful = seen.pop(f"seen-{killed.read_text()}") if killed.exists() else Counter()
        sure = sum(seen.values(), Counter())
        assert len(seen) > 1 and max(sure) < size
        assert [n for n in range(size) if not sure[n] <= times <= sure[n] + doubtful[n]] == []


def torchrun(size, launched=True):
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}
    shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "none"}
    shared |= {"SYNCLINE_RUN": "run"} if launched else {}
    return [shared | {"RANK": number, "LOCAL_RANK": number} for number in range(size)]


def history(hub):
    from syncline.nodes.worker.logbook import ask_history

    return hub.ask(lambda client: client._thread.call(ask_history(client._thread.core.links, "model")))


def last_logged(hub, name):
    rows = history(hub)
    return [row.values[at] for row in rows.rows if (at := rows.names.index(name)) in row.values][-1]


def agreed(name, *results):
    """Their pairs of that name, as one dict. A slow worker may miss a meeting, but sees no other model."""
    pairs = {tuple(pair) for result in results for pair in result[name]}
    assert len(pairs) == len(dict(pairs)), pairs
    return dict(sorted(pairs))
