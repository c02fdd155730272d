"""How many events were decided, and how many of them got a label, along the stream."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.decisions import Floats, Table
from stream_pv.calibration.outcomes import LIVE_STRATA, strata_of

BLOCK = 256
_EPOCH = 256 * BLOCK

# The sums kept for each stratum of each block. Those from LABELS on have one column a class.
DECIDED, DECIDED_DEPTH, WEIGHTED, LABELS, DEPTH, DEPTH_SQUARED, _COLUMNS = 0, 1, 2, 3, 5, 7, 9

Integers = NDArray[np.int64]


def labels_in(sums: Floats) -> Floats:
    return sums[..., LABELS] + sums[..., LABELS + 1]


def coverage_of(sums: Floats) -> Floats:
    return (labels_in(sums) / np.maximum(sums[:, DECIDED], 1)).clip(max=1)


def count_blocks(receipts: Table) -> tuple[int, NDArray[np.uint32]]:
    """Return the first block that some receipts fall in, and their sums for each block from it."""
    blocks = receipts["position"] // BLOCK
    first = int(blocks.min())
    cells = (blocks - first) * LIVE_STRATA + strata_of(receipts)
    size = (int(blocks.max()) - first + 1) * LIVE_STRATA
    sums = [np.bincount(cells, weights, size) for weights in (None, receipts["depth"])]
    return first, np.column_stack(sums).astype("<u4").reshape(-1, LIVE_STRATA, 2)


@dataclass(slots=True)
class Ledger:
    """Sums over blocks of positions. Older blocks are merged, so memory is logarithmic in age.

    Attributes
    ----------
    clock
        The number of events decided.
    starts
        The first position of each block.
    reach
        By class and stratum, the newest position with a label; -1 before any.
    behind
        By class and stratum, how far its newest labels have lately trailed all the others.
    """

    clock: int = 0
    starts: Integers = field(default_factory=lambda: np.zeros(1, np.int64))
    sums: Floats = field(default_factory=lambda: np.zeros((1, LIVE_STRATA, _COLUMNS)))
    reach: Integers = field(default_factory=lambda: np.full((2, LIVE_STRATA), -1))
    behind: Floats = field(default_factory=lambda: np.zeros((2, LIVE_STRATA)))

    @property
    def frontier(self) -> int:
        """The newest position with a label."""
        return int(self.reach.max())

    def advance(self, clock: int) -> None:
        epoch, self.clock = self.clock // _EPOCH, clock
        if clock // _EPOCH == epoch and clock - self.starts[-1] < BLOCK:
            return
        fresh = np.arange(self.starts[-1] + BLOCK, clock + 1, BLOCK)
        self.starts = np.concatenate([self.starts, fresh])
        self.sums = np.concatenate([self.sums, np.zeros((len(fresh), LIVE_STRATA, _COLUMNS))])
        if clock // _EPOCH > epoch:
            # Blocks double in width as their age doubles.
            ages = np.maximum(clock // _EPOCH - 1 - self.starts // _EPOCH, 0)
            kept = np.flatnonzero(self.starts % (np.int64(BLOCK) << np.frexp(ages)[1]) == 0)
            self.starts, self.sums = self.starts[kept], np.add.reduceat(self.sums, kept)

    def add_decided(self, first: int, sums: NDArray[np.uint32], sign: float = 1.0) -> None:
        blocks = self._blocks_of((first + np.arange(len(sums))) * BLOCK)
        np.add.at(self.sums[:, :, :WEIGHTED], blocks, sign * sums)

    def add_labelled(self, rows: Table, labels: NDArray[np.uint8]) -> None:
        """Count outcomes, given in the order of their arrival."""
        positions, strata = rows["position"].copy(), rows["stratum"].astype(np.intp)
        signs, depths = rows["sign"].astype(float), rows["depth"].astype(float)
        cells = (self._blocks_of(positions) * LIVE_STRATA + strata) * _COLUMNS
        flat = self.sums.reshape(-1)
        np.add.at(flat, cells + WEIGHTED, signs * np.minimum(np.abs(rows["weight"] - 1), 100))
        cells += labels
        for column in (LABELS, DEPTH, DEPTH_SQUARED):
            np.add.at(flat, cells + column, signs)
            signs *= depths

        before, kinds = self.frontier, labels * LIVE_STRATA + strata
        trailing = np.maximum(np.maximum.accumulate(positions), before) - positions
        trailing *= positions > self.reach.take(kinds)
        np.maximum.at(self.reach.reshape(-1), kinds, positions)
        self.behind = np.maximum(self.behind - (self.frontier - before) / 10, 0)
        np.maximum.at(self.behind.reshape(-1), kinds, trailing.astype(float))

    def between(self, start: float, end: float) -> Floats:
        """Sum the blocks from that of `start` up to that of `end`, whose labels may be due yet."""
        first, last = self._blocks_of(np.array([start, end], np.int64)).tolist()
        sums: Floats = self.sums[first:last].sum(axis=0)
        return sums

    def after(self, position: int, start: int, end: int) -> Floats:
        """Like `between`, but only past the block that holds `position`, if that is not -1."""
        later = self.starts[self.starts > position]
        return self.between(max(start, later[0]) if len(later) else end, end)

    def _blocks_of(self, positions: Integers) -> NDArray[np.intp]:
        return np.maximum(self.starts.searchsorted(positions, "right") - 1, 0)
