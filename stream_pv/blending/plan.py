"""Which two points of the hull to mix, and how to fold them into one p-value.

Everything here speaks of FPR control. FNR control is the same with the classes swapped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stream_pv.evaluation import Curve, Hull, Mix, Vertex
from stream_pv.evaluation.curves import Floats

FEWEST_LABELS = 10
"""A model is not compared with others until it has this many labels of each class."""


@dataclass(frozen=True, slots=True)
class Profile:
    """What one model's labelled scores promise."""

    alone: Vertex
    """Its own operating point at the target."""
    vertices: tuple[Vertex, ...] = ()
    noise: float = 0.0
    """The standard error of its TPR at the target."""

    @classmethod
    def of(
        cls, model: int, target: float, scores: Floats, positive: NDArray[np.bool_], weights: Floats
    ) -> "Profile":
        counted = weights > 0
        negatives, positives = np.bincount(positive[counted], minlength=2).tolist()
        if min(negatives, positives) < FEWEST_LABELS:
            return cls(Vertex(target, 0.0, model))
        curve = Curve.of(scores, positive, weights)
        threshold, matrix = curve.at_fpr(target)
        tpr = matrix.true_positives / curve.positives
        # A threshold that k of n negatives pass is passed by (k + 1) / (n + 1) of new ones.
        vertices = tuple(
            Vertex((v.fpr * negatives + 1) / (negatives + 1), v.tpr, model, v.threshold)
            for v in Hull.of([curve]).vertices[1:-1]
        )
        noise = math.sqrt(abs(tpr * (1 - tpr)) / positives)
        return cls(Vertex(target, tpr, model, threshold), vertices, noise)


class Plan:
    """The mix to use at one target, for each set of models that an event may have scores from."""

    def __init__(self, target: float, profiles: Sequence[Profile]) -> None:
        self.target, self.profiles = target, profiles
        self._mixes: dict[tuple[int, ...], Mix] = {}

    def mix(self, models: tuple[int, ...]) -> Mix:
        """The hull edge around the target, or the best model if the edge gains only noise."""
        if models not in self._mixes:
            profiles = [self.profiles[model] for model in models]
            best = max(profiles, key=lambda profile: profile.alone.tpr)
            edge = Hull.around([v for p in profiles for v in p.vertices]).at_fpr(self.target)
            pays = best.vertices and edge.tpr > best.alone.tpr + best.noise
            self._mixes[models] = edge if pays else Mix(best.alone, best.alone, 0.0)
        return self._mixes[models]

    def follow(self, p_values: Floats, draws: Floats) -> tuple[Floats, NDArray[np.intp]]:
        """Each event's blended p-value and the model it came from. NaN marks a missing model."""
        blended, used = np.empty(len(draws)), np.empty(len(draws), np.intp)
        scored = ~np.isnan(p_values)
        left = np.arange(len(draws))
        while len(left):
            pattern = scored[left[0]]
            alike = (scored[left] == pattern).all(axis=1)
            rows, left = left[alike], left[~alike]
            models = tuple(np.flatnonzero(pattern).tolist())
            mix = self.mix(models)
            # A corner of the hull needs no model, so any can stand in.
            named = [v.model for v in (mix.strict, mix.lax) if v.model is not None] or models[:1]
            lax = draws[rows] < mix.share
            used[rows] = np.where(lax, named[-1], named[0])
            blended[rows] = _squeeze(p_values[rows, used[rows]], lax, mix)
        return blended, used


def _squeeze(p: Floats, lax: NDArray[np.bool_], mix: Mix) -> Floats:
    """Move the p-values between the two points' FPRs to the drawn point's side of the target.

    The result is below the target when the drawn point rejects. For negatives it is uniform
    again, whichever points are mixed, so what was learned about it outlives a change of plan.
    """
    into = p - mix.strict.fpr
    squeezed = np.where(lax, mix.strict.fpr + into * mix.share, mix.fpr + into * (1 - mix.share))
    return np.where((into > 0) & (p <= mix.lax.fpr), squeezed, p)
