"""Other ways to hold a false-positive rate, run on the same streams as the product."""

import warnings
from bisect import bisect_left

import numpy as np
from crepes import ConformalClassifier
from mapie.risk_control import BinaryClassificationController, false_positive_rate


class Rolling:
    """The conformal quantile of the latest 1,000 negatives."""

    def __init__(self, target):
        self.target = self.level = target
        self.negatives = np.empty(0)

    def learn(self, scores, labels, rejected):
        self.negatives = np.concatenate([self.negatives, scores[labels == 0]])[-1000:]

    def reject(self, scores):
        ranked = np.sort(self.negatives)
        at_least = len(ranked) - ranked.searchsorted(scores)
        return (at_least + 1) / (len(ranked) + 1) <= self.level


class Fixed(Rolling):
    """A threshold set once, on the first 2,000 negatives."""

    def learn(self, scores, labels, rejected):
        self.negatives = np.concatenate([self.negatives, scores[labels == 0]])[:2000]


class TextbookAci(Rolling):
    """Adaptive conformal inference: each label moves the level by 0.005 * (target - error)."""

    def learn(self, scores, labels, rejected):
        super().learn(scores, labels, rejected)
        self.level += 0.005 * (self.target - rejected[labels == 0]).sum()


class Crepes:
    """crepes' class-conditional p-value for the negative class, calibrated on all labels so far."""

    def __init__(self, target):
        self.target, self.negatives = target, np.empty(0)

    def learn(self, scores, labels, rejected):
        self.negatives = np.concatenate([self.negatives, scores[labels == 0]])

    def reject(self, scores):
        model = ConformalClassifier().fit(self.negatives)

        def fires(score):
            return model.predict_p(np.array([[score]]), smoothing=False).item() <= self.target

        # Each p-value costs a pass over all the labels. They fall as scores rise, so a few do.
        ranked = np.append(np.sort(scores), np.inf)
        return scores >= ranked[bisect_left(ranked, True, hi=len(scores), key=fires)]


class Mapie:
    """MAPIE's controller on a grid of 200 quantiles, calibrated afresh on each 5,000 labels.

    Its confidence is set to 0.5, the nearest it has to aiming at the target.
    """

    def __init__(self, target):
        self.target, self.threshold, self.waiting = target, np.inf, []

    def learn(self, scores, labels, rejected):
        self.waiting += zip(scores, labels, strict=True)
        if len(self.waiting) >= (5000 if self.threshold < np.inf else 1000):
            self._calibrate(*np.array(self.waiting).T)
            self.waiting = []

    def reject(self, scores):
        return scores >= self.threshold

    def _calibrate(self, scores, labels):
        ranks = np.linspace(1 - 2 * self.target, 1, 200)
        controller = BinaryClassificationController(
            lambda column: np.column_stack([1 - column, column]),
            false_positive_rate,
            self.target,
            confidence_level=0.5,
            list_predict_params=np.unique(np.quantile(scores[labels == 0], ranks)),
        )
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(scores, labels.astype(int))
        self.threshold = min(controller.valid_predict_params, default=self.threshold)


PEERS = {
    "fixed threshold": Fixed,
    "crepes": Crepes,
    "MAPIE": Mapie,
    "rolling window": Rolling,
    "textbook ACI": TextbookAci,
}


def run_peer(peer, stream, delay, batch):
    """Return the verdicts, with every label arriving `delay` events late."""
    rejected = np.zeros(len(stream.scores), bool)
    for start in range(0, len(rejected), batch):
        rejected[start : start + batch] = peer.reject(stream.scores[start : start + batch])
        if start >= delay:
            due = slice(start - delay, start - delay + batch)
            peer.learn(stream.scores[due], stream.labels[due], rejected[due])
    return rejected.astype(np.uint8)
