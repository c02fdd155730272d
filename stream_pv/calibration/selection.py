"""Which events get labels, inferred from the ledger, and the weights that undo the choice.

The chance of a label may depend on an event's stratum and on its class. Comparing labels with
decisions shows the first. The second shows in whether a stratum's labelled events lie deeper
among the negatives than its events do as a whole.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration.decisions import ACCEPT, REJECT, REVIEW, Floats
from stream_pv.calibration.ledger import (
    DECIDED,
    DECIDED_DEPTH,
    DEPTH,
    DEPTH_SQUARED,
    LABELS,
    WEIGHTED,
    Integers,
    Ledger,
    coverage_of,
    labels_in,
)
from stream_pv.calibration.outcomes import LIVE_STRATA, PRESUMED, STRATA
from stream_pv.calibration.rule import Aim
from stream_pv.calibration.silence import (
    SIGNIFICANT,
    blocked_negatives_missing,
    lags_of,
    passed_negatives_missing,
    unlike,
    without_labels,
)

_RATIOS = np.geomspace(1e-3, 1e3, 139)
# The long run is this many times the stretch of stream that a window covers.
_LONG_RUN = 20
_NO_LIMIT = 2**62


@dataclass(frozen=True, slots=True)
class Selection:
    """What is known of the way labels come.

    Attributes
    ----------
    horizons
        By class, the newest position that a window may hold.
    complete_to
        By class, the position up to which slow labels have come as well as quick ones.
    ripe
        The position up to which labels and decisions can be compared.
    unanswered
        The number of events decided since the time whose negatives have their labels.
    dark
        By stratum, whether its events get no labels.
    silent_at
        By stratum, the newest labelled position when it was last found to get none.
    ratios
        By stratum, how many times likelier a negative is to be labelled than a positive.
    long_run
        The ledger's sums, by stratum, over a long stretch up to `ripe`.
    """

    horizons: Sequence[int] = (_NO_LIMIT, _NO_LIMIT)
    complete_to: Sequence[int] = (_NO_LIMIT, _NO_LIMIT)
    ripe: int = 0
    unanswered: int = 0
    dark: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(LIVE_STRATA, bool))
    silent_at: Integers = field(default_factory=lambda: np.full(LIVE_STRATA, -1))
    ratios: Floats = field(default_factory=lambda: np.ones(LIVE_STRATA))
    long_run: Floats = field(default_factory=lambda: Ledger().sums[0])

    @property
    def presuming(self) -> bool:
        """Whether some events are held back and never labelled, and so are taken for negatives."""
        return bool(self.dark[REJECT] or self.dark[REVIEW])

    def blind(self, label: int) -> bool:
        """Whether a class lacks labels in a way that no presumption makes safe."""
        return bool(self.dark.any() if label else self.dark[ACCEPT])

    @property
    def neglects_blocked(self) -> bool:
        """Whether blocked events get labels less often than those let through."""
        passed, blocked, _ = coverage_of(self.long_run)
        return bool(blocked < passed and unlike(self.long_run, passed)[REJECT])

    def without_blocked(self) -> "Selection":
        """The same, for a segment whose blocked events get no labels."""
        return replace(self, dark=self.dark | (np.arange(LIVE_STRATA) == REJECT))

    @property
    def hides_negatives(self) -> bool:
        """Whether some stratum has labels on positives alone, and on a smaller share of events."""
        sums = self.long_run
        one_sided = (sums[:, LABELS] == 0) & (labels_in(sums) > 0) & ~self.dark
        return bool((one_sided & unlike(sums, coverage_of(sums).max())).any())

    def positive_share(self) -> float | None:
        """The share of positives among events in the long run; None without labels."""
        positives = self.long_run[:, LABELS + 1] * self.ratios
        found = self.long_run[:, LABELS] + positives
        decided = self.long_run[:, DECIDED] * (found > 0)
        if not decided.any():
            return None
        return float(np.average(positives / np.maximum(found, 1e-9), weights=decided).clip(0, 1))

    def revised(self, ledger: Ledger, stretch: int, fpr: Aim, audited: bool) -> "Selection":
        """Read the ledger. `stretch` is the number of events that a window covers."""
        stretch = max(stretch, 2000)
        frontier, length = ledger.frontier, _LONG_RUN * stretch
        sums = ledger.between(frontier - length, frontier)
        if _all_labelled(sums):
            return Selection(ripe=frontier, long_run=sums)

        lags, reach = lags_of(ledger), ledger.reach.max(axis=0)
        silent = without_labels(ledger, lags, sums, length)
        # Labels on positives alone say nothing of the FPR. Audits bring labels of both classes.
        if fpr.target:
            silent[ACCEPT] |= passed_negatives_missing(ledger, lags, sums)
            silent[REJECT] |= not audited and blocked_negatives_missing(
                ledger, lags, fpr, stretch, self.presuming
            )
            reach = np.where(silent, np.minimum(reach, self.horizons[1]), reach)
        # The quick labels of a time of presuming were not kept, so it lasts until they have been.
        held_back = np.arange(LIVE_STRATA) != ACCEPT
        dark = silent | held_back & (lags[0] > 0) & (ledger.reach[0] < self.silent_at)
        limits = np.where(lags > 0, frontier - lags, _NO_LIMIT)
        # One-sided labels would drag a threshold without limit, so its window stands still.
        limits[0, ACCEPT] = ledger.reach[0, ACCEPT] if silent[ACCEPT] else limits[0, ACCEPT]
        limits[1, silent] = reach[silent]
        usable = limits[0, ~dark].min(initial=limits[0, ACCEPT]), limits[1].min()
        ripe = frontier - int(lags[:, ~dark].max(initial=0))
        sums = ledger.between(ripe - length, ripe)
        return Selection(
            horizons=list(map(int, usable)),
            complete_to=limits.min(axis=1).tolist(),
            ripe=ripe,
            unanswered=ledger.clock - frontier + int(lags[0, ~dark].max(initial=0)),
            dark=dark,
            silent_at=np.where(silent, frontier, self.silent_at),
            ratios=_ratios(sums * ~dark[:, None]),
            long_run=sums,
        )

    def weights(self, ledger: Ledger, stretch: int) -> Floats:
        """By class and stratum, the weight of a label in the latest `stretch` events.

        A class's weights are all equal unless its labels are significantly selective.
        """
        weights = np.ones((2, STRATA))
        if _all_labelled(self.long_run):
            return weights
        lit = (labels_in(self.long_run) > 0) & (self.long_run[:, DECIDED] > 0) & ~self.dark
        long_run, ratios = self.long_run[lit], self.ratios[lit]
        # Weights that come with the labels are the sampling design, known better than inferred.
        if not lit.any() or long_run[:, WEIGHTED].sum() > 0.05 * labels_in(long_run).sum():
            return weights
        recent = ledger.between(self.ripe - stretch, self.ripe)[lit]
        worth = np.column_stack([np.ones(len(ratios)), ratios])
        found = [(sums[:, LABELS:DEPTH] * worth).sum(axis=1) for sums in (long_run, recent)]
        decided = long_run[:, DECIDED], recent[:, DECIDED]
        # The long run counts for a few labels, which steadies a stratum that has hardly any.
        prior = 3 * found[0] / labels_in(long_run)
        coverage = (found[1] + prior) / (decided[1] + prior * decided[0] / found[0])
        # With only positives labelled, the rest of a stratum may be negatives, not missed labels.
        coverage[recent[:, LABELS] == 0] = coverage.max()
        overall = np.average(coverage, weights=decided[0])
        spread = (long_run[:, LABELS:DEPTH] * worth**2).sum(axis=1) / found[0]
        if np.ptp(ratios) or any(
            _uneven(*pair, spread) for pair in zip(found, decided, strict=True)
        ):
            weights[:, np.flatnonzero(lit)] = worth.T * overall / coverage
        else:
            weights[1] = ratios[0]
        weights[0, PRESUMED] = overall
        return weights


def _all_labelled(sums: Floats) -> bool:
    totals = sums.sum(axis=0)
    return bool(labels_in(totals) >= 0.999 * totals[DECIDED])


def _uneven(found: Floats, decided: Floats, spread: Floats) -> bool:
    """Whether labels are shared among the strata otherwise than events are."""
    expected = decided * found.sum() / max(decided.sum(), 1)
    return bool(((found - expected) ** 2 > SIGNIFICANT * spread * (expected + 1)).any())


def _ratios(long_run: Floats) -> Floats:
    """Choose, for each stratum, the simplest ratio of the classes' chances that fits its depths."""
    chosen = np.ones(LIVE_STRATA)
    lit = (labels_in(long_run) > 0) & (long_run[:, DECIDED] > 0)
    if not lit.any():
        return chosen
    sums = long_run[lit]
    decided, labels = sums[:, DECIDED, None], sums[:, LABELS:DEPTH]
    depths, squares = sums[:, DEPTH:DEPTH_SQUARED], sums[:, DEPTH_SQUARED:]

    # Two explanations are simple: selection by stratum alone, and by class alone.
    scale = np.sqrt(decided)
    by_class = np.linalg.lstsq(labels / scale, scale)[0].ravel()
    simple = [1.0, by_class[1] / by_class[0]] if by_class.min() > 0 and len(sums) > 1 else [1.0]
    ratios = np.concatenate([simple, _RATIOS])
    worth = np.array([np.ones(len(ratios)), ratios])

    mean = sums[:, DECIDED_DEPTH, None] / decided
    found = labels @ worth
    variance = (squares - 2 * mean * depths + mean**2 * labels) @ worth**2
    # However many labels there are, a depth that is 1% off proves nothing.
    variance += (0.01 * mean * found) ** 2 + 1
    misfit = ((depths - mean * labels) @ worth) ** 2 / variance
    # No class has more labels than events.
    misfit[(decided / found * np.minimum(ratios, 1) < 0.9) & (ratios != 1)] = np.inf

    cost = SIGNIFICANT * (np.arange(len(ratios)) >= len(simple))
    cost[1] += 1
    common = (misfit.sum(axis=0) + cost).argmin()
    apart = misfit[:, common] - misfit.min(axis=1) > SIGNIFICANT
    chosen[lit] = ratios[np.where(apart, misfit.argmin(axis=1), common)]
    return chosen
