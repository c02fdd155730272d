"""The shift of each source of events. It is local to whoever decides them, and never stored."""

from collections.abc import Hashable

import numpy as np

from stream_pv.calibration.decisions import Floats
from stream_pv.calibration.shared import Shared
from stream_pv.calibration.shift import STEP, Tracker

# Fitting many steps together is faster, until their arrays outgrow the processor's cache.
_FOLLOWED_AT_ONCE = 24 * STEP


class Sources(dict[Hashable, Tracker]):
    """A new source starts from the shift that was last shared."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared

    def __missing__(self, source: Hashable) -> Tracker:
        return self.setdefault(source, Tracker(self._shared.shift, self._shared.frame))

    def shift(self, source: Hashable) -> float:
        return self.get(source, self._shared).shift

    def follow(self, scores: Floats, source: Hashable) -> Floats:
        """Take the shift out of a source's scores, each by what the scores before it showed."""
        shared, frame = self._shared, self._shared.frame
        centred = scores.copy()
        for start in range(0, len(scores), _FOLLOWED_AT_ONCE):
            tracker, part = self[source], centred[start : start + _FOLLOWED_AT_ONCE]
            shifts, earlier = [tracker.shift], len(tracker.fresh)
            tracker.fresh.frombytes(part.tobytes())
            if len(tracker.fresh) > STEP:
                shifts += tracker.update(shared.template)
            if frame:
                offsets = np.array(list(map(frame.offset, shifts))).repeat(STEP)
                part[:] = frame.remove(part, offsets[earlier : earlier + len(part)])
        return centred
