"""The shift of recent unlabelled scores, which shows drift long before their labels do.

Recent scores are fitted as a mix of the two labelled windows, moved by a shift. A wave of
positives then changes the mix, and leaves the shift alone.
"""

import math
from array import array
from dataclasses import dataclass

import numpy as np

from stream_pv.calibration.decisions import Floats, Table
from stream_pv.calibration.rule import Numbers
from stream_pv.calibration.windows import weighted_quantiles

STEP = 250

_RANKS = (np.arange(24) + 0.5) / 24
_SHARES = np.linspace(0, 1, 51)[:, None]
_FINE_RANKS = (np.arange(100) + 0.5) / 100
FEWEST_SCORES, FEWEST_POSITIVES = 200, 20

# In standard deviations of the negatives. Sampling noise alone is a misfit of about 0.07.
_POOR_FIT, _NO_FIT = 0.25, 2.0
_LEAP = 0.5
_PROOF, _PROOF_DECAY = 0.05, 0.01


@dataclass(frozen=True, slots=True)
class Frame:
    """The scale on which drift is a shift, and where the median negative sits on it.

    `log_odds` is 1 for probabilities, -1 for negated ones, and 0 for scores taken as they are.
    """

    log_odds: int
    anchor: float

    def to_scale(self, scores: Floats) -> Floats:
        if not self.log_odds:
            return scores.clip(-1e100, 1e100)
        inside = (self.log_odds * scores).clip(1e-15, 1 - 1e-15)
        log_odds: Floats = self.log_odds * np.log(inside / (1 - inside))
        return log_odds

    def remove(self, scores: Numbers, offset: Numbers) -> Numbers:
        """Take an `offset` out of scores, in a way that rounds alike for floats and arrays."""
        if not (sign := self.log_odds):
            return scores - offset
        chance = sign * scores
        chance *= (chance > 0.0) & (chance < 1.0)
        moved = chance / (chance + (1.0 - chance) * offset)
        return sign * moved + (scores - sign * chance)

    def offset(self, shift: float) -> float:
        """A shift as it acts on scores: for probabilities, a factor on their odds."""
        return math.exp(self.log_odds * shift) if self.log_odds else shift


@dataclass(frozen=True, slots=True)
class Template:
    """The quantiles that scores would have with no shift, for each share of positives.

    `usual` is the row for the usual share, and `spread` the standard deviation of the negatives.
    """

    frame: Frame
    quantiles: Floats
    usual: int
    spread: float

    @classmethod
    def of(
        cls, negatives: Floats, positives: Floats, frame: Frame, share: float
    ) -> "Template | None":
        """Take each class's `fine_quantiles`, and return None if the negatives have no spread."""
        own = [frame.to_scale(quantiles) for quantiles in (negatives, positives)]
        low, median, high = own[0][[16, 50, 84]].tolist()
        if high - low < 1e-100:
            return None
        points = np.sort(np.concatenate(own))
        below0, below1 = (np.interp(points, each, _FINE_RANKS, 0, 1) for each in own)
        # Row i climbs from 2i to 2i + 1, so that one interpolation inverts them all.
        rows = 2 * np.arange(len(_SHARES))[:, None]
        mixed = (below0 + _SHARES * (below1 - below0) + rows).ravel()
        quantiles = np.interp(_RANKS + rows, mixed, np.tile(points, len(_SHARES)))
        # Without the anchor, a bias in the fit would be learned by the windows and added again.
        usual = round(share * (len(_SHARES) - 1))
        return cls(frame, quantiles - median + frame.anchor, usual, (high - low) / 2)

    def fit(self, quantiles: Floats) -> tuple[Floats, Floats]:
        """For each row of quantiles and share of positives, the best shift and its misfit.

        The misfit is in units of `spread`.
        """
        gaps = self.frame.to_scale(quantiles)[:, None] - self.quantiles
        shifts = gaps.sum(axis=-1) / len(_RANKS)
        gaps -= shifts[..., None]
        return shifts, np.sqrt(np.vecdot(gaps, gaps) / len(_RANKS)) / self.spread


def frame_for(negatives: Table, positives: Table) -> Frame | None:
    """Choose the frame, once the negatives are enough to show it."""
    if len(negatives) < FEWEST_SCORES:
        return None
    scores = np.concatenate([negatives["score"], positives["score"]])
    low, high = float(scores.min()), float(scores.max())
    log_odds = (low >= 0 and high <= 1) - (low >= -1 and high <= 0)
    quantiles = Frame(log_odds, 0.0).to_scale(fine_quantiles(negatives))
    return Frame(log_odds, float(quantiles[len(_FINE_RANKS) // 2]))


def ranked(scores: Floats) -> Floats:
    """The quantiles of some scores, or of each row of them."""
    # `take` keeps each row contiguous, so that its sums round alike however many rows there are.
    places = (_RANKS * scores.shape[-1]).astype(np.intp)
    quantiles: Floats = np.sort(scores).take(places, axis=-1)
    return quantiles


def stepped(quantiles: Floats) -> Numbers:
    """Whether scores pile up on a few values. Such scores do not slide."""
    return (quantiles[..., 1:] == quantiles[..., :-1]).sum(axis=-1) > len(_RANKS) / 4


def fine_quantiles(sample: Table) -> Floats:
    return weighted_quantiles(sample["centred"], sample["weight"].copy(), _FINE_RANKS)


class Tracker:
    """The shift of one source of events, fitted anew to each `STEP` of its scores."""

    def __init__(self, shift: float, frame: Frame | None) -> None:
        self.shift = shift
        self.offset = frame.offset(shift) if frame else None
        self.fresh = array("d")
        self._case_for_a_leap = 0.0

    def update(self, template: Template | None) -> list[float]:
        """Use up the whole steps that a fresh score follows, and return the shift after each."""
        count = (len(self.fresh) - 1) // STEP
        steps = np.frombuffer(self.fresh[: count * STEP]).reshape(count, STEP)
        del self.fresh[: count * STEP]
        if template is None:
            return [self.shift] * count
        quantiles, after = ranked(steps), []
        fits = zip(stepped(quantiles).tolist(), *template.fit(quantiles), strict=True)
        for stuck, shifts, misfit in fits:
            if not stuck:
                self._move(template, shifts, misfit)
            after.append(self.shift)
        return after

    def _move(self, template: Template, shifts: Floats, misfit: Floats) -> None:
        moves = (shifts - self.shift) / template.spread
        # A tie goes to the smaller move, and one past what the usual mix explains is suspect.
        low, high = sorted([0.0, moves.item(template.usual)])
        suspect = moves - np.minimum(np.maximum(moves, low), high)
        cost = misfit + 0.01 * np.abs(moves) + 0.2 * suspect**2
        # A flood of positives looks much like a leap upwards, so a leap has to be proved.
        best, modest = cost.argmin(), (cost + (moves > _LEAP)).argmin()
        self._case_for_a_leap += cost.item(modest) - cost.item(best) - _PROOF_DECAY
        self._case_for_a_leap = max(self._case_for_a_leap, 0.0)
        if self._case_for_a_leap < _PROOF:
            best = modest
        else:
            self._case_for_a_leap = 0.0
        # Positives of a new kind fit badly, and must not raise the threshold.
        if misfit.item(best) < (_POOR_FIT if moves.item(best) > 0 else _NO_FIT):
            self.shift = shifts.item(best)
            self.offset = template.frame.offset(self.shift)
