"""Error-rate control for a river classifier that learns as it goes."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from river import base, linear_model, preprocessing

from stream_pv.calibration import Calibrator, Decision
from stream_pv.calibration.chance import key_of

Features = dict[Any, Any]


def positive_probability(model: Any, x: Features, **kwargs: Any) -> float:
    """The probability that a river classifier gives to `True`, or 0.5 before it has an opinion."""
    probabilities = model.predict_proba_one(x, **kwargs)
    return float(probabilities.get(True, 0.0)) if any(probabilities.values()) else 0.5


class ControlledClassifier(base.Wrapper[Any], base.Classifier):
    """Hold a binary classifier's false-positive or false-negative rate at a target.

    Each event's score is calibrated as it was when the event was predicted, before the model
    learned from it, so no held-out set is needed and labels may come late. `learn_one` finds the
    prediction by the event's `id` if both calls give one, and otherwise by its features. An event
    that was never predicted, or has been forgotten, is scored just before the model learns it.

    `predict_one` gives the controlled answer, and `predict_proba_one` the model's own
    probabilities. `decide_one` gives the whole decision, with its p-values.

    Parameters
    ----------
    model
        A classifier or pipeline with `predict_proba_one`. Labels are booleans, or 1 and 0.
    target_fpr, target_fnr
        The rates to hold. With neither, the false-positive rate is held at 5%.
    method, window, confidence, seed
        As for `stream_pv.Calibrator`.
    max_pending
        How many predictions wait for a label. The oldest is forgotten first.

    Examples
    --------
    >>> from river import datasets, evaluate, metrics
    >>> model = preprocessing.StandardScaler() | linear_model.LogisticRegression()
    >>> controlled = ControlledClassifier(model, target_fpr=0.1)
    >>> metric = metrics.Accuracy()
    >>> _ = evaluate.progressive_val_score(datasets.Phishing(), controlled, metric, delay=20)
    >>> round(metric.cm[False][True] / sum(metric.cm[False].values()), 1)
    0.1

    References
    ----------
    [^1]: Simić, "How to Control the Error Rates of Binary Classifiers", arXiv 2010.11039.
    """

    def __init__(
        self,
        model: Any,
        target_fpr: float | None = None,
        target_fnr: float | None = None,
        method: str = "adaptive",
        window: int | None = None,
        confidence: float | None = None,
        max_pending: int = 100_000,
        seed: int | None = None,
    ) -> None:
        if max_pending < 1:
            raise ValueError(f"max_pending must be at least 1, not {max_pending}")
        self.model = model
        self.target_fpr = target_fpr
        self.target_fnr = target_fnr
        self.method = method
        self.window = window
        self.confidence = confidence
        self.max_pending = max_pending
        self.seed = seed
        self.calibrator = Calibrator(
            target_fpr,
            target_fnr,
            method=method,
            window=window,
            confidence=confidence,
            seed=seed or 0,
        )
        self._pending = _Pending(max_pending)

    @property
    def _wrapped_model(self) -> Any:
        return self.model

    @property
    def _multiclass(self) -> bool:
        return False

    @classmethod
    def _unit_test_params(cls) -> Iterator[dict[str, Any]]:
        yield {"model": preprocessing.StandardScaler() | linear_model.LogisticRegression()}

    @property
    def pending(self) -> int:
        """How many predictions are waiting for their label."""
        return len(self._pending)

    def decide_one(self, x: Features, id: str | int | None = None, **kwargs: Any) -> Decision:
        """Decide an event, and remember the decision until its label comes."""
        decision = self._decide(x, id, kwargs)
        self._pending.add(_identity(x, id), decision)
        return decision

    def predict_one(self, x: Features, **kwargs: Any) -> bool | None:
        """True to reject, False to accept, and None when the event needs review."""
        return {"reject": True, "accept": False}.get(self.decide_one(x, **kwargs).decision)

    def predict_proba_one(
        self, x: Features, id: str | int | None = None, **kwargs: Any
    ) -> dict[base.typing.ClfTarget, float]:
        probability = positive_probability(self.model, x, **kwargs)
        return {False: 1 - probability, True: probability}

    def learn_one(
        self, x: Features, y: base.typing.ClfTarget, id: str | int | None = None, **kwargs: Any
    ) -> None:
        """Calibrate on the event, then let the model learn from it. `w` weighs it for both."""
        if y not in (False, True):
            raise ValueError(f"a label must be a boolean, 1 or 0, not {y!r}")
        decision = self._pending.take(_identity(x, id))
        if decision is None:
            decision = self._decide(x, id, {k: v for k, v in kwargs.items() if k != "w"})
        self.calibrator.learn(decision, int(y), kwargs.get("w", 1.0))
        self.model.learn_one(x, bool(y), **kwargs)

    def _decide(self, x: Features, id: str | int | None, kwargs: dict[str, Any]) -> Decision:
        return self.calibrator.decide(positive_probability(self.model, x, **kwargs), id)


def _identity(x: Features, id: str | int | None) -> int:
    """A hash that survives copying and reordering the features, and keeps no hold on them."""
    if id is not None:
        return key_of(id)
    # A pipeline that starts with a text vectoriser takes a bare string.
    return key_of(repr(sorted(map(repr, x.items())) if isinstance(x, dict) else x))


class _Pending:
    """The latest decisions by identity. Events that look alike are answered oldest first."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._added = 0
        self._by_age: OrderedDict[int, tuple[int, Decision]] = OrderedDict()
        # Chains through events that look alike: far smaller than a queue for each identity.
        self._oldest: dict[int, int] = {}
        self._newest: dict[int, int] = {}
        self._next: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._by_age)

    def add(self, identity: int, decision: Decision) -> None:
        self._added += 1
        self._by_age[self._added] = identity, decision
        if identity in self._newest:
            self._next[self._newest[identity]] = self._added
        else:
            self._oldest[identity] = self._added
        self._newest[identity] = self._added
        if len(self) > self._capacity:
            self.take(next(iter(self._by_age.values()))[0])

    def take(self, identity: int) -> Decision | None:
        if (number := self._oldest.pop(identity, None)) is None:
            return None
        if number in self._next:
            self._oldest[identity] = self._next.pop(number)
        else:
            del self._newest[identity]
        return self._by_age.pop(number)[1]
