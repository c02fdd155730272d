"""Decisions, one at a time and in columns, and the receipts that learning needs later."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

VERDICTS = ("accept", "reject", "review")
ACCEPT, REJECT, REVIEW = range(3)
STATES = ("warming", "ready", "pooled", "biased")
WARMING, READY, POOLED, BIASED = range(4)

RECEIPT = np.dtype(
    [
        ("score", "<f8"),
        ("position", "<i8"),
        ("key", "<u8"),
        ("segment", "<u8"),
        ("verdict", "u1"),
        ("audit", "?"),
        ("let_through", "?"),
    ]
)


@dataclass(slots=True)
class Decision:
    """What was decided about one event. Keep it, and hand it to `learn` with the label."""

    decision: str
    p0: float
    p1: float
    state: str
    audit: bool
    level0: float
    level1: float
    n0: int
    n1: int
    score: float
    let_through: bool
    receipt: NDArray[np.void]
    label: int = -1
    weight: float = 1.0


@dataclass(slots=True)
class Decisions:
    """A batch of decisions as columns. `verdicts` index `VERDICTS`, and `states` index `STATES`."""

    verdicts: NDArray[np.uint8]
    p0: NDArray[np.float64]
    p1: NDArray[np.float64]
    states: NDArray[np.uint8]
    audits: NDArray[np.bool_]
    level0: NDArray[np.float64]
    level1: NDArray[np.float64]
    n0: NDArray[np.int64]
    n1: NDArray[np.int64]
    receipts: NDArray[np.void]
    segment_names: list[str]

    def __len__(self) -> int:
        return len(self.verdicts)
