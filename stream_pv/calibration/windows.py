"""Windows of labelled scores, which say how many of their scores lie below a new one."""

from array import array
from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sortedcontainers import SortedList

from stream_pv.calibration.decisions import Floats
from stream_pv.calibration.outcomes import unpack_entries
from stream_pv.calibration.rule import p_value

Entry = tuple[int, float, float]
"""An event's position, score and weight."""


class FrozenWindow:
    """Scores in a sorted array. Weights are scaled to a mean of 1, so counts may be fractions."""

    def __init__(self, scores: Floats, weights: Floats, label: int = 0) -> None:
        self._label, self._untied = label, array("d")
        self.size = self.effective_size = len(scores)
        self.token = object()  # names the window without keeping it alive
        self.counts: array[float] | None = None
        if self.size and weights.min() < weights.max():
            order = np.lexsort((weights, scores))
            totals = np.concatenate([[0.0], weights[order].cumsum()])
            self.counts = array("d", (totals / totals[-1] * self.size).tobytes())
            self.effective_size = int(totals[-1] ** 2 / (weights[order] ** 2).sum())
        # An `array` is as compact as numpy's, and `bisect` reads it five times faster.
        self.scores = array("d", np.sort(scores).tobytes())

    def untied_p_value(self, score: float) -> float:
        """Look up the conformal p-value of a score. It is 0 if the score ties with another."""
        scores = self.scores
        below = bisect_left(scores, score)
        if below < self.size and scores[below] == score:
            return 0.0
        return (self._untied or self._tabulate())[below]

    def _tabulate(self) -> "array[float]":
        below = np.arange(self.size + 1.0) if self.counts is None else np.frombuffer(self.counts)
        beyond = below if self._label else self.size - below
        self._untied = array("d", p_value(beyond, 0, self.size, 0.0, empirical=False).tobytes())
        return self._untied

    def count(self, score: float) -> tuple[float, float]:
        """Count the scores below `score`, and those at or below it, in O(log n)."""
        scores, counts = self.scores, self.counts
        below = up_to = bisect_left(scores, score)
        if below < self.size and scores[below] == score:
            up_to = bisect_right(scores, score, below)
        return (below, up_to) if counts is None else (counts[below], counts[up_to])

    def count_many(self, queries: Floats) -> tuple[Floats, Floats]:
        scores = np.frombuffer(self.scores)
        below = up_to = _search(scores, queries, "left")
        if self.size and (scores.take(below, mode="clip") == queries).any():
            up_to = _search(scores, queries, "right")
        if self.counts is None:
            return below.astype(float), up_to.astype(float)
        counts = np.frombuffer(self.counts)
        return counts[below], counts[up_to]

    def score_at(self, count: float) -> float:
        """The lowest score with more than `count` at or below it."""
        index = int(count) if self.counts is None else bisect_right(self.counts, count) - 1
        return self.scores[min(max(index, 0), self.size - 1)]


class RollingWindow:
    """The scores of the most recently decided events, exact after every label.

    Updates and queries take O(log n). Unequal weights make the first query after an update O(n).
    """

    def __init__(self, capacity: int, entries: list[Entry], evicted: Entry | None) -> None:
        self.capacity = capacity
        self.evicted = evicted
        self._by_age = SortedList(entries)
        self._scores = SortedList(score for _, score, _ in self._by_age)
        self._weighted = sum(weight != 1 for _, _, weight in self._by_age)
        self._evict()

    @property
    def size(self) -> int:
        return len(self._scores)

    @property
    def effective_size(self) -> int:
        return self._frozen.effective_size if self._weighted else self.size

    def update(self, outcomes: bytes | bytearray) -> None:
        """Add each outcome, or take it back."""
        for score, position, weight, sign in unpack_entries(outcomes):
            entry = position, score, weight
            if sign < 0:
                if entry in self._by_age:
                    self._by_age.remove(entry)
                    self._forget(entry)
            elif self.evicted is None or entry > self.evicted:
                self._by_age.add(entry)
                self._scores.add(score)
                self._weighted += weight != 1
                self._evict()

    def resize(self, capacity: int) -> None:
        self.capacity = capacity
        self._evict()

    def entries(self) -> list[Entry]:
        return list(self._by_age)

    def untied_p_value(self, score: float) -> float:
        """Always 0: the window changes too often to repay a table."""
        return 0.0

    def count(self, score: float) -> tuple[float, float]:
        """Count the scores below `score`, and those at or below it."""
        if self._weighted:
            return self._frozen.count(score)
        below = self._scores.bisect_left(score)
        return below, self._scores.bisect_right(score) if score in self._scores else below

    def count_many(self, queries: Floats) -> tuple[Floats, Floats]:
        if len(queries) * 50 > self.size:
            return self._frozen.count_many(queries)
        # Too few to pay for copying the window into an array.
        counts = np.array([self.count(score) for score in queries.tolist()], float).reshape(-1, 2)
        return counts[:, 0], counts[:, 1]

    def score_at(self, count: float) -> float:
        """The lowest score with more than `count` at or below it."""
        if self._weighted:
            return self._frozen.score_at(count)
        return float(self._scores[min(max(int(count), 0), self.size - 1)])

    def contents(self) -> tuple[Floats, Floats]:
        """The scores and their weights."""
        if not self._weighted:
            return np.fromiter(self._scores, float, self.size), np.ones(self.size)
        entries = np.array(self.entries())
        return entries[:, 1], entries[:, 2]

    @cached_property
    def _frozen(self) -> FrozenWindow:
        return FrozenWindow(*self.contents())

    def _evict(self) -> None:
        self.__dict__.pop("_frozen", None)
        while len(self._by_age) > self.capacity:
            self.evicted = self._by_age.pop(0)
            self._forget(self.evicted)

    def _forget(self, entry: Entry) -> None:
        self.__dict__.pop("_frozen", None)
        self._scores.remove(entry[1])
        self._weighted -= entry[2] != 1


Window = FrozenWindow | RollingWindow


def weighted_quantiles(scores: Floats, weights: Floats, shares: ArrayLike) -> Floats:
    """The lowest scores with these shares of the weight at or below them."""
    if weights.min() < weights.max():
        order = scores.argsort()
        totals = weights[order].cumsum()
        ranks: NDArray[np.intp] = totals.searchsorted(np.multiply(shares, totals[-1]))
        return scores[order[ranks]]
    ranks = np.ceil(np.multiply(shares, len(scores))).astype(np.intp) - 1
    return np.sort(scores)[ranks]


def _search(scores: Floats, queries: Floats, side: Literal["left", "right"]) -> NDArray[np.intp]:
    # Queries in order take the same branches, which saves more time than sorting them costs.
    order = queries.argsort()
    found = np.empty_like(order)
    found[order] = scores.searchsorted(queries[order], side)
    return found
