"""A worker gets its optimizer, `keep=` and generators back, and says so when it cannot."""

import errno
import logging
import random
import shutil
import threading
from functools import partial

import numpy as np
import pytest
import torch
from schedulefree import AdamWScheduleFree
from support import ROOT
from support.joining import eventually, in_background, serving
from support.scripts import InState, network, regression, train
from torch import nn
from torch.optim import lr_scheduler as rates

import syncline
from syncline.nodes import copies
from syncline.nodes.training.saving import file
from syncline.nodes.worker.client import roll_back

STEPS = 14
SCHEDULERS = {
    "lambda": lambda optimizer: rates.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "one cycle": lambda optimizer: rates.OneCycleLR(optimizer, 0.1, total_steps=STEPS + 1),
    "plateau": lambda optimizer: rates.ReduceLROnPlateau(optimizer, patience=1, factor=0.7),
    "sequential": lambda optimizer: rates.SequentialLR(
        optimizer, [rates.LinearLR(optimizer, total_iters=4), rates.MultiStepLR(optimizer, [2, 6], 0.5)], [4]
    ),
    "cosine": lambda optimizer: rates.CosineAnnealingLR(optimizer, STEPS),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path / "copies"))
    return tmp_path / "copies" / "rank-0"


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def adam(model, lr=0.05):
    return torch.optim.Adam(model.parameters(), lr)


def schedule_free(model):
    optimizer = AdamWScheduleFree(model.parameters(), 0.2)
    optimizer.train()
    return optimizer


