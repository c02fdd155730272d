"""An online model that scores events from their features and learns as labels arrive."""

import pickle
import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_pv.errors import UserError
from stream_pv.records.batches import Features

BUILT_IN = ("logistic", "tree", "forest")


class OnlineModel:
    def __init__(self, name: str, seed: int) -> None:
        # River takes a second to import, so only users of a model pay for it.
        from stream_pv.online import positive_probability

        self._probability = positive_probability
        self._built_in = name in BUILT_IN
        self._classifier = _built_in(name, seed) if self._built_in else _from_factory(name)

    def score(self, features: Features) -> float:
        return self._probability(self._classifier, self._inputs(features))

    def score_many(self, features: Sequence[Features]) -> NDArray[np.float64]:
        return np.fromiter(map(self.score, features), np.float64, len(features))

    def learn(self, features: Features, label: int) -> None:
        self._classifier.learn_one(self._inputs(features), bool(label))

    def dump(self) -> bytes:
        return pickle.dumps(self._classifier)

    def load(self, authenticated: bytes) -> None:
        self._classifier = pickle.loads(authenticated)

    def _inputs(self, features: Features) -> Features:
        if not self._built_in:
            return features
        return dict(_numeric(name, value) for name, value in features.items())


def _numeric(name: str, value: float | str) -> tuple[str, float]:
    return (f"{name}={value}", 1.0) if isinstance(value, str) else (name, value)


def _built_in(name: str, seed: int) -> Any:
    from river import forest, linear_model, preprocessing, tree

    if name == "logistic":
        return preprocessing.StandardScaler() | linear_model.LogisticRegression()
    if name == "tree":
        return tree.HoeffdingTreeClassifier()
    return forest.ARFClassifier(seed=seed)


def _from_factory(name: str) -> Any:
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"--model {name}: {error}. Give {', '.join(BUILT_IN)}, or package.module:factory "
            "for an importable function that returns a river classifier."
        ) from error
    classifier = factory() if callable(factory) else None
    if not hasattr(classifier, "predict_proba_one"):
        raise UserError(f"--model {name} is not a function that returns a river classifier.")
    return classifier
