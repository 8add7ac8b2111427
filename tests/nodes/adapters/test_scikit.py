"""`join` on scikit-learn estimators."""

import copy
import threading

import numpy as np
import pytest
from sklearn.base import clone, is_classifier
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, Perceptron, SGDClassifier, SGDOneClassSVM, SGDRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier
from support.joining import serving, together

import syncline

X, DIGITS = load_digits(return_X_y=True)
X = X / 16
WORDS = np.array(["zero", "één", "two", "three", "four", "five", "six", "seven", "eight", "nine"], object)
INK = X[:, :32].sum(axis=1) / 4
MLP = {"hidden_layer_sizes": (32,), "learning_rate_init": 0.02, "random_state": 0}

# An estimator, its targets, and the score that it must reach.
CASES = {
    "multiclass": (SGDClassifier(loss="log_loss", alpha=1e-3, random_state=0), DIGITS, 0.85),
    "binary": (SGDClassifier(alpha=1e-2, random_state=0), DIGITS == 0, 0.97),
    "averaged": (SGDClassifier(average=True, alpha=1e-2, random_state=0), WORDS[DIGITS], 0.85),
    "averaged later": (SGDClassifier(average=500, alpha=1e-2, random_state=0), DIGITS == 0, 0.97),
    "perceptron": (Perceptron(random_state=0), DIGITS * 10.0, 0.75),
    "regressor": (SGDRegressor(eta0=0.1, random_state=0), INK, 0.8),
    "averaged regressor": (SGDRegressor(eta0=0.1, average=True, random_state=0), INK, 0.7),
    "mlp": (MLPClassifier(**MLP), WORDS[DIGITS], 0.85),
    "multilabel mlp": (MLPClassifier(**MLP), np.stack([DIGITS < 5, DIGITS == 0, DIGITS == 6], 1) * 1, 0.7),
    "mlp regressor": (MLPRegressor(**MLP), np.stack([INK, -INK], 1), 0.5),
}


@pytest.fixture
def hub():
    with serving() as hub:
        yield hub


def learn(model, x, y, all_targets):
    if not is_classifier(model):
        return model.partial_fit(x, y)
    return model.partial_fit(x, y, classes=np.arange(y.shape[1]) if y.ndim == 2 else np.unique(all_targets))


@pytest.mark.parametrize("fitted, dtype", [(False, np.float64), (True, np.float64), (False, np.float32)])
@pytest.mark.parametrize("case", CASES)
def test_two_workers_learn_one_estimator_that_loads_into_an_unfitted_one(hub, case, fitted, dtype):
    template, y, score = CASES[case]
    x = X.astype(dtype)

    def worker(rank):
        model = clone(template)
        batches = np.array_split(np.arange(rank, 1500, 2), 10)
        if fitted:
            learn(model, x[batches[0]], y[batches[0]], y)
        with hub.join(model, every=5, workers=2) as run:
            for batch in batches * 4:
                learn(model, x[batch], y[batch], y)
                run.step(samples=len(batch))
        assert run.samples == 6000
        return model

    first, second = together(worker)
    loaded = clone(template)
    hub.pull().load_into(loaded)
    assert first.score(x[1500:], y[1500:]) > score
    assert np.array_equal(first.predict(x), second.predict(x))
    assert np.array_equal(first.predict(x), loaded.predict(x))
    assert learn(loaded, x, y, y).score(x[1500:], y[1500:]) > score - 0.1


def test_a_one_class_svm_syncs_its_offset(hub):
    model, fresh = SGDOneClassSVM(random_state=0), SGDOneClassSVM()
    with hub.join(model) as run:
        model.partial_fit(X)
        run.step(len(X))
    hub.join(fresh).close()
    assert model.offset_.any() and np.array_equal(fresh.decision_function(X), model.decision_function(X))


def test_unfitted_linear_models_lose_none_of_their_first_batch(hub):
    joined = threading.Barrier(2)

    def worker(rank):
        model = SGDRegressor(random_state=0)
        with hub.join(model, workers=2, codec="raw") as run:
            joined.wait()
            own = model.partial_fit(X[rank::2], INK[rank::2]).coef_.copy()
            run.step()
        return own, model.coef_

    (first, merged), (second, _) = together(worker)
    np.testing.assert_allclose(merged, (first + second) / 2, atol=1e-12)


def test_an_unfitted_estimator_resumes_with_the_weights_and_the_learning_rate_of_the_run(hub):
    model, resumed = SGDClassifier(random_state=0), SGDClassifier(random_state=0)
    with hub.join(model) as run:
        model.partial_fit(X, DIGITS, np.arange(10))
        run.step(len(X))
    with hub.join(resumed) as run:
        assert (run.version, run.samples) == (2, len(X))  # a round, and what the codec held back
        assert np.array_equal(resumed.partial_fit(X, DIGITS).coef_, model.partial_fit(X, DIGITS).coef_)


def test_shards_that_see_different_classes_merge_by_the_declared_ones(hub):
    def worker(rank):
        model, seen = (
            SGDClassifier(loss="log_loss", alpha=0.01, random_state=0),
            np.isin(DIGITS - rank, [0, 1]),
        )
        with hub.join(model, workers=2) as run:
            for _ in range(10):
                model.partial_fit(X[seen], DIGITS[seen], classes=[0, 1, 2])
                run.step(seen.sum())
        return model.score(X[DIGITS < 3], DIGITS[DIGITS < 3])

    assert min(together(worker)) > 0.85


@pytest.mark.parametrize("template", [SGDClassifier(), MLPClassifier((4,))])
def test_shards_that_declare_different_classes_are_refused_even_if_the_shapes_agree(hub, template):
    def fit(model, classes):
        return model.partial_fit(X[:2], classes, classes=classes)

    unfitted = clone(template)
    late = hub.join(unfitted)
    hub.join(fit(clone(template), [0, 1])).close()
    other = fit(clone(template), [1, 2])
    before = copy.deepcopy(other)
    with pytest.raises(syncline.MismatchError, match="classes"):
        hub.join(other, check_frozen=False)
    with pytest.raises(syncline.MismatchError, match=r"\[0, 1\].*\[1, 2\]"):
        hub.pull().load_into(other)
    assert np.array_equal(other.predict(X), before.predict(X))
    with pytest.raises(syncline.MismatchError, match="classes"), late:
        fit(unfitted, [1, 2])
        late.step()
    assert hub.pull().version == 0


def test_a_snapshot_of_another_kind_of_estimator_leaves_an_unfitted_one_unfitted(hub):
    hub.join(MLPRegressor(hidden_layer_sizes=(4,)).partial_fit(X, INK)).close()
    for model in (SGDRegressor(), MLPClassifier((4,)), MLPRegressor(hidden_layer_sizes=(5,))):
        with pytest.raises(syncline.MismatchError):
            hub.pull().load_into(model)
        assert not hasattr(model, "n_features_in_")


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(),
        LogisticRegression(),
        MLPRegressor(solver="lbfgs"),
        make_pipeline(SGDRegressor()),
    ],
)
def test_an_estimator_that_cannot_learn_in_steps_is_refused(model):
    with pytest.raises(syncline.UsageError, match="partial_fit"):
        syncline.join(model)


def test_alone_an_unfitted_estimator_trains_as_it_would_without_join():
    model = SGDRegressor(random_state=0)
    with syncline.join(model, every=1) as run:
        model.partial_fit(X, INK)
        run.step(len(X))
    assert run.samples == len(X)
    assert np.array_equal(model.coef_, clone(model).partial_fit(X, INK).coef_)
