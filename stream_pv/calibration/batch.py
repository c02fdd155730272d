"""Testing many scores at once, each against the windows of its own segment."""

from collections import Counter
from itertools import chain
from operator import call
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.chance import Keys, Purpose, key_of, uniform
from stream_pv.calibration.decisions import Floats, Segments
from stream_pv.calibration.pool import Pool, Tests
from stream_pv.calibration.rule import p_value
from stream_pv.calibration.shared import Shared

# From this many events a segment, numpy's speed repays the cost of calling it.
_WORTH_GROUPING = 24


class Batch:
    """Which tests apply to each event of a batch.

    Attributes
    ----------
    tests
        A `Tests` whose numbers are columns, or scalars if every event has the same.
    segment_keys
        The key of each event's segment.
    """

    def __init__(self, shared: Shared, segments: Segments, only: Pool | None = None) -> None:
        self.tests = shared.tests_for(only)
        self.segment_keys: NDArray[np.uint64] | int = 0
        self.new_segments: dict[str, int] = {}
        self._distinct = [self.tests]
        if segments is None or not len(segments):
            return
        events = Counter(segments)
        keys, self._distinct = [], []
        for name, count in events.items():
            pool = None if name is None else shared.by_name.get(str(name))
            if pool is None and name is not None:
                self.new_segments[str(name)] = count
            keys.append(pool.key if pool else 0 if name is None else key_of(name))
            self._distinct.append(shared.tests_for(pool))
        numbers = dict(zip(events, range(len(events)), strict=True))
        self._which = np.fromiter(map(numbers.__getitem__, segments), np.intp, len(segments))
        self.segment_keys = np.array(keys, np.uint64)[self._which]
        windows0, windows1, *numeric = zip(*self._distinct, strict=True)
        columns: list[Any] = [np.array(column)[self._which] for column in numeric]
        self.tests = Tests(windows0[0], windows1[0], *columns)

    def p_values(
        self, raw: Floats, centred: Floats, keys: Keys, seed: int, empirical: bool
    ) -> tuple[Floats, Floats]:
        tests = self.tests
        below0, up_to0 = self._count(0, np.where(tests.centred0, centred, raw))
        below1, up_to1 = self._count(1, np.where(tests.centred1, centred, raw))
        tied0, tied1 = up_to0 - below0, up_to1 - below1
        draws = uniform(keys, seed, Purpose.TIES) if tied0.any() or tied1.any() else 0.0
        p0 = p_value(tests.n0 - up_to0, tied0, tests.n0, draws, empirical)
        return p0, p_value(below1, tied1, tests.n1, draws, empirical)

    def _count(self, label: int, scores: Floats) -> tuple[Floats, Floats]:
        """For each score, count the scores of a class below it, and those at or below it."""
        windows = [tests.window1 if label else tests.window0 for tests in self._distinct]
        if all(window is windows[0] for window in windows):
            return windows[0].count_many(scores)
        if len(scores) < _WORTH_GROUPING * len(windows):
            counters = np.array([window.count for window in windows], object)[self._which]
            pairs = map(call, counters.tolist(), scores.tolist())
            flat = np.fromiter(chain.from_iterable(pairs), float, 2 * len(scores))
            return flat[::2], flat[1::2]
        below, up_to = np.empty((2, len(scores)))
        groups = np.split(self._which.argsort(), np.bincount(self._which).cumsum()[:-1])
        for window, own in zip(windows, groups, strict=True):
            below[own], up_to[own] = window.count_many(scores[own])
        return below, up_to
