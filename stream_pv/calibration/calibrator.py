"""The calibrator: decides events at a target error rate and learns from their labels."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sortedcontainers import SortedList

from stream_pv.calibration.chance import Keys, Purpose, key_of, uniform
from stream_pv.calibration.decisions import (
    ACCEPT,
    POOLED,
    READY,
    RECEIPT,
    REJECT,
    REVIEW,
    STATES,
    VERDICTS,
    WARMING,
    Decision,
    Decisions,
)
from stream_pv.calibration.status import ClassStatus, Rate, SegmentStatus, Status

METHODS = ("adaptive", "conformal", "empirical")


class _Window:
    def __init__(self) -> None:
        self.scores = SortedList()
        self.by_age = SortedList()

    def add(self, entry: tuple[int, int, float, int], capacity: int) -> None:
        self.by_age.add(entry)
        self.scores.add(entry[2])
        while len(self.scores) > capacity:
            self.scores.remove(self.by_age.pop(0)[2])

    def discard(self, entry: tuple[int, int, float, int]) -> None:
        if entry in self.by_age:
            self.by_age.remove(entry)
            self.scores.remove(entry[2])


class Calibrator:
    """Turn scores into decisions at a target false-positive or false-negative rate."""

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
        self.method, self.window, self.confidence = method, window, confidence
        self.audit_rate, self.seed = audit_rate, seed
        self.fallback_threshold, self.max_segments = fallback_threshold, max_segments
        self._windows = {0: (_Window(), _Window())}
        self._names: dict[str, int] = {}
        self._clock = 0
        self.retarget(target_fpr, target_fnr)

    def retarget(self, target_fpr: float | None, target_fnr: float | None) -> None:
        """Aim at new targets, keeping the scores."""
        self.target_fpr = 0.05 if target_fpr is None and target_fnr is None else target_fpr
        self.target_fnr = target_fnr
        self._levels = (self.target_fpr or 0.0, target_fnr or 0.0)
        self._needed = [math.ceil(1 / t - 1 - 1e-9) if t else 0 for t in self._levels]
        self._capacity = self.window or max(2000, 100 * max(self._needed))

    def _p(self, window: _Window, score: float, label: int, u: float) -> float:
        n = len(window.scores)
        left, right = window.scores.bisect_left(score), window.scores.bisect_right(score)
        beyond = left if label else n - right
        if self.method == "empirical":
            return float((beyond + right - left) / n) if n else 1.0
        return float((beyond + u * (right - left) + 1) / (n + 1))

    def _warm(self, segment: int) -> bool:
        return segment in self._windows and all(
            len(w.scores) >= n for w, n in zip(self._windows[segment], self._needed, strict=True)
        )

    def _decide(self, score: float, key: int, name: str | None, action: int, at: int) -> Decision:
        if not math.isfinite(score):
            raise ValueError(f"a score must be finite, not {score}")
        segment = 0 if name is None else key_of(name)
        own = self._warm(segment)
        windows = self._windows[segment if own else 0]
        state = READY if own else POOLED if self._warm(0) else WARMING
        u = uniform(key, self.seed, Purpose.TIES)
        p0, p1 = (self._p(windows[label], score, label, u) for label in (0, 1))
        level0, level1 = self._levels
        n0, n1 = (len(w.scores) for w in windows)
        strict = self.method == "empirical"
        reject = n0 >= self._needed[0] and (p0 < level0 if strict else p0 <= level0)
        accept = n1 >= self._needed[1] and (p1 < level1 if strict else p1 <= level1)
        if state == WARMING and self.fallback_threshold is not None:
            verdict = REJECT if score >= self.fallback_threshold else ACCEPT
        elif reject and not (accept and p1 * level0 < p0 * level1):
            verdict = REJECT
        elif accept or not level1:
            verdict = ACCEPT
        else:
            verdict = REVIEW if level0 or state == WARMING else REJECT
        audit = uniform(key, self.seed, Purpose.AUDIT) < self.audit_rate
        through = action == 0 if action >= 0 else audit or verdict == ACCEPT
        receipt = np.array([(score, at, key, segment, verdict, audit, through)], RECEIPT)
        return Decision(
            VERDICTS[verdict],
            p0,
            p1,
            STATES[state],
            audit,
            level0,
            level1,
            n0,
            n1,
            score,
            through,
            receipt,
        )

    def decide(
        self,
        score: float,
        id: str | int | None = None,
        segment: str | None = None,
        *,
        action: bool | None = None,
        key: int | None = None,
    ) -> Decision:
        """Decide one event."""
        if key is None:
            key = self._clock if id is None else key_of(id)
        self._admit(segment)
        self._clock += 1
        return self._decide(score, key, segment, -1 if action is None else action, self._clock - 1)

    def decide_many(
        self,
        scores: ArrayLike,
        keys: Keys,
        segments: Sequence[str | None] | None = None,
        actions: NDArray[np.int8] | None = None,
        source: Hashable = None,
    ) -> Decisions:
        """Decide a batch without changing shared state."""
        rows = [
            self._decide(
                score,
                int(keys[i]),
                None if segments is None else segments[i],
                -1 if actions is None else int(actions[i]),
                self._clock + i,
            )
            for i, score in enumerate(np.asarray(scores, float).tolist())
        ]

        def column(name: str) -> Any:
            return np.array([getattr(row, name) for row in rows])

        return Decisions(
            np.array([VERDICTS.index(row.decision) for row in rows], np.uint8),
            column("p0"),
            column("p1"),
            np.array([STATES.index(row.state) for row in rows], np.uint8),
            column("audit"),
            column("level0"),
            column("level1"),
            column("n0"),
            column("n1"),
            np.concatenate([row.receipt for row in rows]),
            [] if segments is None else [n for n in dict.fromkeys(segments) if n is not None],
        )

    def record_action(self, decision: Decision, blocked: bool) -> None:
        """Say what really happened to an event, before its label is learned."""
        decision.receipt["let_through"] = decision.let_through = not blocked

    def record_actions(self, decisions: Decisions, blocked: NDArray[np.bool_]) -> None:
        """Say what really happened to a batch, before its tally is taken."""
        decisions.receipts["let_through"] = ~blocked

    def tally(self, decisions: Decisions) -> bytes:
        """Summarise a batch for `observe`."""
        return msgspec.msgpack.encode((len(decisions), decisions.segment_names))

    def observe(self, tally: bytes) -> None:
        """Count a batch of decisions into shared state."""
        count, names = msgspec.msgpack.decode(tally)
        self._clock += count
        for name in names:
            self._admit(name)

    def _admit(self, name: str | None) -> None:
        if name is not None and name not in self._names and len(self._names) < self.max_segments:
            self._names[name] = key_of(name)
            self._windows[key_of(name)] = (_Window(), _Window())

    def learn(self, decision: Decision, label: int, weight: float = 1.0) -> None:
        """Learn an event's label, or correct it."""
        self.learn_many(decision.receipt, [label], [weight], [decision.label], [decision.weight])
        decision.label, decision.weight = label, weight

    def learn_many(
        self,
        receipts: NDArray[np.void],
        labels: ArrayLike,
        weights: ArrayLike,
        previous_labels: ArrayLike | None = None,
        previous_weights: ArrayLike | None = None,
    ) -> None:
        """Learn a batch of labels. A previous label of -1 means none."""
        new = np.asarray(labels).tolist()
        old = [-1] * len(new) if previous_labels is None else np.asarray(previous_labels).tolist()
        for row, label, previous in zip(receipts.tolist(), new, old, strict=True):
            if label not in (0, 1):
                raise ValueError(f"a label must be 0 or 1, not {label!r}")
            score, position, key, segment, verdict, *_ = row
            for known in {0, segment} & self._windows.keys():
                if previous >= 0:
                    self._windows[known][previous].discard((position, key, score, verdict))
                self._windows[known][int(label)].add(
                    (position, key, score, verdict), self._capacity
                )

    def fit(
        self, scores: ArrayLike, labels: ArrayLike, segments: Sequence[str | None] | None = None
    ) -> None:
        """Warm-start from held-out scores."""
        receipts = np.zeros(np.size(scores), RECEIPT)
        receipts["score"], receipts["position"], receipts["verdict"] = scores, self._clock - 1, 3
        receipts["key"] = np.random.default_rng(self.seed).permutation(len(receipts))
        if segments is not None:
            for name in dict.fromkeys(segments):
                self._admit(name)
            receipts["segment"] = [0 if name is None else key_of(name) for name in segments]
        self.learn_many(receipts, labels, np.ones(len(receipts)))

    def p_values(
        self, scores: ArrayLike, segment: str | None = None
    ) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return p0 and p1 for each score, changing nothing."""
        size = np.size(scores)
        decisions = self.decide_many(scores, np.arange(size, dtype=np.uint64), [segment] * size)
        return decisions.p0, decisions.p1

    def labelled_scores(
        self, segment: str | None = None
    ) -> tuple[NDArray[np.float64], NDArray[np.int8], NDArray[np.float64]]:
        """Return the scores, labels and weights in the live windows."""
        sides = [w.scores for w in self._windows[0 if segment is None else self._names[segment]]]
        labels = np.repeat(np.array([0, 1], np.int8), [len(side) for side in sides])
        return np.array([*sides[0], *sides[1]]), labels, np.ones(len(labels))

    def status(self) -> Status:
        """Describe the calibrator now."""

        def side(window: _Window, label: int) -> ClassStatus:
            made = [entry[3] for entry in window.by_age if entry[3] < 3]
            rate = None
            if n := len(made):
                value = made.count(ACCEPT if label else REJECT) / n
                half = 1.96 * math.sqrt(value * (1 - value) / n + 0.96 / n**2)
                low, high = ((value + 1.92 / n + d) / (1 + 3.84 / n) for d in (-half, half))
                rate = Rate(value, low, high, n)
            size, level = len(window.scores), self._levels[label]
            rank = int(level * (size + 1))
            threshold = window.scores[rank - 1 if label else -rank] if rank else None
            needed = max(0, self._needed[label] - size)
            return ClassStatus(size, self._capacity, needed, level, threshold, rate)

        def segment(key: int) -> SegmentStatus:
            state = "ready" if self._warm(key) else "pooled" if self._warm(0) else "warming"
            return SegmentStatus(state, *map(side, self._windows[key], (0, 1)))

        confusion = {
            (label, name): float(sum(e[3] == v for e in self._windows[0][label].by_age))
            for label in (0, 1)
            for v, name in enumerate(VERDICTS)
        }
        segments = {name: segment(key) for name, key in self._names.items()}
        return Status(
            self.target_fpr, self.target_fnr, segment(0), segments, confusion, {}, 0, 0, 0
        )

    def dump(self) -> bytes:
        """Serialise the shared state."""
        windows = {key: [list(w.by_age) for w in pair] for key, pair in self._windows.items()}
        return msgspec.msgpack.encode((0, self._clock, self._names, windows))

    def load(self, data: bytes) -> None:
        """Replace the shared state with a dump."""
        version, self._clock, self._names, windows = msgspec.msgpack.decode(data)
        if version != 0:
            raise ValueError(f"unknown calibration format {version}")
        self._windows = {key: (_Window(), _Window()) for key in windows}
        for key, pair in windows.items():
            for window, entries in zip(self._windows[key], pair, strict=True):
                for entry in entries:
                    window.add(tuple(entry), self._capacity)
