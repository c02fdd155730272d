"""Decisions, one at a time and in columns, and the receipts that learning needs later."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Table = NDArray[np.void]
Segments = Sequence[str | None] | None

VERDICTS = ("accept", "reject", "review")
ACCEPT, REJECT, REVIEW = range(3)
STATES = ("warming", "ready", "pooled", "biased")
WARMING, READY, POOLED, BIASED = range(4)

# Fields with two values have one for each test: on the negatives, then on the positives.
RECEIPT = np.dtype(
    [
        ("score", "<f8"),
        ("centred", "<f8"),  # the score less the shift of the moment
        ("position", "<i8"),  # in the order of deciding
        ("segment", "<u8"),  # the key of its name; 0 for none
        ("depth", "<u2"),  # the root of p0, scaled: how far among the negatives the score lay
        ("aims", "<f2", 2),  # the targets in force; 0 for a test that was off
        ("rounds", "<u2", 2),  # how often each window had been refreshed
        ("fired", "?", 2),
        ("own", "?"),  # decided by its segment's windows
        ("verdict", "u1"),
        ("audit", "?"),
        ("let_through", "?"),
    ]
)
pack_receipt = struct.Struct("<ddqQH8s2??B??").pack
pack_stamp = struct.Struct("<2e2H").pack  # aims and rounds
MAX_DEPTH = 2**16 - 1


class Decision(msgspec.Struct, gc=False):
    """What was decided about one event. Keep it, and hand it to `learn` with the label.

    `level0` and `level1` are what `p0` and `p1` were compared with, or 0 for a test that was off.
    `n0` and `n1` are the sizes of the windows. `label` is -1 until one has been learned.
    """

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
    packed: bytearray
    label: int = -1
    weight: float = 1.0

    @property
    def receipt(self) -> Table:
        """A view of `packed` as one row of `RECEIPT`."""
        return np.ndarray(1, RECEIPT, self.packed)


@dataclass(slots=True)
class Decisions:
    """A batch of decisions as columns. `verdicts` index `VERDICTS`, and `states` index `STATES`."""

    verdicts: NDArray[np.uint8]
    p0: Floats
    p1: Floats
    states: NDArray[np.uint8]
    audits: NDArray[np.bool_]
    level0: Floats
    level1: Floats
    n0: NDArray[np.int64]
    n1: NDArray[np.int64]
    receipts: Table
    new_segments: dict[str, int]
    """The number of events of each segment that has no windows yet."""
    shift: float

    def __len__(self) -> int:
        return len(self.verdicts)
