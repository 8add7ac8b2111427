"""Legs and meetings without any framework, on a real broker, with workers on threads."""

from contextlib import ExitStack, suppress
from functools import partial

import numpy as np
import pytest
import torch
from support.joining import eventually, serving, together
from torch.utils.data import DataLoader, WeightedRandomSampler

import syncline
from syncline.nodes.trainers.attachment import Attachment
from syncline.nodes.trainers.course import Wish
from syncline.nodes.trainers.session import Leg
from syncline.nodes.trainers.sources import IndexedSource, StreamSource
from syncline.nodes.trainers.torch_sources import source_of
from syncline.nodes.trainers.writers import Stamp, Writers
from syncline.nodes.worker.client import roll_back

SIZE = 2000
WORTH = np.random.default_rng(0).uniform(0.5, 1, SIZE)  # unequal, so that a codec must round


class Undecided:
    def decisions(self):
        return {}

    def adopt(self, decisions):
        pass

    def is_out_of_patience(self):
        return False


def train(hub, rank, dtype=np.float32, **options):
    """Each sample adds its worth to its own weight. Returns the weights at each meeting."""
    model = {"w": np.zeros(SIZE, dtype)}
    source = IndexedSource(
        lambda seed, _: np.random.default_rng(seed).permutation(SIZE), iter, [], 50 + 30 * rank
    )
    attachment = Attachment({"broker": hub.address, "workers": 2, "rule": "sum", **options})
    seen = {}
    with ExitStack() as until:
        session = attachment.begin(until, model, None, source, Wish(seed=rank, epochs=2, every=(0.3,)))
        session.begin(Undecided())
        while session.leg is not Leg.OVER:
            while batches := session.take():
                model["w"][batches[0]] += WORTH[batches[0]].astype(dtype)
                session.count(None)
            session.meet()
            seen[session.step] = model["w"].copy()
            session.adjourn(wants_to_stop=False)
    return seen


@pytest.mark.parametrize(
    "how", [{"codec": "q2", "every": 3}, {"codec": "q4", "dtype": np.float16, "every": 3}]
)
def test_all_hold_the_same_bits_at_each_meeting_and_what_the_codec_held_back_is_not_lost(how):
    with serving() as hub:
        first, second = together(partial(train, hub, **how))
        assert hub.pull().weight == 2 * SIZE
    assert len(first) > 4 and first.keys() == second.keys()
    assert all(np.array_equal(first[step], second[step]) for step in first)
    assert first[max(first)] == pytest.approx(2 * WORTH, abs=5e-3 if "dtype" in how else 1e-3)


def begun(hub, until, model, first_items=(), **wish):
    source = IndexedSource(lambda *_: range(100), iter, first_items, 5)
    attachment = Attachment({"broker": hub.address, "rule": "mean", "codec": "raw", "every": 1})
    session = attachment.begin(until, model, None, source, Wish(0, epochs=1, **wish))
    session.begin(Undecided())
    return session


def test_a_rollback_brings_the_undone_meetings_back(tmp_path):
    model = {"w": np.zeros(1, np.float32)}
    met = []
    with serving(tmp_path, keep=30, keep_every=1) as hub, ExitStack() as until:
        session = begun(hub, until, model, every=(4,))
        while session.leg is not Leg.OVER:
            while session.take():
                model["w"] += 1
                session.count(None)
                if session.step == 10 and met == [4, 8]:
                    eventually(lambda: hub.ask(partial(can_roll_back, version=2)))
            session.meet()
            met.append(session.step)
            session.adjourn(wants_to_stop=False)
    assert met == [4, 8, 4, 8, 12, 16, 20] and model["w"] == 20


async def can_roll_back(client, version):
    with suppress(syncline.Error):  # until the version has been written
        return await roll_back(client, "model", version)


def test_a_stopped_run_keeps_its_last_weights_and_a_worker_with_other_samples_is_warned(caplog):
    model = {"w": np.zeros(1, np.float32)}
    with serving() as hub:
        with ExitStack() as until:
            session = begun(hub, until, model, [{"x": np.ones(3)}], every=(1,))
            session.take()
            model["w"] += 1
            session.count(None)
            session.meet()
            session.adjourn(wants_to_stop=True)
            model["w"] -= 1
            session.settle(has_best=True)
        assert hub.pull()["w"] == 1 and "keeps its last weights" in caplog.text
        assert "other values" not in caplog.text
        with ExitStack() as until:
            assert begun(hub, until, model, [{"x": np.zeros(3)}]).leg is Leg.TRAINING
        assert "begins with other values" in caplog.text


def test_a_stream_goes_back_for_a_batch_that_is_dealt_again_and_a_generator_goes_on():
    places = [range(place, place + 1) for place in (2, 0, 6)]
    source = StreamSource("abcde")
    assert (source.find_end(range(3)), source.find_end(range(4, 8))) == (None, 5)
    source.size = 5
    assert list(source.load(iter(places))) == ["c", "a", "b"]
    assert list(StreamSource(iter("abcdefgh")).load(iter(places))) == ["c", "d", "g"]
    with pytest.raises(syncline.UsageError, match="empty stream"):
        StreamSource([]).find_end(range(1))


def test_a_scripts_own_sampler_gives_every_worker_one_order_and_leaves_its_generator_alone():
    def order(own_seed):
        torch.manual_seed(own_seed)
        source = source_of(
            DataLoader(range(50), 8, sampler=WeightedRandomSampler(range(50), 20), drop_last=True)
        )
        assert source.size == 16 and torch.initial_seed() == own_seed
        return [batch.tolist() for batch in source.load(iter([range(8), range(16, 24)]))]

    assert order(1) == order(2) and order(1)[0] != order(1)[1]


def test_a_place_is_written_once_for_each_version_and_again_if_its_writer_failed(tmp_path):
    def writes(worker, version):
        with worker.turn(tmp_path / "model", Stamp(7, version)) as is_mine:
            return is_mine

    first, second = Writers(), Writers()
    assert [writes(first, 1), writes(second, 1), writes(second, 3), writes(first, 2)] == [
        True,
        False,
        True,
        False,
    ]
    with pytest.raises(OSError), first.turn(tmp_path / "model", Stamp(7, 4)):
        raise OSError
    assert writes(second, 4)
    assert writes(second, 4), "a script may change the model and save it again"
    assert writes(Writers(), 4), "so may its next start"


def test_attach_names_what_it_takes():
    with pytest.raises(syncline.UsageError, match=r"not a Linear. For a loop of your own, use syncline.join"):
        syncline.attach(torch.nn.Linear(1, 1))
