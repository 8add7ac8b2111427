"""A state's history, on the real cores with a hand-set clock."""

import math

import numpy as np
import pytest
from simulation.world import Place, Worker, World

from syncline.nodes.broker import checkpointer, history
from syncline.nodes.broker.archive import Survivors, read_history, reshard
from syncline.nodes.broker.history import StateHistory
from syncline.nodes.broker.leader import notes
from syncline.nodes.broker.uplink import Heir
from syncline.nodes.copies import StateCopy
from syncline.nodes.worker.logbook import UnsentNote, ask_history
from syncline.protocol import layout
from syncline.protocol.copy_label import CopyLabel
from syncline.protocol.errors import UsageError
from syncline.protocol.frames import encode
from syncline.protocol.history import MOST_NAME_CHARACTERS, MOST_NAMES
from syncline.protocol.messages import AskHistory, Commit, Noted
from syncline.runtime.limits import Limits


@pytest.fixture
def world(tmp_path):
    with World(tmp_path, shards=2) as world:
        world.set(layout, "CHUNK_ELEMENTS", 2)
        world.set(layout, "SPAN_BYTES", 4)
        yield world.start_brokers()


class Member(Worker):
    def __init__(self, world, name, state="model"):
        super().__init__(world, name)
        self.arrays = {"w": np.zeros(4, np.float32)}
        self.state = self.open(state, self.arrays)

    def step(self, samples=1, loss=None):
        self.arrays["w"] += 1
        return self.start(self.state.sync(self.arrays, samples, loss))

    def log(self, **values):
        self.state.logbook.notes.append(UnsentNote(self.state.base.version, self.state.base.weight, values))

    def history(self, name=None, edition=0):
        return self.do(ask_history(self.core.links, name, edition))


def rounds(world, *steps):
    for pending in steps:
        world.wait(pending)


def table(found):
    return [
        (
            row.version,
            row.samples,
            row.loss,
            {found.names[place]: value for place, value in row.values.items()},
        )
        for row in found.rows
    ]


def test_each_version_has_a_row_with_the_mean_of_each_workers_last_value(world):
    a, b = Member(world, "a"), Member(world, "b")
    world.clock.run(5)
    rounds(world, a.step(3, loss=2.0), b.step(1, loss=6.0))
    a.log(accuracy=0.9, rate=0.1)
    a.state.logbook.send()
    a.log(accuracy=0.25)
    b.log(accuracy=0.75, rate=0.1, own=7.0)
    rounds(world, a.step(), b.step())
    found = a.history()
    logged = {"accuracy": 0.5, "rate": 0.1, "own": 7.0}
    assert table(found) == [(0, 0, None, {}), (1, 4, 3.0, logged), (2, 6, None, {})]
    assert found.rows[1].time - found.rows[0].time == pytest.approx(5, abs=0.5)
    assert world.brokers[0].core.status().states[0].logged == logged


def test_values_leave_between_syncs_and_wait_out_an_outage(world):
    a = Member(world, "a")
    a.do(a.state.logbook.keep_sending())
    a.log(first=1.0)
    world.clock.run(1.5)
    assert world.brokers[0].core.status().states[0].logged == {"first": 1.0}
    a.log(second=2.0)
    world.brokers[0].kill()
    a.state.logbook.send()
    for count in range(30):
        a.log(third=float(count))
        world.clock.run(1)
    assert len(a.core.links._asked) == 1
    world.start_broker(0)
    world.clock.run(5)
    assert table(a.history()) == [(0, 0, None, {"first": 1, "second": 2, "third": 29})]
    assert not a.core.links._asked


@pytest.mark.parametrize("entries", [2, 5000])
def test_it_outlives_a_power_cut_the_leaders_disk_and_a_move_to_other_shards(world, tmp_path, entries):
    world.set(checkpointer, "ENTRIES", entries)
    a = Member(world, "a")
    for step in range(3):
        a.log(step=float(step))
        rounds(world, a.step(loss=1.0))
    world.clock.run(3)
    before = a.history()
    world.brokers[0].kill(power_cut=True)
    world.start_broker(0)
    assert a.history() == before
    assert world.brokers[0].core.status().states[0].losses == [(1, 1.0), (2, 1.0), (3, 1.0)]

    world.brokers[0].kill()
    world.places[0] = Place("new", 7800, Heir(0, 0))
    world.start_broker(0)
    world.brokers[1].core.uplink.follow(world.leader)
    rounds(world, a.step(loss=0.5))
    after = a.history()
    assert after.rows[:4] == before.rows
    assert [(row.event, row.loss) for row in after.rows[4:]] == [("refill of shard 0", None), ("", 0.5)]

    world.clock.run(3)
    world.kill_brokers()
    stores = [tmp_path / place.folder for place in world.places.values()]
    reshard(stores, [tmp_path / "moved"])
    assert [read_history(store, None) for store in (*stores, tmp_path / "moved")] == [after] * 3


