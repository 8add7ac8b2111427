"""No name can move the cursor or forge a line, in the library's errors and logs or the command line's."""

import logging
import pickle

import numpy as np
import pytest
from support.cli_processes import cli, complaint

import syncline

NAMES = {"w\x1b[2J": r"w\x1b[2J", "w\nERROR x": r"w\nERROR x", "w\r\x9b\u2028\u202e": r"w\r\x9b\u2028\u202e"}


@pytest.mark.parametrize("name", NAMES)
async def test_a_tensors_name_is_spelled_out_in_the_workers_and_the_brokers_errors(name):
    async with syncline.Broker() as broker, syncline.connect(broker.address) as client:
        state = await client.open("model", {name: np.zeros(2)})
        async with syncline.connect(broker.address) as other:
            for mistake in (state.push({name: np.zeros(3)}), other.open("model", {name: np.zeros(3)})):
                with pytest.raises(syncline.MismatchError) as caught:
                    await mistake
                assert NAMES[name] in str(caught.value)
                assert str(caught.value).isprintable()


@pytest.mark.parametrize("name", NAMES)
def test_every_log_record_is_spelled_out_for_a_programs_own_handlers(caplog, name):
    logging.getLogger("syncline").warning("Waiting for %s, at 100%%.", name)
    assert caplog.messages == [f"Waiting for {NAMES[name]}, at 100%."]


def test_ordinary_text_and_its_log_arguments_are_left_alone(caplog):
    logging.getLogger("syncline").warning("Lost %s.", "重み é\\n")
    assert caplog.records[0].args == ("重み é\\n",)
    assert str(syncline.Error("重み é\\n")) == "重み é\\n"


def test_an_error_is_spelled_out_once_however_often_it_is_passed_on():
    error = pickle.loads(pickle.dumps(syncline.UsageError("a\nb")))
    assert str(syncline.Error(str(error))) == r"a\nb"


def test_a_newline_in_a_path_does_not_split_a_commands_error(tmp_path):
    assert r"a\nb" in complaint(cli("check", "--hostfile", tmp_path / "a\nb"), 2)
