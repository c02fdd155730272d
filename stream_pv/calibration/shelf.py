"""Many windows in one array, so that numpy can search a different one for each event."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.decisions import Floats
from stream_pv.calibration.windows import FrozenWindow

Indices = NDArray[np.intp]


class Shelf:
    """Copies of windows, end to end: the scores, infinity, and any weighted counts.

    A copy is made when a window is first searched. Those of replaced windows stay until the
    shelf is full, and then it starts afresh.
    """

    def __init__(self) -> None:
        self._values = np.empty(0)
        self._used = 0
        self._starts: dict[object, int] = {}

    def count(
        self,
        windows: Sequence[FrozenWindow],
        which: Indices,
        queries: Floats,
        in_use: Callable[[], Iterable[FrozenWindow]],
    ) -> tuple[Floats, Floats]:
        """Return `windows[i].count(query)` for each `i` of `which` and its query.

        `in_use` lists all the windows that the shelf should have room for.
        """
        starts = np.array(self._place(windows, in_use))[which]
        sizes = np.array([window.size for window in windows])[which]
        values, ends = self._values, starts + sizes
        below = self._search(starts, ends, queries, np.less)
        up_to = below.copy()
        if len(tied := np.flatnonzero(values[below] == queries)):
            up_to[tied] = self._search(below[tied], ends[tied], queries[tied], np.less_equal)
        found = np.array([below, up_to])
        counts = (found - starts).astype(float)
        weighted = np.array([window.counts is not None for window in windows])
        if weighted.any():
            counts = np.where(weighted[which], values.take(found + sizes + 1, mode="clip"), counts)
        return counts[0], counts[1]

    def _search(self, starts: Indices, ends: Indices, queries: Floats, before: np.ufunc) -> Indices:
        """Bisect for all queries in step: find the first score that is not `before` each."""
        at = starts.copy()
        for bit in reversed(range(int((ends - starts).max()).bit_length())):
            probes = np.minimum(at + (2**bit - 1), ends)
            at += before(self._values.take(probes), queries) * 2**bit
        return at

    def _place(
        self, windows: Sequence[FrozenWindow], in_use: Callable[[], Iterable[FrozenWindow]]
    ) -> list[int]:
        missing = {window for window in windows if window.token not in self._starts}
        if self._used + sum(map(_length, missing)) > len(self._values):
            self._values = np.empty(sum(map(_length, set(in_use()))) * 3 // 2)
            self._used, self._starts, missing = 0, {}, set(windows)
        for window in missing:
            start = self._starts[window.token] = self._used
            self._used += _length(window)
            place = self._values[start : self._used]
            np.concatenate([window.scores, [np.inf], window.counts or []], out=place)
        return [self._starts[window.token] for window in windows]


def _length(window: FrozenWindow) -> int:
    return window.size + 1 + len(window.counts or ())
