"""How many records a step takes, and how often chores come round."""

import time

LARGEST_BATCH = 50_000
SMALLEST_BATCH = 100
STEP_SECONDS = 0.05
"""Unless there is a backlog, records gather this long, since every commit has a fixed cost."""
_WORK_SECONDS = 1.0


class Pace:
    def __init__(self) -> None:
        self._affordable = 1000

    @property
    def most_records(self) -> int:
        return max(SMALLEST_BATCH, min(LARGEST_BATCH, self._affordable))

    def most_events(self, decided_so_far: int) -> int:
        # A young calibration changes fast, and a batch cannot learn from its own labels.
        return max(SMALLEST_BATCH, decided_so_far // 10)

    def record(self, records: int, seconds: float) -> None:
        """Keep a step well inside the transaction timeout, even with a slow model."""
        if records >= SMALLEST_BATCH:
            self._affordable = int(records * _WORK_SECONDS / max(seconds, 1e-6))

    def slow_down(self) -> None:
        """In case the step failed for being too large."""
        self._affordable = min(self._affordable, LARGEST_BATCH) // 2


class Every:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._next = 0.0

    def due(self) -> bool:
        now = time.monotonic()
        if now < self._next:
            return False
        self._next = now + self._seconds
        return True
