"""Which labels are slow, and which have stopped or never came."""

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.decisions import ACCEPT, REJECT, Floats
from stream_pv.calibration.ledger import (
    BLOCK,
    DECIDED,
    LABELS,
    Integers,
    Ledger,
    coverage_of,
    labels_in,
)
from stream_pv.calibration.outcomes import LIVE_STRATA
from stream_pv.calibration.rule import Aim

# The chi-squared, or the expected number of missing labels, that is not put down to chance.
SIGNIFICANT = 12.0
# The audit rate that puts one false positive into a window of the default size.
ENOUGH_AUDITS = 0.01


def lags_of(ledger: Ledger) -> Integers:
    """Find the labels that are slow, as against rare or stopped."""
    lags, frontier = np.zeros((2, LIVE_STRATA), np.int64), ledger.frontier
    gaps = np.minimum(frontier - ledger.reach, 2 * ledger.behind).astype(np.int64)
    for label, stratum in np.argwhere((gaps > BLOCK) & (ledger.reach >= 0)).tolist():
        gap = gaps[label, stratum]
        since = ledger.between(frontier - gap, frontier)[stratum]
        before = ledger.between(frontier - 2 * gap, frontier - gap)[stratum]
        expected = since[DECIDED] * before[LABELS + label] / max(before[DECIDED], 1)
        if expected >= SIGNIFICANT and since[DECIDED] - labels_in(since) > expected / 2:
            lags[label, stratum] = gap
    return lags


def without_labels(
    ledger: Ledger, lags: Integers, long_run: Floats, length: int
) -> NDArray[np.bool_]:
    """Find the strata that have gone without a label for longer than chance allows."""
    silent = np.zeros(LIVE_STRATA, bool)
    labels, decided = labels_in(long_run), long_run[:, DECIDED]
    for stratum, reach in enumerate(ledger.reach.max(axis=0).tolist()):
        end = ledger.frontier - int(lags[:, stratum].max())
        missed = ledger.after(reach, end - length, end)[stratum, DECIDED]
        if labels[stratum] > 0:
            coverage = labels[stratum] / max(decided[stratum] - missed, labels[stratum])
        else:
            coverage = labels.sum() / decided.sum()
        silent[stratum] = missed * min(coverage, 0.5) >= SIGNIFICANT
    return silent


def _since_last_negative(ledger: Ledger, stratum: int, lag: int) -> Floats:
    return ledger.after(ledger.reach.item(0, stratum), 0, ledger.frontier - lag)


def passed_negatives_missing(ledger: Ledger, lags: Integers, long_run: Floats) -> bool:
    """Whether labels still come, but none for the negatives that are let through."""
    since = _since_last_negative(ledger, ACCEPT, lags.item(0, ACCEPT))[ACCEPT]
    unlabelled = since[DECIDED] - labels_in(since)
    if found := long_run[ACCEPT, LABELS]:
        coverage = found / max(long_run[ACCEPT, DECIDED] - since[DECIDED], found)
    else:
        coverage = labels_in(long_run).sum() / long_run[:, DECIDED].sum()
    return bool(unlabelled * min(coverage, 0.5) >= SIGNIFICANT)


def blocked_negatives_missing(
    ledger: Ledger, lags: Integers, fpr: Aim, stretch: int, already: bool
) -> bool:
    """Whether false positives have stayed unseen for so long that the window has lost its tail."""
    lag = int(lags.max())
    lately = ledger.between(ledger.frontier - lag - 2 * stretch, ledger.frontier - lag)
    passed, blocked, _ = coverage_of(lately)
    unlabelled = lately[REJECT, DECIDED] * (1 - blocked)
    # A presumption leaves fewer false positives, and must not end for that reason.
    too_few = not already and 2 * unlabelled * passed <= fpr.target * lately[ACCEPT, LABELS]
    if too_few or not unlike(lately, passed)[REJECT]:
        return False
    expected = fpr.target * _since_last_negative(ledger, REJECT, lag)[ACCEPT, LABELS]
    never_seen = ledger.reach[0, REJECT] < 0
    if never_seen and expected * min(blocked, passed) > 2 * SIGNIFICANT * passed:
        return True
    # Real streams have long runs without an error, so wait until the window has turned over twice.
    return bool(expected >= np.clip(2 * fpr.capacity * fpr.target, 2 * SIGNIFICANT, 200))


def unlike(sums: Floats, share: float) -> NDArray[np.bool_]:
    """By stratum, whether its labels are too few or too many to be this share of its events."""
    expected = share * sums[:, DECIDED]
    return (labels_in(sums) - expected) ** 2 > SIGNIFICANT * (expected * (1 - share) + 1)
