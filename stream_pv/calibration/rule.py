"""The p-value formula and the decision rule, written once for scalars and arrays."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from stream_pv.calibration.decisions import BIASED, POOLED, READY

METHODS = ("adaptive", "conformal", "empirical")

# Each is a number, or an array with one for each event.
Numbers = Any

_MOST_SCORES = 1_000_000


def p_value(beyond: Numbers, tied: Numbers, n: Numbers, draw: Numbers, empirical: bool) -> Numbers:
    """The p-value of a score with `beyond` of a window's `n` scores past it and `tied` equal to it.

    One division, correctly rounded, so that 29 / 100 is no more than a target of 0.29.
    """
    if empirical:
        empty = n == 0
        return (beyond + tied + empty) / (n + empty)
    return (beyond + draw * tied + 1) / (n + 1)


def judge(
    p0: Numbers, p1: Numbers, level0: Numbers, level1: Numbers, otherwise: Numbers, empirical: bool
) -> tuple[Numbers, Numbers, Numbers]:
    """Return the verdict, and whether each test fired. `otherwise` stands if neither did."""
    fired0, fired1 = (p0 < level0, p1 < level1) if empirical else (p0 <= level0, p1 <= level1)
    # When both fire, either answer keeps both promises: the smaller p-value for its level wins.
    rejected = fired0 > (fired1 & (p1 * level0 < p0 * level1))
    return rejected + ((fired0 | fired1) == 0) * otherwise, fired0, fired1


def state_of(warm: Numbers, biased: Numbers, pooled: Numbers) -> Numbers:
    """The index in `STATES`, where `warming` is 0."""
    sound = READY + pooled * (POOLED - READY)
    return warm * (sound + biased * (BIASED - sound))


@dataclass(frozen=True, slots=True)
class Aim:
    """What is asked of one class's test. A target of 0 turns the test off.

    Attributes
    ----------
    needed
        The smallest window that supports the target.
    capacity
        The most scores in the window.
    span
        The labels that the live rate is counted over.
    """

    target: float
    method: str
    confidence: float | None
    needed: int
    capacity: int
    span: int

    @classmethod
    def at(
        cls, target: float | None, method: str, window: int | None, confidence: float | None
    ) -> "Aim":
        if target is None:
            return cls(0.0, method, confidence, 0, window or 2000, 10_000)
        needed = labels_needed(target, confidence)
        # Enough for 100 errors in the window and 500 in the live rate.
        capacity = window or max(2000, math.ceil(min(100 / target, _MOST_SCORES)))
        span = max(10_000, math.ceil(min(500 / target, _MOST_SCORES)))
        return cls(target, method, confidence, needed, capacity, span)

    def for_segment(self) -> "Aim":
        """There may be a thousand segments, so each counts its live rate over fewer labels."""
        return replace(self, span=self.span // 5)

    @property
    def kept(self) -> int:
        return max(self.capacity, self.span)

    @property
    def follows_shift(self) -> bool:
        # The confidence bound is a statement about scores as they came.
        return self.method == "adaptive" and self.confidence is None

    def ceiling(self, n: int, confidence: float) -> float:
        """The highest level that `confidence` allows on `n` scores."""
        return confident_rank(n, self.target, confidence) / (n + (self.method != "empirical"))


def labels_needed(target: float, confidence: float | None) -> int:
    """The fewest scores with which a test can fire.

    >>> labels_needed(0.05, None), labels_needed(0.05, 0.95)
    (19, 59)
    """
    target = max(target, 1e-15)
    n = max(1, math.ceil(1 / target) - 2)
    while 1 / (n + 1) > target:
        n += 1
    if confidence is None:
        return n
    return max(n, math.ceil(math.log1p(-confidence) / math.log1p(-target)))


@lru_cache(maxsize=4096)
def confident_rank(n: int, target: float, confidence: float) -> int:
    """The greatest k such that the k-th most extreme of `n` scores is a safe threshold.

    It errs more often than `target` with probability P(Binomial(n, target) < k)
    (Tong, Feng and Li, 2018).
    """
    from scipy.special import bdtr

    return bisect_right(range(n), 1 - confidence, key=lambda below: bdtr(below, n, target))
