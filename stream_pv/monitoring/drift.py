"""A signal that the incoming scores have changed. It informs people and steers nothing."""

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

REFERENCE_SIZE = 500
MAX_BACKLOG = 20_000
DELTA = 1e-5
"""ADWIN's chance of a false alarm at each check. Its default suits shorter streams."""


class Drift:
    """Counts changes in the location or spread of scores, with river's ADWIN.

    ADWIN expects values between 0 and 1, so each score becomes its rank in a reference sample.
    After a change the reference is taken anew: ranks that are all 1 cannot show another.
    """

    def __init__(self) -> None:
        self.detections = 0
        self._backlog: deque[float] = deque(maxlen=MAX_BACKLOG)
        self._reference: NDArray[np.float64] | None = None
        self._new_detector: Callable[[], Any] | None = None
        self._detectors: list[Any] = []
        self._lock = threading.Lock()
        # River takes a second or more to import, which no scrape should wait for.
        self._loader = threading.Thread(target=self.load, name="import-river", daemon=True)

    def load(self) -> None:
        """Import river now. Otherwise that starts in the background once it is needed."""
        from river.drift import ADWIN

        self._new_detector = partial(ADWIN, delta=DELTA)

    def update(self, scores: list[float]) -> None:
        with self._lock:
            self._backlog.extend(scores)
            if self._new_detector is not None:
                self._work_off(self._new_detector)
            elif len(self._backlog) > REFERENCE_SIZE and self._loader.ident is None:
                self._loader.start()

    def _work_off(self, new_detector: Callable[[], Any]) -> None:
        while self._backlog:
            if self._reference is None:
                if len(self._backlog) < REFERENCE_SIZE:
                    return
                self._reference = np.sort([self._backlog.popleft() for _ in range(REFERENCE_SIZE)])
                self._detectors = [new_detector(), new_detector()]
            if self._finds_change(self._reference):
                self.detections += 1
                self._reference = None

    def _finds_change(self, reference: NDArray[np.float64]) -> bool:
        location, spread = self._detectors
        scores = np.array(self._backlog)
        below, through = reference.searchsorted(scores), reference.searchsorted(scores, "right")
        for rank in ((below + through) / (2 * len(reference))).tolist():
            self._backlog.popleft()
            location.update(rank)
            spread.update(abs(2 * rank - 1))
            if location.drift_detected or spread.drift_detected:
                return True
        return False
