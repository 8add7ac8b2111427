"""Adapters of the script's own, and trees of numpy arrays. No framework is needed."""

import dataclasses
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
from support.joining import serving, together

import syncline
from syncline.nodes.adapters import detect

Pair = namedtuple("Pair", "first second")


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setattr(detect, "_registered", dict(detect._registered))
    with serving() as hub:
        yield hub


class Box:
    def __init__(self, value=0.0):
        self.parts = {name: np.full(3, value) for name in ("weight", "buffer", "own")}
        self.parts["frozen"] = np.ones(2)


class BoxAdapter(syncline.ModelAdapter):
    def tensors(self):
        return self.model.parts

    def assign(self, values):
        self.model.parts.update(values)

    def role(self, name):
        return name if name in ("buffer", "own", "frozen") else "weight"


def test_each_role_is_treated_as_it_says(hub, caplog):
    class Crate(Box):
        pass

    def worker(rank):
        model = Crate()
        with hub.join(model, workers=2, rule="sum", codec="raw") as run:
            for name in ("weight", "buffer", "own"):
                model.parts[name] = model.parts[name] + 1 + 2 * rank
            run.step()
        return {name: values[0] for name, values in model.parts.items()}

    syncline.register_adapter(Box, BoxAdapter)
    assert together(worker) == [{"weight": 4, "buffer": 2, "own": own, "frozen": 1} for own in (1, 3)]
    assert not caplog.text
    loaded = Box()
    hub.pull().load_into(loaded)
    assert [values[0] for values in loaded.parts.values()] == [4, 2, 0, 1]
    loaded.parts["frozen"][0] = 2
    with pytest.raises(syncline.MismatchError, match="frozen"):
        hub.join(loaded)


def test_include_and_exclude_override_the_roles_and_a_mask_is_not_averaged(hub):
    syncline.register_adapter(Box, BoxAdapter)
    model = Box()
    model.parts["buffer"][0] = -np.inf
    hub.join(model, include=["own", "frozen"], exclude=["weight"]).close()
    assert sorted(hub.pull()) == ["frozen", "own"]


def test_a_fragment_replaces_only_its_own_tensors(hub):
    class Recording(BoxAdapter):
        def assign(self, values):
            assigned.append(sorted(values))
            super().assign(values)

    assigned = []
    syncline.register_adapter(Box, Recording)
    model = Box()
    model.parts = {"a": np.zeros(50), "b": np.zeros(50)}
    with hub.join(model, every=2, fragments=2, overlap=False) as run:
        for _ in range(4):
            run.step()
        assert ["a"] in assigned and ["b"] in assigned


@pytest.mark.parametrize(
    "methods, cause",
    [
        ({"tensors": lambda self: [np.ones(2)]}, r"Faulty\.tensors\(\) gave a list"),
        ({"tensors": lambda self: {1: np.ones(2)}}, "name 1, which is not a string"),
        ({"tensors": lambda self: {"w": [1.0]}}, "'w' as a list"),
        ({"tensors": lambda self: {}}, "no tensors to train"),
        ({"tensors": lambda self: self.nothing}, r"tensors\(\) raised AttributeError"),
        ({"role": lambda self, name: "param"}, "gave 'param' for 'weight', not one of"),
        ({"to_numpy": lambda self, tensor: tensor[:1]}, r"as numbers of shape \[3\]"),
        ({"assign": lambda self, values: None}, r"assign\(\) did not give 'weight' its new values"),
        ({"assign": lambda self: None}, r"assign\(\) raised TypeError"),
        ({"__init__": lambda self, model: None}, r"super\(\)\.__init__"),
        ({"__init__": lambda self: None}, r"Faulty\(model\) raised"),
    ],
)
def test_a_faulty_adapter_is_named_before_it_can_harm_the_state(hub, methods, cause):
    syncline.register_adapter(Box, BoxAdapter)
    hub.join(Box(1.0)).close()
    syncline.register_adapter(Box, type("Faulty", (BoxAdapter,), {"__module__": __name__, **methods}))
    with pytest.raises(syncline.UsageError, match=cause):
        hub.join(Box())
    assert hub.pull()["weight"].tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ((Box(), BoxAdapter), "takes a model's class"),
        ((BoxAdapter, Box), "subclass of syncline.ModelAdapter"),
        ((Box, syncline.ModelAdapter), r"defines assign\(\) and tensors\(\)"),
    ],
)
def test_what_is_no_adapter_is_not_registered(arguments, cause):
    with pytest.raises(syncline.UsageError, match=cause):
        syncline.register_adapter(*arguments)
    with pytest.raises(syncline.UsageError, match="register_adapter"):
        syncline.join(Box())


def nested(value):
    return {
        "z": [Pair(np.full(2, value, ml_dtypes.bfloat16), None), (np.full(2, value * 1j), "text")],
        "scale": np.float32(value),
        "batch_stats": {"mean": np.full(2, value)},
        "count": 3,
    }


def test_a_tree_keeps_its_containers_and_dtypes_and_its_old_value_is_untouched(hub):
    with hub.join(syncline.Tree(nested(1.0), buffers=["scale"])) as run:
        specs = run._state.definition.tensors
    assert {spec.name: spec.buffer for spec in specs} == {
        **{"batch_stats.mean": True, "scale": True},
        **{"z.0.first": False, "z.1.0": False},
    }
    old = nested(2.0)
    joined = syncline.Tree(old, buffers=["scale"])
    with hub.join(joined) as run:
        run.step()
    loaded = syncline.Tree(old)
    hub.pull().load_into(loaded)
    assert repr(joined.value) == repr(loaded.value) == repr(nested(1.0))
    assert repr(old) == repr(nested(2.0))


def test_a_tree_of_moments_is_saved_and_restored(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SYNCLINE_COPIES", str(tmp_path))
    for _ in range(2):
        weights = syncline.Tree(np.zeros(2))
        moments = syncline.Tree({"velocity": np.zeros(2), "steps": 0})
        with hub.join(weights, optimizer=moments, codec="raw") as run:
            moments.value = {name: leaf + 1 for name, leaf in moments.value.items()}
            weights.value = weights.value + moments.value["velocity"]
            run.step()
    assert hub.pull()["value"].tolist() == [3, 3] and moments.value["steps"] == 2


@dataclasses.dataclass
class Unregistered:
    w: np.ndarray


@pytest.mark.parametrize(
    "tree, cause",
    [
        (syncline.Tree({"a": np.ones(1), "b": Unregistered(np.ones(1))}), "'b' is a Unregistered"),
        (syncline.Tree({"a.b": np.ones(1), "a": {"b": np.ones(1)}}), "Two leaves"),
        (syncline.Tree({"a": np.ones(1)}, frozen=["b"]), "frozen= has 'b', which matches none"),
        (syncline.Tree({"a": 1.0}), "no tensors to train"),
    ],
)
def test_a_tree_that_would_be_misread_is_refused_even_alone(tree, cause):
    with pytest.raises(syncline.UsageError, match=cause):
        syncline.join(tree)


@pytest.mark.parametrize("change", [{"w": np.ones(3)}, {"v": np.ones(2)}])
def test_a_leaf_that_changes_its_form_or_appears_after_join_is_named(hub, change):
    tree = syncline.Tree({"w": np.ones(2)})
    with pytest.raises(syncline.Error, match=rf"{min(change)!r}.*join\(\)"), hub.join(tree) as run:
        tree.value = tree.value | change
        run.step()
