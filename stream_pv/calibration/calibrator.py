"""The calibrator: decides events at a target error rate and learns from their labels."""

from collections.abc import Hashable
from math import floor, isfinite, isnan, sqrt

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from stream_pv.calibration import checks, describe, snapshot
from stream_pv.calibration.batch import Batch
from stream_pv.calibration.chance import Keys, Purpose, key_of, uniform
from stream_pv.calibration.decisions import (
    ACCEPT,
    MAX_DEPTH,
    RECEIPT,
    STATES,
    VERDICTS,
    Decision,
    Decisions,
    Floats,
    Segments,
    Table,
    pack_receipt,
)
from stream_pv.calibration.outcomes import (
    held_out_outcomes,
    outcomes_of,
    pack_label,
    unpack_place,
    with_retractions,
)
from stream_pv.calibration.pool import Tests
from stream_pv.calibration.rule import METHODS, Aim, Numbers, judge, p_value, state_of
from stream_pv.calibration.shared import Shared, Tally
from stream_pv.calibration.shift import STEP
from stream_pv.calibration.silence import ENOUGH_AUDITS
from stream_pv.calibration.sources import Sources
from stream_pv.calibration.status import Status


class Calibrator:
    """Turn scores into decisions at a target false-positive or false-negative rate.

    A higher score means more likely positive, and `reject` means predicted positive.

    Parameters
    ----------
    target_fpr, target_fnr
        The share of negatives that may be rejected, and of positives that may be accepted.
        With both, events that are safe for neither get `review`. With neither, the FPR is 0.05.
    method
        `adaptive` corrects for drift and for late or selective labels. `conformal` and
        `empirical` test against a plain rolling window.
    window
        The most scores kept for each class; by default 100 / target, and at least 2,000.
    confidence
        The probability with which a window's threshold is to be within the target.
    audit_rate
        The share of decisions marked `audit`, to be labelled whatever was decided.
    seed
        Varies the draws that break ties and choose audits.
    fallback_threshold
        While warming, reject scores at or above this and accept the rest.
    max_segments
        Segments after this many share the windows of the whole stream.

    Examples
    --------
    >>> calibrator = Calibrator(target_fpr=0.05)
    >>> calibrator.fit(scores=range(99), labels=[0] * 99)
    >>> decision = calibrator.decide(96.5, id="e1")
    >>> decision.decision, decision.p0, decision.state
    ('reject', 0.03, 'ready')
    >>> calibrator.learn(decision, label=1)
    """

    def __init__(
        self,
        target_fpr: float | None = None,
        target_fnr: float | None = None,
        *,
        method: str = "adaptive",
        window: int | None = None,
        confidence: float | None = None,
        audit_rate: float = 0.0,
        seed: int = 0,
        fallback_threshold: float | None = None,
        max_segments: int = 1000,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
        if window is not None and not (window >= 1 and window % 1 == 0):
            raise ValueError(f"window must be a whole number, at least 1, not {window!r}")
        checks.check_share("confidence", confidence)
        if not 0 <= audit_rate <= 1:
            raise ValueError(f"audit_rate must be from 0 to 1, not {audit_rate!r}")
        if fallback_threshold is not None and isnan(fallback_threshold):
            raise ValueError("fallback_threshold must be a number, not NaN")
        if max_segments < 0:
            raise ValueError(f"max_segments cannot be negative, as {max_segments!r} is")
        self.method, self.window, self.confidence = method, window and int(window), confidence
        self.audit_rate, self.seed = audit_rate, int(seed)
        self.fallback_threshold, self.max_segments = fallback_threshold, max_segments
        self._empirical = method == "empirical"
        audited = audit_rate >= ENOUGH_AUDITS
        self._shared = Shared(self._aim_at(target_fpr, target_fnr), max_segments, audited)
        self._sources = Sources(self._shared)
        self._next_position = 0

    @property
    def target_fpr(self) -> float | None:
        return self._shared.aims[0].target or None

    @property
    def target_fnr(self) -> float | None:
        return self._shared.aims[1].target or None

    def retarget(self, target_fpr: float | None, target_fnr: float | None) -> None:
        """Aim at new targets, keeping the scores and the steering."""
        self._shared.retarget(self._aim_at(target_fpr, target_fnr))

    def decide(
        self,
        score: float,
        id: str | int | None = None,
        segment: str | None = None,
        *,
        action: bool | None = None,
        key: int | None = None,
    ) -> Decision:
        """Decide one event.

        `action` is True if the event was really blocked, where another system does the blocking.
        `key` may stand in for `id`, when `key_of(id)` is known already.
        """
        if type(score) is not float or not isfinite(score):
            score = checks.checked_score(score)
        shared = self._shared
        position = shared.clock
        if key is None:
            key = position if id is None else key_of(id)
        if segment is None:
            segment_key, tests = 0, shared.overall.cached or shared.overall.tests()
        else:
            segment_key = key_of(segment)
            tests = shared.tests_for(shared.admit(str(segment), 1))

        tracker = self._sources[None]
        tracker.fresh.append(score)
        if len(tracker.fresh) > STEP:
            tracker.update(shared.template)
        frame, offset = shared.frame, tracker.offset
        centred = score if frame is None or offset is None else frame.remove(score, offset)
        score0, score1 = centred if tests.centred0 else score, centred if tests.centred1 else score
        p0, p1 = tests.window0.untied_p_value(score0), tests.window1.untied_p_value(score1)
        if not (p0 and p1):
            p0, p1 = self._counted_p_values(tests, score0, score1, int(key))
        verdict, level0, level1 = tests.otherwise, tests.level0, tests.level1
        if not tests.warm and self.fallback_threshold is not None:
            verdict = bool(score >= self.fallback_threshold)
        fired0 = fired1 = False
        if p0 <= level0 or p1 <= level1:
            verdict, fired0, fired1 = judge(p0, p1, level0, level1, verdict, self._empirical)

        audit = bool(self._audited(int(key))) if self.audit_rate else False
        let_through = audit or verdict == ACCEPT if action is None else not action
        receipt = bytearray(
            pack_receipt(score, centred, position, segment_key, floor(sqrt(p0) * MAX_DEPTH),
                         tests.stamp, fired0, fired1, tests.own, verdict, audit, let_through)
        )  # fmt: skip
        shared.note(receipt, tracker.shift)
        state, pooled = tests.state, segment is not None and not tests.own
        if pooled or shared.biased:
            state = STATES[state_of(tests.warm, shared.biased or tests.tailless, pooled)]
        return Decision(
            VERDICTS[verdict], p0, p1, state, audit, level0, level1, tests.n0, tests.n1,
            score, let_through, receipt,
        )  # fmt: skip

    def decide_many(
        self,
        scores: ArrayLike,
        keys: Keys,
        segments: Segments = None,
        actions: NDArray[np.int8] | None = None,
        source: Hashable = None,
    ) -> Decisions:
        """Decide a batch. Shared state changes only when its `tally` is given to `observe`.

        `keys` are `keys_of(ids)`. An action is 1 for blocked, 0 for let through and -1 for
        unknown. Each `source`, such as an input partition, has its own estimate of the shift.
        """
        raw, keys = checks.checked_scores(scores), np.asarray(keys, np.uint64)
        size, shared = len(raw), self._shared
        checks.check_lengths(size, keys=keys, segments=segments, actions=actions)
        batch = Batch(shared, segments)
        tests = batch.tests
        centred = self._sources.follow(raw, source)
        p0, p1 = batch.p_values(raw, centred, keys, self.seed, self._empirical)
        otherwise: Numbers = tests.otherwise
        if self.fallback_threshold is not None:
            otherwise = np.where(tests.warm, otherwise, raw >= self.fallback_threshold)
        verdicts, *fired = judge(p0, p1, tests.level0, tests.level1, otherwise, self._empirical)
        audits = self._audited(keys) if self.audit_rate else np.zeros(size, bool)
        let_through = audits | (verdicts == ACCEPT)
        if actions is not None:
            let_through = np.where(np.less(actions, 0), let_through, np.equal(actions, 0))

        start = max(shared.clock, self._next_position)
        self._next_position = start + size
        receipts = np.empty(size, RECEIPT)
        receipts["score"], receipts["centred"] = raw, centred
        receipts["position"] = np.arange(start, start + size)
        receipts["segment"], receipts["own"] = batch.segment_keys, tests.own
        receipts["depth"] = np.sqrt(p0) * MAX_DEPTH
        receipts["aims"].T[0], receipts["aims"].T[1] = (
            np.float16(tests.aim0),
            np.float16(tests.aim1),
        )
        receipts["rounds"].T[0], receipts["rounds"].T[1] = tests.rounds0, tests.rounds1
        receipts["fired"].T[0], receipts["fired"].T[1] = fired
        receipts["verdict"], receipts["audit"] = verdicts, audits
        receipts["let_through"] = let_through
        pooled = np.greater(batch.segment_keys != 0, tests.own)
        return Decisions(
            verdicts.astype(np.uint8),
            p0,
            p1,
            np.full(size, state_of(tests.warm, shared.biased | tests.tailless, pooled), np.uint8),
            audits,
            np.full(size, tests.level0, float),
            np.full(size, tests.level1, float),
            np.full(size, tests.n0, np.int64),
            np.full(size, tests.n1, np.int64),
            receipts,
            batch.new_segments,
            self._sources.shift(source),
        )

    def p_values(self, scores: ArrayLike, segment: str | None = None) -> tuple[Floats, Floats]:
        """Return p0 and p1 for each score, changing nothing. Ties are drawn by array index."""
        raw, shared = checks.checked_scores(np.ravel(scores)), self._shared
        batch = Batch(
            shared, None, shared.by_name.get(str(segment)) if segment is not None else None
        )
        centred = shared.centred(raw, self._sources.shift(None))
        keys = np.arange(len(raw), dtype=np.uint64)
        p0, p1 = batch.p_values(raw, centred, keys, self.seed, self._empirical)
        return p0.reshape(np.shape(scores)), p1.reshape(np.shape(scores))

    def record_action(self, decision: Decision, blocked: bool) -> None:
        """Say what really happened to an event, before its label is learned."""
        self._shared.record_action(decision.receipt, blocked)
        decision.let_through = not blocked

    def record_actions(self, decisions: Decisions, blocked: NDArray[np.bool_]) -> None:
        """Say what really happened to a batch, before its tally is taken."""
        decisions.receipts["let_through"] = np.logical_not(blocked)

    def tally(self, decisions: Decisions) -> bytes:
        """Summarise a batch for `observe`, here or on another worker."""
        tally = self._shared.tally(decisions.receipts, decisions.new_segments, decisions.shift)
        return msgspec.msgpack.encode(tally)

    def observe(self, tally: bytes) -> None:
        """Count a batch of decisions into shared state, before its labels are learned."""
        self._shared.observe(msgspec.msgpack.decode(tally, type=Tally))

    def learn(self, decision: Decision, label: int | str, weight: float = 1.0) -> None:
        """Learn an event's label. A repeat counts once, and a new label replaces the old one.

        `weight` is the number of events that this label stands for.
        """
        if type(label) is not int or not 0 <= label <= 1:
            label = checks.checked_label(label)
        if type(weight) is not float or weight != 1.0:
            weight = checks.checked_weight(weight)
        shared, receipt = self._shared, decision.packed
        position, segment = unpack_place(receipt)
        delay = shared.clock - 1 - position
        if decision.label >= 0:
            if label == decision.label and weight == decision.weight:
                return
            if decision.weight >= checks.LIGHTEST:
                retraction = receipt + pack_label(decision.weight, delay, -1)
                shared.learn(retraction, decision.label, segment)
        if weight >= checks.LIGHTEST:
            shared.learn(receipt + pack_label(weight, delay, 1), label, segment)
        decision.label, decision.weight = label, weight

    def learn_many(
        self,
        receipts: Table,
        labels: ArrayLike,
        weights: ArrayLike,
        previous_labels: ArrayLike | None = None,
        previous_weights: ArrayLike | None = None,
    ) -> None:
        """Learn a batch of labels. Each replaces its previous label, unless that is -1."""
        new, heft = checks.checked_labels(labels), checks.checked_weights(weights)
        checks.check_lengths(
            len(receipts), labels=new, weights=heft, previous_labels=previous_labels
        )
        rows = outcomes_of(receipts)
        rows["weight"], rows["delay"] = heft, self._shared.clock - 1 - rows["position"]
        if previous_labels is not None and (known := np.greater_equal(previous_labels, 0)).any():
            given = 1.0 if previous_weights is None else previous_weights
            old_heft = checks.checked_weights(np.where(known, given, 0))
            rows, new = with_retractions(
                rows, new, checks.checked_labels(previous_labels), old_heft
            )
        counted = rows["weight"] >= checks.LIGHTEST
        self._shared.learn_many(rows.compress(counted), new[counted])

    def fit(
        self,
        scores: ArrayLike,
        labels: ArrayLike,
        segments: Segments = None,
        weights: ArrayLike | None = None,
    ) -> None:
        """Add held-out scores, for a warm start.

        They count as older than any live event, and in a random order among themselves, so that
        a window too small for them all holds a fair sample, however they were sorted or split.
        """
        raw, known = checks.checked_scores(scores), checks.checked_labels(labels)
        heft = np.ones(len(raw)) if weights is None else checks.checked_weights(weights)
        checks.check_lengths(len(raw), labels=known, segments=segments, weights=heft)
        shared = self._shared
        rows = held_out_outcomes(heft, shared.held_out, self.seed)
        rows["score"] = raw
        rows["centred"] = shared.centred(raw, shared.shift)
        if segments is not None:
            pools = {s: shared.admit(str(s), 0) for s in dict.fromkeys(segments) if s is not None}
            keys: dict[str | None, int] = {name: pool.key for name, pool in pools.items() if pool}
            rows["segment"] = np.array([keys.get(name, 0) for name in segments], np.uint64)
        counted = rows["weight"] >= checks.LIGHTEST
        shared.fit(rows.compress(counted), known[counted])

    def status(self) -> Status:
        """Describe the calibrator now."""
        return describe.status(self._shared)

    def labelled_scores(
        self, segment: str | None = None
    ) -> tuple[Floats, NDArray[np.int8], Floats]:
        """Return the scores, labels and weights in the windows, with the classes' true shares."""
        return describe.labelled_scores(self._shared, segment)

    def dump(self) -> bytes:
        """Serialise the shared state."""
        return snapshot.dump(self._shared)

    def load(self, data: bytes) -> None:
        """Replace the shared state with a dump, keeping this calibrator's settings and targets."""
        self._shared = snapshot.load(data, self._shared)
        self._sources = Sources(self._shared)
        self._next_position = 0

    def _aim_at(self, fpr: float | None, fnr: float | None) -> tuple[Aim, Aim]:
        checks.check_share("target_fpr", fpr)
        checks.check_share("target_fnr", fnr)
        if fpr is None and fnr is None:
            fpr = 0.05
        settings = self.method, self.window, self.confidence
        return Aim.at(fpr and float(fpr), *settings), Aim.at(fnr and float(fnr), *settings)

    def _counted_p_values(
        self, tests: Tests, score0: float, score1: float, key: int
    ) -> tuple[float, float]:
        below0, up_to0 = tests.window0.count(score0)
        below1, up_to1 = tests.window1.count(score1)
        tied0, tied1 = up_to0 - below0, up_to1 - below1
        draw = uniform(key, self.seed, Purpose.TIES) if tied0 or tied1 else 0.0
        p0 = p_value(tests.n0 - up_to0, tied0, tests.n0, draw, self._empirical)
        return p0, p_value(below1, tied1, tests.n1, draw, self._empirical)

    def _audited(self, keys: Numbers) -> Numbers:
        return uniform(keys, self.seed, Purpose.AUDIT) < self.audit_rate