class Job:
    """A script from its start. Its data and its dropout come from all three global generators."""

    def __init__(self, make=adam, schedule="cosine", dtype=torch.float32, scheduler_last=False):
        torch.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 1)
        self.model = nn.Sequential(*layers).to(dtype)
        self.optimizer = make(self.model)
        self.scheduler = schedule and SCHEDULERS[schedule](self.optimizer)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=make is adam)
        self.keep = {"scaler": self.scaler} | ({"scheduler": self.scheduler} if schedule else {})
        self.dtype = dtype
        self.scheduler_last = scheduler_last

    def join(self, hub, **how):
        return hub.join(
            self.model, **{"optimizer": self.optimizer, "keep": self.keep, "every": 5, "codec": "raw"} | how
        )

    def step(self, run=None):
        x = (torch.randn(16, 8) + np.random.normal() * random.random()).to(self.dtype)
        loss = (self.model(x) - x.sum(1, keepdim=True)).square().mean()
        self.model.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        is_plateau = isinstance(self.scheduler, rates.ReduceLROnPlateau)
        if self.scheduler and not self.scheduler_last:
            self.scheduler.step(*[loss.item()] * is_plateau)
        return run and run.step(samples=16, loss=loss)

    def train(self, hub, until, **how):
        """It leaves as a stop does: from inside `run.step`. Returns the steps at which it synced."""
        syncs = []
        with self.join(hub, **how) as run:
            for step in range(run.progress // 16 + 1, until + 1):
                syncs += [step] * self.step(run)
                if self.scheduler_last and step < until:
                    self.scheduler.step()
        return syncs

    def bits(self):
        return [tensor.reshape(-1).view(torch.uint8).tolist() for tensor in self.model.state_dict().values()]

    def steps_taken(self):
        return int(next(iter(self.optimizer.state.values()), {"step": 0})["step"])


def undisturbed(make_job):
    job = make_job()
    for _ in range(STEPS):
        job.step()
        if job.scheduler_last:
            job.scheduler.step()
    return job


def said(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


# The same bits


def test_one_worker_that_stops_after_every_step_ends_with_the_bits_of_plain_training(hub, caplog):
    syncs = []
    for until in range(1, STEPS + 1):
        syncs += (job := Job()).train(hub, until)
    plain = undisturbed(Job)
    assert job.bits() == plain.bits() and job.scaler.get_scale() == plain.scaler.get_scale() > 2**16
    assert syncs == [5, 10] and not said(caplog)


@pytest.mark.parametrize(
    ("make_job", "how"),
    [
        *((partial(Job, schedule=name), {}) for name in SCHEDULERS if name != "cosine"),
        (partial(Job, scheduler_last=True), {}),
        (Job, {"every": "1h"}),
        (partial(Job, schedule_free, None), {}),
        (partial(Job, partial(InState, lazy=True), None, torch.bfloat16), {}),
    ],
)
def test_so_do_other_schedulers_and_optimizers(hub, caplog, make_job, how):
    for until in (3, 5, 9, STEPS):
        (job := make_job()).train(hub, until, **how)
    assert job.bits() == undisturbed(make_job).bits() and not said(caplog)


@pytest.mark.parametrize("how", [{"overlap": True}, {"fragments": 2}])
def test_so_do_syncs_that_overlap(hub, how):
    for until in (7, STEPS):
        (job := Job()).train(hub, until, **how)
    plain = undisturbed(Job)
    assert all(map(torch.equal, job.model.parameters(), plain.model.parameters()))


def test_so_does_a_data_loader_on_the_sampler(hub):
    def bits_after(*stops):
        for stop in stops:
            job = Job()
            with job.join(hub, name=str(stops)) as run:
                batches = run.sampler(7 * 16, 16, epochs=2)
                for rows in torch.utils.data.DataLoader(torch.arange(7 * 16), batch_sampler=batches):
                    job.model[0].bias.data += rows / 1000
                    job.step(run)
                    if run.progress == stop * 16:
                        break
        return job.bits()

    assert bits_after(3, 7, STEPS) == bits_after(STEPS)


def test_a_stop_saves_and_a_new_broker_goes_on_from_there(tmp_path):
    job = Job()
    with serving(tmp_path / "state") as hub:
        with pytest.raises(SystemExit), job.join(hub) as run:
            for _ in range(6):
                job.step(run)
            stopped = in_background(hub.stop)
            eventually(lambda: run.stopping)
            job.step(run)
        stopped.result(60)
    with serving(tmp_path / "state") as hub:
        job = Job()
        assert job.train(hub, STEPS) == [10]
    assert job.bits() == undisturbed(Job).bits()


def test_a_file_of_format_1_is_restored(hub, caplog, folder):
    """It is what `Job().train(hub, 4)` left."""
    Job().train(hub, 4)
    (path,) = folder.iterdir()
    shutil.copy(ROOT / "tests/fixtures/saved-format-1", path)
    with (job := Job()).join(hub):
        assert job.steps_taken() == job.scheduler.last_epoch == 4 and not said(caplog)


# After a kill


def killed(hub, job, steps, **how):
    """Nothing is saved or pushed on the way out."""
    with pytest.raises(ZeroDivisionError), job.join(hub, **how) as run:
        for _ in range(steps):
            job.step(run)
        raise ZeroDivisionError


def test_a_killed_worker_has_the_state_of_its_sync_though_steps_went_on_during_the_write(hub, monkeypatch):
    steps_are_over = threading.Event()
    write = file.write_whole
    monkeypatch.setattr(file, "write_whole", lambda *args: steps_are_over.wait(60) and write(*args))
    job = Job()
    with pytest.raises(ZeroDivisionError), job.join(hub) as run:
        for _ in range(8):
            job.step(run)
        steps_are_over.set()
        raise ZeroDivisionError
    (job := Job()).train(hub, STEPS)
    assert job.bits() == undisturbed(Job).bits()


def test_a_state_that_is_behind_the_run_does_not_repeat_its_batches(hub, folder):
    Job().train(hub, 5)
    next_then = torch.rand(1).item(), np.random.random(), random.random()
    shutil.copytree(folder, folder.with_name("old"))
    Job().train(hub, 10)
    shutil.copytree(folder.with_name("old"), folder, dirs_exist_ok=True)
    with (job := Job()).join(hub):
        assert job.steps_taken() == 5
        assert not {torch.rand(1).item(), np.random.random(), random.random()} & {*next_then}


@pytest.mark.parametrize("make", [schedule_free, InState])
def test_an_optimizers_copies_keep_their_distance_from_weights_that_others_have_moved(hub, caplog, make):
    def distances():
        states = optimizer.state.items()
        return [state.get("z", state.get("w32")) - weight.data for weight, state in states]

    optimizer = make(model := network(0))
    with hub.join(model, optimizer=optimizer, every=10, codec="raw") as run:
        train(model, optimizer, run, 40, seed=0)
    before = distances()
    with hub.join(model, every=10) as run:
        train(model, torch.optim.SGD(model.parameters(), 0.01), run, 10, seed=1, sign=-1)
    moved = model.state_dict()
    caplog.clear()
    optimizer = make(model := network(1))
    with hub.join(model, optimizer=optimizer, every=10) as run:
        torch.testing.assert_close(model.state_dict(), moved)
        torch.testing.assert_close(distances(), before)
        train(model, optimizer, run, 5, seed=2)
    assert not said(caplog)


def test_each_rank_has_its_own_and_a_new_one_says_that_it_starts_afresh(hub, caplog, monkeypatch):
    for rank, until in enumerate((3, 8)):
        monkeypatch.setenv("SYNCLINE_RANK", str(rank))
        Job().train(hub, until)
    (text,) = said(caplog)
    assert "no saved state" in text and "rank-1" in text and "start afresh" in text
    for rank, steps in enumerate((3, 5)):
        monkeypatch.setenv("SYNCLINE_RANK", str(rank))
        with (job := Job()).join(hub):
            assert job.steps_taken() == steps


def test_another_state_of_the_same_name_gets_none_of_it(hub, caplog):
    Job().train(hub, 5)
    with serving() as other:
        Job().train(other, 2, optimizer=None, keep=None)
        with (job := Job()).join(other):
            assert job.steps_taken() == 0 and "afresh" in caplog.text


# What the script does itself


def test_a_checkpoint_that_the_script_loads_before_join_is_left_as_it_is(hub, caplog):
    (early := Job(schedule=None)).train(hub, 3)
    Job(schedule=None).train(hub, 8)
    job = Job(schedule=None)
    job.model.load_state_dict(early.model.state_dict())
    job.optimizer.load_state_dict(early.optimizer.state_dict())
    with job.join(hub):
        assert job.steps_taken() == 3 and not said(caplog)


def test_joining_again_in_one_process_restores_nothing(hub):
    job = Job()
    killed(hub, job, 7)
    with job.join(hub):
        assert job.steps_taken() == job.scheduler.last_epoch == 7


@pytest.mark.parametrize("schedule", [None, "cosine", "lambda"])
def test_a_rate_that_the_script_has_changed_holds(hub, caplog, schedule):
    (first := Job(partial(adam, lr=0.4), schedule)).train(hub, 6)
    job = Job(partial(adam, lr=0.1), schedule)
    with job.join(hub) as run:
        assert job.steps_taken() == 6
        for each in (first, job):
            each.step(each is job and run)
        assert job.optimizer.param_groups[0]["lr"] == pytest.approx(first.optimizer.param_groups[0]["lr"] / 4)
    (text,) = said(caplog)
    assert "The script has changed lr" in text


# Trouble


def frozen_head(model):
    return adam(model[0])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda model: torch.optim.RMSprop(model.parameters()), "for Adam, not RMSprop"),
        (frozen_head, "other parameters"),
    ],
)
def test_a_state_of_another_optimizer_is_named_and_still_there_afterwards(hub, caplog, make, reason):
    Job(partial(adam), None).train(hub, 4)
    (job := Job(make, None)).train(hub, 6)
    assert job.steps_taken() == 2
    (text,) = said(caplog)
    assert reason in text and "starts afresh" in text
    with (job := Job(partial(adam), None)).join(hub):
        assert job.steps_taken() == 4


