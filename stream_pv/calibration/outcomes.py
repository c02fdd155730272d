"""Outcomes: receipts joined with their labels, packed as rows."""

import struct

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.chance import Purpose, uniform
from stream_pv.calibration.decisions import ACCEPT, RECEIPT, REVIEW, Floats, Table

OUTCOME = np.dtype(
    [
        *RECEIPT.descr,
        ("weight", "<f8"),
        ("delay", "<f4"),  # events decided between the event and its label
        ("sign", "i1"),  # -1 takes back an earlier row
        ("stratum", "u1"),
    ]
)
pack_label = struct.Struct("<dfbx").pack
unpack_entries = struct.Struct("<d8xq24xd4xbx").iter_unpack  # score, position, weight, sign
FIRED_AT = 42  # the offset of the field `fired`
unpack_place = struct.Struct("<16xqQ").unpack_from  # position, segment

# Whether an event gets a label depends on what happened to it: its stratum. The first three
# are named as the verdicts are. Two more hold rows that are not labels of live events.
LIVE_STRATA = 3
HELD_OUT, PRESUMED = 3, 4
STRATA = 5


def strata_of(receipts: Table) -> NDArray[np.uint8]:
    """Say whether each event passed, was blocked or went to review.

    An audited event is a sample of the stratum it would otherwise have been in.
    """
    verdicts = receipts["verdict"]
    held = ~receipts["let_through"] | (receipts["audit"] & (verdicts != ACCEPT))
    strata: NDArray[np.uint8] = held.view(np.uint8) + (held & (verdicts == REVIEW))
    return strata


def outcomes_of(receipts: Table) -> Table:
    """Start a row of weight 1 for each receipt."""
    rows = np.zeros(len(receipts), OUTCOME)
    copy_rows(np.ndarray(len(rows), RECEIPT, rows, strides=rows.strides), np.asarray(receipts))
    rows["weight"], rows["sign"] = 1.0, 1
    return rows


def held_out_outcomes(weights: Floats, first: int, seed: int) -> Table:
    """Start a row for each held-out label, at a random position before the stream."""
    rows = np.zeros(len(weights), OUTCOME)
    numbers = np.arange(first, first + len(weights), dtype=np.uint64)
    rows["position"] = -1 - uniform(numbers, seed, Purpose.TIES) * 2**52
    rows["weight"], rows["sign"], rows["stratum"] = weights, 1, HELD_OUT
    return rows


def with_retractions(
    rows: Table, labels: NDArray[np.uint8], old_labels: NDArray[np.uint8], old_weights: Floats
) -> tuple[Table, NDArray[np.uint8]]:
    """Precede each row with one that takes back its old label. If nothing changed, both weigh 0."""
    changed = (old_labels != labels) | (old_weights != rows["weight"])
    weights = np.column_stack([old_weights, rows["weight"]]) * changed[:, None]
    rows = rows.repeat(2)
    rows["weight"], rows["sign"][::2] = weights.ravel(), -1
    return rows, np.column_stack([old_labels, labels]).ravel()


def live_outcomes(packed: bytearray) -> Table:
    """Unpack the labels of live events, and fill in their strata."""
    rows = np.frombuffer(packed.copy(), OUTCOME)
    rows["stratum"] = strata_of(rows)
    return rows


def without_retractions(rows: Table) -> Table:
    """Drop each row that takes back an earlier one, and that earlier one."""
    keep = rows["sign"] > 0
    if keep.all():
        return rows
    standing: dict[bytes, list[int]] = {}
    for index in np.flatnonzero(np.isin(rows["position"], rows["position"][~keep])).tolist():
        same = standing.setdefault(rows[index].tobytes()[: RECEIPT.itemsize], [])
        if keep[index]:
            same.append(index)
        elif same:
            keep[same.pop()] = False
    return rows.compress(keep)


def newest(positions: NDArray[np.int64], count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` greatest positions."""
    if len(positions) <= count:
        return np.arange(len(positions))
    cut = np.partition(positions, -count)[-count]
    newer, tied = np.flatnonzero(positions > cut), np.flatnonzero(positions == cut)
    return np.concatenate([tied[len(newer) - count :], newer])


def copy_rows(into: Table, rows: Table) -> None:
    """numpy copies structured rows a field at a time, and plain bytes ten times faster."""
    plain = np.dtype((np.void, into.itemsize))
    into.view(plain)[:] = rows.view(plain)
