"""`run.log`, against a real broker."""

import logging
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDRegressor
from support.joining import eventually, serving, together

import syncline
from syncline.nodes.training import notes
from syncline.nodes.worker.client import history_from


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def model():
    return {"w": np.zeros(4, np.float32)}


def logged(hub):
    found = hub.ask(lambda client: history_from(client, None))
    return {
        row.version: {found.names[place]: value for place, value in row.values.items()}
        for row in found.rows
        if row.values
    }


def test_it_takes_any_kind_of_number_and_reads_it_at_once(hub):
    total = torch.tensor([0.5], requires_grad=True) * 1
    with hub.join(model()) as run:
        run.log(tensor=total, half=torch.tensor(2, dtype=torch.bfloat16), count=torch.tensor(3), self=True)
        run.log(scalar=np.float32(0.25), array=np.array([[4]]), bf16=ml_dtypes.bfloat16(5), big=math.inf)
        run.log(**{"val/loss": 6})
        run.log()
        total.detach().zero_()
        run.step()
        shown = hub.state().logged
    assert list(shown.values()) == [0.5, 2, 3, 1, 0.25, 4, 5, math.inf, 6]
    assert logged(hub) == {0: shown}


def test_a_value_is_shown_before_the_next_sync(hub):
    with hub.join(model(), every="1h") as run:
        run.log(val_loss=0.4)
        eventually(lambda: hub.state().logged == {"val_loss": 0.4})


def test_one_ranks_values_after_its_last_step_and_after_closing_are_kept(hub):
    def worker(rank):
        arrays = model()
        with hub.join(arrays, workers=2, codec="raw") as run:
            for _ in range(2):
                arrays["w"] += 1
                run.step()
            if rank == 1:
                run.log(last=1, corrected=1)
        if rank == 1:
            run.log(test_accuracy=0.9, corrected=2)

    together(worker)
    assert logged(hub) == {2: {"last": 1, "corrected": 2, "test_accuracy": 0.9}}


def test_what_was_logged_before_an_exception_is_kept(hub):
    with pytest.raises(ZeroDivisionError), hub.join(model()) as run:
        run.step()
        run.log(gradient_norm=1e30)
        raise ZeroDivisionError
    assert logged(hub) == {1: {"gradient_norm": 1e30}}


def test_a_model_that_joins_at_its_first_step_may_log_before(hub):
    estimator = SGDRegressor()
    with hub.join(estimator) as run:
        run.log(baseline=3)
        estimator.partial_fit(np.eye(2), np.ones(2))
        run.step()
    assert logged(hub) == {0: {"baseline": 3}}


def test_after_its_broker_has_ended_the_values_go_into_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(notes, "_LATE_SECONDS", 0.1)
    with serving() as hub, hub.join(model()) as run:
        run.step()
    run.log(test_accuracy=0.9)
    assert "may lack test_accuracy 0.9, which was logged after close()" in caplog.text


def test_alone_the_values_go_to_the_logger_as_text(caplog):
    caplog.set_level(logging.INFO, "syncline")
    with syncline.join(model(), every=1) as run:
        run.step()
        run.log(**{"val_loss": torch.tensor(0.5), "%s\x1b[2J": 1})
    run.log(last=2)
    assert caplog.messages[-2:] == ["version 1: val_loss 0.5, %s\\x1b[2J 1", "version 1: last 2"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"a": "0.4"}, "'a' is a str"),
        ({"a": np.str_("0.4")}, "one real number"),
        ({"a": None}, "NoneType"),
        ({"a": [1.0]}, "list"),
        ({"a": np.complex64(1j)}, "complex64"),
        ({"a": 10**400}, "one real number"),
        ({"a": torch.ones(2)}, "of one element"),
        ({"a": np.ones(2)}, "of one element"),
        ({"loss": 1}, r"run.step\(loss=...\).*'train_loss'"),
        ({"version": 1}, "column 'version' of its own"),
        ({"": 1}, "1 to 100 characters"),
        ({"a" * 101: 1}, "1 to 100 characters.* has 101"),
        ({"\ud800": 1}, "not valid Unicode"),
        ({f"n{number}": 1 for number in range(100)}, "up to 100 different names, and 'n99' is one more"),
    ],
)
def test_what_it_cannot_take_is_refused_whole_with_the_remedy(values, cause, caplog):
    caplog.set_level(logging.INFO, "syncline")
    with syncline.join(model()) as run, pytest.raises(syncline.UsageError, match=cause):
        run.log(good=1, **values)
    assert "good" not in caplog.text
