"""One class of one segment: its labelled history, the window drawn from it, and its level."""

from functools import cached_property

import numpy as np

from stream_pv.calibration.decisions import ACCEPT, REJECT, Floats, Table
from stream_pv.calibration.history import History, recent
from stream_pv.calibration.ledger import Integers, Ledger
from stream_pv.calibration.outcomes import OUTCOME, PRESUMED, live_outcomes
from stream_pv.calibration.rule import Aim
from stream_pv.calibration.selection import Selection
from stream_pv.calibration.shift import FEWEST_SCORES, Frame, fine_quantiles, ranked, stepped
from stream_pv.calibration.silence import SIGNIFICANT
from stream_pv.calibration.steering import Steering
from stream_pv.calibration.windows import FrozenWindow, RollingWindow, Window

SAMPLE = np.dtype([("score", "<f8"), ("centred", "<f8"), ("weight", "<f8")])


class Track:
    """Labels wait in `pending`, and a refresh moves them to the history and draws a new sample.

    Refreshes come after set numbers of labels, so the state never depends on how labels were
    batched. `adaptive` tests against the sample. The other methods keep a `RollingWindow`.

    Attributes
    ----------
    room, patience
        The labels, or the errors, still to come before the next refresh.
    stretch
        The number of events that the sample covers.
    tailless
        Whether this segment's false positives get no labels, though those of others do.
    """

    def __init__(self, label: int, aim: Aim, overall: bool) -> None:
        self.label, self.overall = label, overall
        self.aim = aim if overall else aim.for_segment()
        self.pending = bytearray()
        self.presumed = bytearray()
        self.history = History()
        self.steering = Steering()
        self.seen = self.rounds = self.stretch = self.room = self.patience = self.presumed_until = 0
        self.tailless = False
        self._schedule()
        self.sample: Table = np.empty(0, SAMPLE)
        self.rolling = None if aim.method == "adaptive" else RollingWindow(aim.capacity, [], None)
        self.summed: tuple[object, int, Floats] | None = None  # a cache for the live rate

    @property
    def waiting(self) -> int:
        return len(self.pending) // OUTCOME.itemsize

    @property
    def size(self) -> int:
        return len(self.sample) if self.rolling is None else self.rolling.size

    @property
    def warm(self) -> bool:
        return self.size >= self.aim.needed

    @property
    def centred(self) -> bool:
        """Whether the shift is taken out. Labels must first have shown that it does no harm."""
        return self.aim.follows_shift and self.steering.trust > 0

    @cached_property
    def window(self) -> Window:
        if self.rolling is not None:
            return self.rolling
        scores = self.sample["centred" if self.centred else "score"]
        return FrozenWindow(scores, self.sample["weight"], self.label)

    @cached_property
    def quantiles(self) -> Floats:
        return fine_quantiles(self.sample)

    def level(self) -> float:
        """What this class's p-value is compared with; 0 while the test is off."""
        aim = self.aim
        if not aim.target or not self.warm:
            return 0.0
        level = aim.target
        if self.rolling is None:
            level = max(self.steering.level(level), 1 / (self.size + 1))
        if aim.confidence is None:
            return level
        return min(level, aim.target, aim.ceiling(self.window.effective_size, aim.confidence))

    def retarget(self, aim: Aim) -> None:
        self.aim = aim if self.overall else aim.for_segment()
        self.room = max(1, min(self.room, self._step() - self.waiting))
        if self.rolling is not None:
            self.rolling.resize(aim.capacity)

    def presume(self, rows: bytes) -> None:
        """Take unlabelled events for negatives at the next refresh."""
        self.presumed += rows
        del self.presumed[: -self.aim.kept * OUTCOME.itemsize]

    def refresh(
        self, ledger: Ledger, selection: Selection, frame: Frame | None, held_out: bytes = b""
    ) -> None:
        """Take in what is pending, draw the sample anew, and steer."""
        learned = self.waiting
        arrived = b"".join([live_outcomes(self.pending).tobytes(), held_out, self.presumed])
        self.history.add(
            np.frombuffer(arrived, OUTCOME), self.aim.kept, selection.complete_to[self.label]
        )
        self.pending.clear()
        self.presumed.clear()
        self.seen += learned + len(held_out) // OUTCOME.itemsize
        self.summed = None
        self._schedule()

        rows, positions = self.recent(self.history.rows, self.aim.capacity, selection)
        self.stretch = stretch_of(positions)
        by_stratum = selection.weights(ledger, self.stretch)[self.label]
        if not (self.overall or self.label):
            self.tailless = self._lacks_errors(rows, by_stratum, selection)
        weights = rows["weight"] * by_stratum.take(rows["stratum"])
        self.sample = np.empty(len(rows), SAMPLE)
        self.sample["score"], self.sample["centred"] = rows["score"], rows["centred"]
        self.sample["weight"] = weights
        self.__dict__.pop("window", None)
        self.__dict__.pop("quantiles", None)
        self.rounds = (self.rounds + 1) % 2**16
        if held_out and self.overall:
            self.steering.presume_trust()  # A model with held-out scores has stopped learning.
        steerable = self.aim.target and self.rolling is None and not selection.blind(self.label)
        if selection.presuming:
            self.presumed_until = ledger.clock
        if learned and steerable:
            # Decisions made under a presumption since dropped were strict on purpose.
            self._steer(rows, weights, since=0 if selection.presuming else self.presumed_until)
            if (
                frame
                and self.aim.follows_shift
                and self.rounds % 4 == 0
                and self.size >= FEWEST_SCORES
            ):
                self._weigh_shift(frame, by_stratum)

    def recent(self, rows: Table, count: int, selection: Selection) -> tuple[Table, Integers]:
        own = selection.without_blocked() if self.tailless else selection
        return recent(rows, self.label, count, own)

    def _lacks_errors(self, negatives: Table, by_stratum: Floats, selection: Selection) -> bool:
        """Whether a segment's labels show no false positive, where many were due."""
        own = negatives["own"] & (negatives["stratum"] != PRESUMED)
        if negatives["fired"][own, 0].any() or not selection.neglects_blocked:
            return False
        labelled = min(by_stratum[ACCEPT] / by_stratum[REJECT], 1)
        due = labelled * negatives["aims"][own, 0].sum(dtype=float)
        return self.tailless or bool(due >= 2 * SIGNIFICANT)

    def _schedule(self) -> None:
        self.room = self._step()
        # A burst of errors brings the refresh forward.
        self.patience = max(10, round(2 * self.room * self.aim.target))

    def _step(self) -> int:
        """The number of labels from the last refresh to the next."""
        if self.overall:
            step = self.seen // 16
        else:
            step = max(self.seen // 3 if self.aim.target else self.seen, 16)
        if self.seen < self.aim.needed:
            step = min(step, self.aim.needed - self.seen)
        # A refresh copies the history, which must stay a small cost for each label.
        longest = max(self.aim.capacity // 4, min(self.aim.kept // 100, self.aim.capacity), 64)
        return max(1, min(step, longest))

    def _steer(self, rows: Table, weights: Floats, since: int) -> None:
        aims = rows["aims"][:, self.label].astype(float)
        ages = np.uint16(self.rounds) - rows["rounds"][:, self.label]
        mine = (rows["own"] != self.overall) & (aims > 0) & (rows["position"] >= since)
        if mine.any():
            errors = (rows["fired"][:, self.label] - aims) * mine
            # A young window's few errors count no more, each, than those of a full one.
            maturity = min(1.0, len(rows) / min(self.aim.capacity, 100 / self.aim.target))
            excess = maturity * float((weights * errors).sum() / weights.sum())
            self.steering.integrate(excess, self.aim.target, float(ages[mine].mean()))

    def _weigh_shift(self, frame: Frame, by_stratum: Floats) -> None:
        if stepped(ranked(self.sample["score"])):
            self.steering.distrust()
            return
        rows, side = self.history.rows, -1 if self.label else 1
        rows = (
            rows if (shifted := rows["score"] != rows["centred"]).all() else rows.compress(shifted)
        )
        if len(rows) >= FEWEST_SCORES:
            raw, centred = (side * frame.to_scale(rows[name]) for name in ("score", "centred"))
            # Unweighted, selective labels would favour whichever scores made the decisions.
            weights = rows["weight"] * by_stratum.take(rows["stratum"])
            self.steering.weigh(raw, centred, weights, self.aim.target, presume=self.overall)


def stretch_of(positions: Integers) -> int:
    """The number of events from the oldest of some rows to the newest. Held-out ones are at 0."""
    return int(np.ptp(positions.clip(min=0))) if len(positions) else 0
