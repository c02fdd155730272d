import itertools

import numpy as np
import pytest
from river import (
    base,
    checks,
    evaluate,
    feature_extraction,
    linear_model,
    metrics,
    naive_bayes,
    preprocessing,
    tree,
)

from stream_pv.online import ControlledClassifier, positive_probability


def logistic():
    return preprocessing.StandardScaler() | linear_model.LogisticRegression()


def events(n):
    rng = np.random.default_rng(0)
    labels = rng.random(n) < 0.4
    features = rng.normal(labels[:, None] * [1.5, 0.5])
    return [
        ({"a": a, "b": b}, y) for (a, b), y in zip(features.tolist(), labels.tolist(), strict=True)
    ]


class Counter(base.Classifier):
    """Its probability says how many events it has learned, in hundredths."""

    def __init__(self):
        self.learned = 0

    def learn_one(self, x, y, w=1.0):
        self.learned += 1

    def predict_proba_one(self, x):
        return {True: self.learned / 100, False: 1 - self.learned / 100}


def calibrated_on(controlled):
    return sorted(round(100 * score) for score in controlled.calibrator.labelled_scores()[0])


@pytest.mark.parametrize(
    "check",
    list(checks.yield_checks(ControlledClassifier(logistic()))),
    ids=lambda check: check.__name__,
)
def test_rivers_estimator_checks(check):
    check(ControlledClassifier(logistic()))


def test_a_multiclass_tree_passes_as_a_binary_classifier():
    checks.check_estimator(ControlledClassifier(tree.HoeffdingTreeClassifier(), target_fnr=0.1))


@pytest.mark.parametrize("delay", [None, 300])
@pytest.mark.parametrize(("target", "label"), [("target_fpr", False), ("target_fnr", True)])
def test_progressive_validation_holds_the_target(delay, target, label):
    controlled = ControlledClassifier(logistic(), **{target: 0.1})
    metric = metrics.Recall()
    steps = evaluate.iter_progressive_val_score(
        events(60_000), controlled, metric, delay=delay, step=20_000
    )
    counts = [np.array([metric.cm[label][not label], metric.cm[label][label]]) for _ in steps]
    # The rate swings while the model is young, so only the last third is held to sampling error.
    errors, right = counts[2] - counts[1]
    n = errors + right
    assert errors / n == pytest.approx(0.1, abs=3.4 * np.sqrt(0.1 * 0.9 / n))
    assert counts[2][0] / counts[2].sum() == pytest.approx(0.1, abs=0.018)
    assert metric.cm[not label][not label] > metric.cm[not label][label]
    assert controlled.pending == 0


def test_a_metric_of_probabilities_sees_the_models_own():
    scores = [
        evaluate.progressive_val_score(events(500), model, metrics.LogLoss(), delay=20).get()
        for model in (logistic(), ControlledClassifier(logistic()))
    ]
    assert scores[0] == pytest.approx(scores[1])


def test_a_late_label_calibrates_on_the_score_given_at_prediction():
    controlled = ControlledClassifier(Counter())
    controlled.predict_one({"a": 1, "b": 2})
    controlled.learn_one({"never": "predicted"}, False)
    controlled.predict_one({"a": 1, "b": 2})
    controlled.predict_one({"a": 1, "b": 2}, id=7)
    controlled.learn_one({"a": 0}, False, id="7")
    assert calibrated_on(controlled) == [0, 1]
    controlled.learn_one({"b": 2, "a": 1}, False)
    assert calibrated_on(controlled) == [0, 0, 1]
    controlled.learn_one({"a": 1, "b": 2}, False, w=1.0)
    assert (calibrated_on(controlled), controlled.pending) == ([0, 0, 1, 1], 0)


@pytest.mark.parametrize("values", [itertools.count(), itertools.cycle([0, 0, 1])])
def test_memory_is_bounded_when_labels_never_come(values):
    controlled = ControlledClassifier(Counter(), max_pending=50)
    for value in itertools.islice(values, 1500):
        controlled.predict_one({"a": value})
    assert controlled.pending == 50
    tables = [held for held in vars(controlled._pending).values() if isinstance(held, dict)]
    assert max(map(len, tables)) == 50


def test_text_pipelines_work_and_review_is_none():
    model = feature_extraction.BagOfWords() | naive_bayes.MultinomialNB()
    controlled = ControlledClassifier(model, target_fnr=0.1)
    assert positive_probability(model, "free money") == 0.5
    assert controlled.predict_one("free money") is None
    controlled.learn_one("free money", 1)
    assert (controlled.pending, positive_probability(model, "money")) == (0, 1)


def test_other_labels_are_refused_before_the_model_sees_them():
    controlled = ControlledClassifier(Counter())
    with pytest.raises(ValueError, match="boolean"):
        controlled.learn_one({}, "spam")
    assert controlled.model.learned == 0
