"""Live rates and the rest of a calibrator's status. Nothing here changes what is decided."""

import copy
import math

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.decisions import ACCEPT, REJECT, STATES, VERDICTS, Floats, Table
from stream_pv.calibration.ledger import BLOCK, DECIDED, Ledger, coverage_of
from stream_pv.calibration.outcomes import (
    HELD_OUT,
    LIVE_STRATA,
    OUTCOME,
    PRESUMED,
    STRATA,
    live_outcomes,
    without_retractions,
)
from stream_pv.calibration.pool import Pool
from stream_pv.calibration.rule import state_of
from stream_pv.calibration.selection import Selection
from stream_pv.calibration.shared import Shared
from stream_pv.calibration.status import ClassStatus, Rate, SegmentStatus, Status
from stream_pv.calibration.track import Track, stretch_of

_Z = 1.959964


def status(shared: Shared) -> Status:
    ledger, selection = _up_to_date(shared)
    pools = shared.pools
    rates = [_rates([pool.tracks[label] for pool in pools], ledger, selection) for label in (0, 1)]
    described = [_describe(shared, pool, own) for pool, *own in zip(pools, *rates, strict=True)]
    confusion = _confusion(shared.overall, ledger, selection)
    return Status(
        target_fpr=shared.aims[0].target or None,
        target_fnr=shared.aims[1].target or None,
        overall=described[0],
        segments=dict(zip(shared.by_name, described[1:], strict=True)),
        confusion={
            (label, name): confusion.item(label, verdict)
            for label in (0, 1)
            for verdict, name in enumerate(VERDICTS)
        },
        coverage=_coverage(ledger, selection),
        selective=_selective(shared.overall, ledger, selection),
        label_delay=_label_delay(shared.overall),
        shift=shared.shift
        if any(t.centred and t.aim.target for t in shared.overall.tracks)
        else 0.0,
        overflowed=shared.overflowed,
    )


def labelled_scores(shared: Shared, segment: str | None) -> tuple[Floats, NDArray[np.int8], Floats]:
    pool = shared.overall if segment is None else shared.by_name.get(segment)
    if pool is None:
        return np.empty(0), np.empty(0, np.int8), np.empty(0)
    ledger, selection = _up_to_date(shared)
    totals = _confusion(pool, ledger, selection, held_out=True).sum(axis=1)
    scores, weights = [], []
    for track, total in zip(pool.tracks, totals, strict=True):
        if track.rolling is None:
            rows, positions = track.recent(_all_rows(track), track.aim.capacity, selection)
            by_stratum = selection.weights(ledger, stretch_of(positions))
            own, heft = rows["score"], rows["weight"] * by_stratum[track.label][rows["stratum"]]
        else:
            own, heft = track.rolling.contents()
        scores.append(own)
        weights.append(heft * (max(total, 1) / heft.sum()) if len(heft) else heft)
    labels = np.repeat(np.array([0, 1], np.int8), [len(own) for own in scores])
    return np.concatenate(scores), labels, np.concatenate(weights)


def _up_to_date(shared: Shared) -> tuple[Ledger, Selection]:
    """Read every label so far, in a copy: the real ledger takes them in at set times."""
    shared.count_receipts()
    ledger = copy.deepcopy(shared.ledger)
    return ledger, shared.read_selection(ledger)


def _all_rows(track: Track) -> Table:
    pending = live_outcomes(track.pending).tobytes()
    return without_retractions(
        np.frombuffer(track.history.packed + pending + track.presumed, OUTCOME)
    )


def _describe(shared: Shared, pool: Pool, rates: list[Rate | None]) -> SegmentStatus:
    tests = shared.tests_for(pool)
    state = state_of(tests.warm, shared.biased or tests.tailless, bool(pool.key) and not tests.own)
    deciding = pool if tests.own else shared.overall
    negatives, positives = (
        ClassStatus(
            _size(track),
            track.aim.capacity,
            0 if track.warm else max(track.aim.needed - _size(track), 1),
            level,
            _threshold(shared, used, level),
            rate,
        )
        for track, used, level, rate in zip(
            pool.tracks, deciding.tracks, (tests.level0, tests.level1), rates, strict=True
        )
    )
    return SegmentStatus(STATES[state], negatives, positives)


def _size(track: Track) -> int:
    """The size of the window, with the labels that it will take in at its next refresh."""
    return track.size if track.rolling else min(track.size + track.waiting, track.aim.capacity)


def _threshold(shared: Shared, track: Track, level: float) -> float | None:
    """The score in the window that one must pass for the test to fire."""
    if not level:
        return None
    n = track.size
    # The most scores that may lie beyond one that fires; 1e-9 forgives the rounding of `level`.
    beyond = level * n - 1e-9 if track.aim.method == "empirical" else level * (n + 1) - 1 + 1e-9
    if beyond < 0:
        return None
    score = track.window.score_at(beyond if track.label else n - beyond)
    if track.centred and shared.frame:
        return float(shared.centred(score, -shared.shift))
    return score


