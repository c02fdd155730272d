"""Testing many scores at once, each against the windows of its own segment."""

from collections import defaultdict
from dataclasses import replace
from itertools import chain, count
from operator import call
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.chance import Keys, Purpose, key_of, uniform
from stream_pv.calibration.decisions import Floats, Segments
from stream_pv.calibration.pool import NUMBERS, Pool
from stream_pv.calibration.rule import p_value
from stream_pv.calibration.shared import Shared
from stream_pv.calibration.windows import FrozenWindow, Window

# From this many events a segment, numpy's speed repays the cost of calling it.
_WORTH_GROUPING = 24
# Below this many events a segment, and from this many in all, one search of them all is faster.
_WORTH_SORTING, _WORTH_SHELVING = 500, 200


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
        self._shared, self._distinct = shared, [self.tests]
        if segments is None or not len(segments):
            return
        numbers: dict[str | None, int] = defaultdict(count().__next__)
        self._which = np.fromiter(map(numbers.__getitem__, segments), np.intp, len(segments))
        keys, self._distinct = [], []
        for name, events in zip(numbers, np.bincount(self._which).tolist(), strict=True):
            pool = None if name is None else shared.by_name.get(str(name))
            if pool is None and name is not None:
                self.new_segments[str(name)] = events
            keys.append(pool.key if pool else 0 if name is None else key_of(name))
            self._distinct.append(shared.tests_for(pool))
        self.segment_keys = np.array(keys, np.uint64)[self._which]
        table = np.frombuffer(b"".join([tests.packed for tests in self._distinct]), NUMBERS)
        columns: dict[str, Any] = {name: table[name][self._which] for name in NUMBERS.names or ()}
        self.tests = replace(self.tests, **columns)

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
        windows: list[Any] = [tests.window(label) for tests in self._distinct]
        first: Window = windows[0]
        if all(window is first for window in windows):
            return first.count_many(scores)
        if isinstance(first, FrozenWindow) and (
            _WORTH_SHELVING <= len(scores) < _WORTH_SORTING * len(windows)
        ):
            shelf = self._shared.shelves[label]
            return shelf.count(windows, self._which, scores, lambda: self._in_use(label))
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

    def _in_use(self, label: int) -> list[Any]:
        return [self._shared.tests_for(pool).window(label) for pool in self._shared.pools]
