"""The labelled events of one class that are worth keeping, in bounded memory."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.chance import Purpose, uniform
from stream_pv.calibration.decisions import Table
from stream_pv.calibration.ledger import Integers
from stream_pv.calibration.outcomes import HELD_OUT, OUTCOME, PRESUMED, newest, without_retractions
from stream_pv.calibration.selection import Selection


@dataclass(slots=True)
class History:
    """Outcomes, packed.

    Where some labels come much later than others, the quick ones wait for the slow ones of their
    time. If too many wait, one event in 2 ** `thinning` is kept, and weighs as much as them all.
    """

    packed: bytearray = field(default_factory=bytearray)
    trimmed_to: int = 0
    thinning: int = 0

    @property
    def rows(self) -> Table:
        """A view, which must be dropped before the next `add`."""
        return np.frombuffer(self.packed, OUTCOME)

    def add(self, arrived: Table, most: int, complete_to: int) -> None:
        """Keep the `most` newest rows up to position `complete_to`, and those waiting beyond it."""
        if self.thinning:
            arrived = self._thinned(arrived, arrived["stratum"] != HELD_OUT, 2.0**self.thinning)
        self.packed += arrived.tobytes()
        if (arrived["sign"] < 0).any():
            self.packed = bytearray(without_retractions(self.rows).data)
        if len(self.rows) > 1.25 * max(most, self.trimmed_to):
            self._trim(most, complete_to)

    def _trim(self, most: int, complete_to: int) -> None:
        rows = self.rows
        positions, presumed = rows["position"].copy(), rows["stratum"] == PRESUMED
        waiting = (positions > complete_to) & ~presumed
        keep = waiting.copy()
        for group in map(np.flatnonzero, (presumed, ~waiting & ~presumed)):
            keep[group[newest(positions[group], most)]] = True
        rows = rows.compress(keep)
        if waiting.sum() > 4 * most:
            self.thinning += 1
            rows = self._thinned(rows, waiting[keep], 2.0)
        elif waiting.sum() < most:
            self.thinning = max(self.thinning - 1, 0)
        self.packed, self.trimmed_to = bytearray(rows.data), len(rows)

    def _thinned(self, rows: Table, among: NDArray[np.bool_], gain: float) -> Table:
        draws = uniform(rows["position"].astype(np.uint64), 0, Purpose.THINNING)
        keep = ~among | (draws < 0.5**self.thinning)
        rows = rows.compress(keep)
        rows["weight"][among[keep]] *= gain
        return rows


def recent(rows: Table, label: int, count: int, selection: Selection) -> tuple[Table, Integers]:
    """A class's newest rows from a time whose labels have all come, and their positions."""
    positions, horizon = rows["position"].copy(), selection.horizons[label]
    presumed = rows["stratum"] == PRESUMED
    if presumed.any() or positions.max(initial=horizon) > horizon:
        # Presumed negatives need no label, so the newest stand beside the newest labels.
        positions -= presumed * selection.unanswered
        usable = np.flatnonzero(np.where(presumed, selection.presuming, positions <= horizon))
        chosen = usable[newest(positions[usable], count)]
    else:
        chosen = newest(positions, count)
    return rows.take(chosen), positions[chosen]