def _sums(rows: Table, label: int, groups: NDArray[np.intp] | int, count: int) -> Floats:
    """For each group and stratum: the weight of the errors, of all rows, and its square."""
    weights = rows["weight"] * rows["sign"]
    wrong = rows["verdict"] == (ACCEPT if label else REJECT)
    cells = groups * STRATA + rows["stratum"].astype(np.intp)
    columns = weights * wrong, weights, weights * rows["weight"]
    sums = [np.bincount(cells, column, count * STRATA) for column in columns]
    return np.array(sums, float).reshape(3, count, STRATA)


def _settled(track: Track, selection: Selection) -> tuple[int, Floats]:
    """Where a track's live rate starts, and the sums of its history from there."""
    basis = track.aim.span, selection.presuming, selection.horizons[track.label]
    if track.summed is None or track.summed[0] != basis:
        rows, positions = track.recent(track.history.rows, track.aim.span, selection)
        start = int(positions.min()) if len(rows) == track.aim.span else -1
        track.summed = basis, start, _sums(rows, track.label, 0, 1)
    return track.summed[1:]


def _rates(tracks: list[Track], ledger: Ledger, selection: Selection) -> list[Rate | None]:
    """The error rates of one class, in the whole stream and then in each segment."""
    label = tracks[0].label
    if selection.blind(label) or (label == 0 and selection.hides_negatives):
        return [None] * len(tracks)
    starts, settled = zip(*(_settled(track, selection) for track in tracks), strict=True)
    rows = live_outcomes(bytearray().join(track.pending for track in tracks))
    groups = np.arange(len(tracks)).repeat([track.waiting for track in tracks])
    positions = rows["position"]
    inside = (positions >= np.take(starts, groups)) & (positions <= selection.horizons[label])
    sums = np.hstack(settled) + _sums(rows.compress(inside), label, groups[inside], len(tracks))
    weights = selection.weights(ledger, selection.ripe - starts[0])[label]
    weights[HELD_OUT] = 0
    weights /= weights[ACCEPT]
    columns = sums[0] @ weights, sums[1] @ weights, sums[2] @ weights**2
    return list(map(_wilson, *(column.tolist() for column in columns)))


def _wilson(errors: float, total: float, squares: float) -> Rate | None:
    if total <= 0 or squares <= 0:
        return None
    rate, n = min(max(errors / total, 0.0), 1.0), total / squares * total
    centre, scale = rate + _Z**2 / (2 * n), 1 + _Z**2 / n
    half = _Z * math.sqrt(rate * (1 - rate) / n + (_Z / (2 * n)) ** 2)
    low, high = (centre - half) / scale, (centre + half) / scale
    return Rate(rate, min(max(low, 0.0), rate), max(min(high, 1.0), rate), n)


def _confusion(pool: Pool, ledger: Ledger, selection: Selection, held_out: bool = False) -> Floats:
    """Weights by class and verdict, over the stretch of stream that both histories cover."""
    # Classes whose labels come at different speeds are each counted back from their own horizon.
    found = [t.recent(_all_rows(t), t.aim.span, selection) for t in pool.tracks]
    leads = [
        0
        if selection.blind(label)
        else min(selection.horizons[label], ledger.frontier) - selection.ripe
        for label in (0, 1)
    ]
    found = [(rows, at - lead) for (rows, at), lead in zip(found, leads, strict=True)]
    full = [
        at.min() for (_, at), t in zip(found, pool.tracks, strict=True) if len(at) == t.aim.span
    ]
    start = int(max(full, default=-(2**62)))
    weights = selection.weights(ledger, selection.ripe - max(start, 0))
    weights[:, PRESUMED] = 0
    weights[:, HELD_OUT] *= held_out
    confusion = np.zeros((2, len(VERDICTS)))
    for label, (rows, positions) in enumerate(found):
        heft = rows["weight"] * weights[label][rows["stratum"]] * (positions >= start)
        confusion[label] = np.bincount(rows["verdict"], heft, len(VERDICTS))
    return confusion


def _selective(pool: Pool, ledger: Ledger, selection: Selection) -> bool:
    weights = selection.weights(ledger, pool.tracks[0].stretch)[:, [ACCEPT, REJECT]]
    return bool(selection.dark.any() or selection.hides_negatives or np.ptp(weights, axis=1).any())


def _coverage(ledger: Ledger, selection: Selection) -> dict[str, float]:
    sums = selection.long_run if ledger.frontier >= BLOCK else ledger.sums.sum(axis=0)
    return {
        name: share
        for name, row, share in zip(VERDICTS, sums, coverage_of(sums).tolist(), strict=True)
        if row[DECIDED] > 0
    }


def _label_delay(pool: Pool) -> float:
    last = b"".join(
        t.history.packed[-500 * OUTCOME.itemsize :] + t.pending for t in pool.tracks[::-1]
    )
    rows = np.frombuffer(last, OUTCOME)
    delays = rows["delay"][rows["stratum"] < LIVE_STRATA][-500:]
    return max(float(np.median(delays)), 0.0) if len(delays) else 0.0