def test_an_object_that_is_new_or_refuses_its_state_spoils_no_other(hub, caplog):
    Job().train(hub, 4, keep={"head": nn.Linear(2, 2)})
    with (job := Job()).join(hub, keep={"head": nn.Linear(3, 3), "scheduler": job.scheduler}):
        assert job.steps_taken() == 4
    refused, new = said(caplog)
    assert "keep['head'] cannot be loaded" in refused and "keep['scheduler'] is missing" in new


def test_a_state_from_before_a_rollback_is_not_restored_but_a_later_one_is(tmp_path, caplog):
    with serving(tmp_path / "state", keep=10, keep_every=1) as hub:
        Job().train(hub, 10)
        hub.ask(lambda client: roll_back(client, "model", 1))
        (job := Job()).train(hub, 8)
        assert job.steps_taken() == 3 and "from before a rollback" in caplog.text
        with (job := Job()).join(hub):
            assert job.steps_taken() == 3


def test_a_state_that_holds_nan_is_not_restored(hub, caplog):
    with (job := Job()).join(hub) as run:
        job.step(run)
        job.optimizer.state[job.model[0].bias]["exp_avg"][0] = torch.nan
    with (job := Job()).join(hub):
        assert job.steps_taken() == 0 and "holds NaN" in caplog.text