def test_a_state_that_is_rebuilt_from_a_copy_keeps_its_history_up_to_there(world, tmp_path):
    a = Member(world, "a")
    for step in range(4):
        a.log(step=float(step))
        rounds(world, a.step())
    before = table(a.history())
    world.kill_brokers()
    label = CopyLabel("model", a.state.inflight.state, 2, 2.0, 0.0, "")
    copy = StateCopy(label, a.state.definition, [np.full(4, 2, np.float32)])
    Survivors([tmp_path / "shard1"]).rebuild(tmp_path / "rebuilt", {"model": 5}, {"model": copy})
    assert table(read_history(tmp_path / "rebuilt", "model")) == before[:3]


def test_a_reader_gets_all_pages_and_then_only_what_has_changed(world):
    world.set(notes, "_PAGE_ROWS", 2)
    a = Member(world, "a")
    for _ in range(5):
        rounds(world, a.step())
    found = a.history()
    assert [row.version for row in found.rows] == list(range(6))
    a.state.logbook.notes.append(UnsentNote(2, 2.0, {"late": 1.0}))
    rounds(world, a.step())
    assert table(a.history(edition=found.edition)) == [(2, 2, None, {"late": 1.0}), (6, 6, None, {})]


def test_without_a_name_it_is_the_only_state_or_the_one_called_model(world):
    a = Member(world, "a", "critic")
    assert a.history().state == "critic"
    Member(world, "b", "actor")
    with pytest.raises(UsageError, match=r"several states. Name one of these: 'actor', 'critic'"):
        a.history()
    Member(world, "c")
    assert a.history().state == "model"
    with pytest.raises(UsageError, match="no state 'modle'"):
        a.history("modle")


def test_names_beyond_the_limit_of_all_workers_are_refused_once_and_the_rest_are_kept(world, caplog):
    a, b = Member(world, "a"), Member(world, "b")
    a.log(**{f"a{number}": 0.0 for number in range(MOST_NAMES - 1)})
    rounds(world, a.step(), b.step())
    for _ in range(2):
        b.log(a0=1.0, last=2.0, extra=3.0)
        rounds(world, a.step(), b.step())
    assert table(a.history())[2][3] == {"a0": 1.0, "last": 2.0}
    assert caplog.text.count(f"no room for 'extra': it takes {MOST_NAMES} names") == 1


def test_a_round_without_values_sends_no_note_and_its_commit_grows_by_28_bytes(world):
    a = Member(world, "a")
    rounds(world, a.step(loss=1.0))
    entries = world.brokers[0].core.shard.ledger.index
    rounds(world, a.step(loss=1.0))
    assert world.brokers[0].core.shard.ledger.index == entries + 1
    bare = (1, 1, 1.0, False, [])
    assert len(encode(Commit(*bare, time=1.7e9, loss=0.5))) - len(encode(Commit(*bare))) == 28


def note(kept, version, sender=1, **values):
    kept.note(Noted(1, sender, version, float(version), 1.0, values))


def test_a_long_history_is_thinned_evenly_and_keeps_its_ends_its_rare_values_and_its_events():
    kept = StateHistory()
    count = 100_000
    for version in range(count):
        kept.add(version, version, 1.0, 1 / (1 + version), "rollback" * (version in (5_001, 5_003)))
        if version % 777 == 0:
            note(kept, version, rare=version)
        assert len(kept.rows) <= history.MOST_ROWS
    versions = [row.version for row in kept.rows]
    assert versions[:100] == list(range(100))
    assert versions[-1000:] == list(range(count - 1000, count))
    assert min(np.diff(versions)) > 0 and max(np.diff(versions)) <= 64
    assert [row.values[0] for row in kept.rows if row.values] == list(range(0, count, 777))
    assert [row.version for row in kept.rows if row.event] == [5_001, 5_003]
    assert len(encode(kept)) < 200_000


def test_a_value_for_a_row_that_is_gone_or_old_still_counts_and_a_repeat_does_not():
    kept = StateHistory()
    kept.add(20, 20.0, 1.0)
    for version in range(10):
        note(kept, version, score=1.0)
    for _ in range(2):
        note(kept, 9, sender=2, score=3.0, broken=math.nan)
    note(kept, 0, sender=2, score=2.0)
    assert [row.version for row in kept.rows] == [*range(10), 20]
    assert (kept.rows[0].values[0], kept.rows[9].values[0]) == (1.5, 2.0)
    assert kept.newest_values() == {"score": 2.0, "broken": pytest.approx(math.nan, nan_ok=True)}


def test_the_fullest_page_fits_the_smallest_frame(world):
    Member(world, "a")
    ledger = world.brokers[0].core.shard.ledger
    (record,) = ledger.states.values()
    values = {f"{number:𝕩<{MOST_NAME_CHARACTERS}}": 0.1 for number in range(MOST_NAMES)}
    note(record.history, 0, **values)
    record.history.rows *= history.MOST_ROWS
    page = notes.history_page(ledger, AskHistory(1, None))
    assert page.more
    assert len(encode(page)) < Limits(frame_bytes=2 << 20).frame_bytes