def test_a_damaged_state_is_named_and_set_aside_and_the_model_goes_on(hub, caplog, folder):
    (first := Job()).train(hub, 4)
    (path,) = folder.iterdir()
    path.write_bytes(damaged := path.read_bytes()[:-100] + bytes(100))
    with (job := Job()).join(hub) as run:
        assert job.steps_taken() == 0 and job.bits() == first.bits()
        job.step(run)
    (text,) = said(caplog)
    assert "is damaged: it fails its checksum" in text and str(path.with_suffix(".unused")) in text
    assert path.with_suffix(".unused").read_bytes() == damaged


def test_a_full_disk_is_named_once_and_the_earlier_save_stays(hub, caplog, folder, monkeypatch):
    def filling(parts):
        yield next(parts)
        raise OSError(errno.ENOSPC, "No space left on device")

    Job().train(hub, 4)
    with monkeypatch.context() as patch:
        patch.setattr(file, "write_whole", lambda path, parts: copies.write_whole(path, filling(parts)))
        Job().train(hub, STEPS)
    (text,) = said(caplog)
    assert "No space left on device. Training goes on" in text and "SYNCLINE_COPIES" in text
    with (job := Job()).join(hub) as run:
        assert (job.steps_taken(), run.samples, len(list(folder.iterdir()))) == (4, STEPS * 16, 1)


class Holder:
    def __init__(self, state):
        self.state_dict = lambda: state
        self.load_state_dict = print


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ([Holder(1)], "keep is a dict"),
        ({"count": 3}, r"keep\['count'\] \(int\) cannot be saved: it has no state_dict"),
        ({"odd": Holder({"f": [len]})}, "holds a builtin_function_or_method, and syncline does not pickle"),
    ],
)
def test_what_cannot_be_kept_is_refused_at_join_even_alone(keep, message):
    with pytest.raises(syncline.UsageError, match=message):
        syncline.join(regression(0), keep=keep)


def test_an_optimizer_that_cannot_be_saved_or_has_no_place_only_warns(hub, caplog, monkeypatch):
    model = regression(0)
    hub.join(model, optimizer=type("Own", (), {"step": None})()).close()
    monkeypatch.delenv("SYNCLINE_COPIES")
    hub.join(model, keep={"a": Holder(1)}).close()
    unsavable, no_place = said(caplog)
    assert "Cannot save the optimizer (Own)" in unsavable and "Set SYNCLINE_COPIES" in no_place
