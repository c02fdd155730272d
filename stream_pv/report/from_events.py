"""A report on a file: exact curves over all labelled rows, and the decisions a stream would get."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_pv.calibration import VERDICTS
from stream_pv.calibration.decisions import WARMING
from stream_pv.engine.policy import Policy, Scoring
from stream_pv.engine.versions import Versions
from stream_pv.records.batches import UNKNOWN, Events
from stream_pv.report.inputs import Group, Inputs, Sample, live_inputs
from stream_pv.report.numbers import Report, build_report
from stream_pv.report.track import Track, add_up, confusion_of

MAX_GROUPS = 1000

Columns = dict[str, NDArray[Any]]


def report_from_events(
    batches: Iterable[Events],
    policy: Policy,
    scoring: Scoring,
    title: str,
    held_out: Iterable[Events] = (),
) -> Report:
    """Decide the events in order, learning each label soon after, and report on the result.

    Unlabelled events are decided too, since their scores tell the calibrator about drift.
    `held_out` events warm-start their model version.
    """
    run = _Run(policy, scoring)
    if seeds := [_columns(events, scoring.sign) for events in held_out]:
        run.fit(_joined(seeds))
    for block in _blocks(_columns(events, scoring.sign) for events in batches):
        run.step(block)
    return build_report(run.inputs(title))


class _Run:
    def __init__(self, policy: Policy, scoring: Scoring) -> None:
        self._scoring = scoring
        self._deciders = Versions(policy, scoring)
        self._scores = _LabelledScores(len(scoring.names))
        self._segments, self._versions = _Breakdown(), _Breakdown()
        self._by_row = Track()
        self._by_time: Track | None = Track()
        self._rows, self._time_reached = 0, -np.inf

    def fit(self, held_out: Columns) -> None:
        labelled = _some(held_out, held_out["labels"] != UNKNOWN)
        for name, rows in _by_version(labelled):
            part = _some(labelled, rows)
            self._deciders.use(name).decider.fit(
                self._shaped(part), part["labels"], _names(part["segments"])
            )

    def step(self, block: Columns) -> None:
        size = len(block["keys"])
        block |= {"p0": np.empty(size), "p1": np.empty(size), "verdicts": np.empty(size, np.uint8)}
        block["numbers"] = self._rows + 1 + np.arange(size)
        self._rows += size
        for name, rows in _by_version(block):
            decided = self._decide_and_learn(name, _some(block, rows))
            for column, values in zip(("verdicts", "p0", "p1"), decided, strict=True):
                block[column][rows] = values

        # Times make the better axis, unless some are missing or the file is not in their order.
        if not block["times"].max() >= self._time_reached:
            self._by_time = None
        self._time_reached = block["times"].min()
        known = _some(block, block["labels"] != UNKNOWN)
        outcomes = {name: known[name] for name in ("labels", "verdicts", "p0", "p1", "weights")}
        for track, x in ((self._by_row, "numbers"), (self._by_time, "times")):
            if track is not None:
                track.add(**outcomes, x=known[x])
        self._segments.add(known["segments"], known)
        self._versions.add(known["versions"], known)
        self._scores.add(known)

    def inputs(self, title: str) -> Inputs:
        *_, latest = self._deciders
        at_the_end = live_inputs(
            title,
            self._scoring.names,
            latest.decider,
            self._by_time or self._by_row,
            lower_is_positive=self._scoring.lower_is_positive,
            x_is_time=self._by_time is not None,
        )
        return replace(
            at_the_end,
            live=False,
            models=dict(zip(self._scoring.names, self._scores.samples(), strict=True)),
            confusion=self._by_row.confusion(),
            segments=self._segments.groups(),
            versions=self._versions.groups(),
        )

    def _decide_and_learn(self, name: str | None, part: Columns) -> list[NDArray[Any]]:
        version = self._deciders.use(name)
        decider = version.decider
        made = decider.decide_many(
            self._shaped(part), part["keys"], _names(part["segments"]), part["actions"]
        )
        decider.observe(decider.tally(made))
        known = part["labels"] != UNKNOWN
        if known.any():
            decider.learn_many(made.receipts[known], part["labels"][known], part["weights"][known])
            version.labels += int(known.sum())
        return [made.verdicts, *np.where(made.states == WARMING, np.nan, [made.p0, made.p1])]

    def _shaped(self, part: Columns) -> NDArray[np.float64]:
        return part["scores"] if len(self._scoring.names) > 1 else part["scores"][:, 0]


class _LabelledScores:
    """Arrays that grow in place: 8 bytes a score, 1 a label, and 8 a weight once one is not 1."""

    def __init__(self, models: int) -> None:
        self._scores = [array("d") for _ in range(models)]
        self._labels, self._weights = array("b"), array("d")

    def add(self, known: Columns) -> None:
        if self._weights or (known["weights"] != 1).any():
            self._weights += array("d", [1]) * (len(self._labels) - len(self._weights))
            self._weights.frombytes(known["weights"].tobytes())
        self._labels.frombytes(known["labels"].tobytes())
        for stored, scores in zip(self._scores, known["scores"].T, strict=True):
            stored.frombytes(scores.tobytes())

    def samples(self) -> Iterator[Sample]:
        labels, weights = np.asarray(self._labels), np.asarray(self._weights)
        for scores in map(np.asarray, self._scores):
            rows = ~np.isnan(scores) if np.isnan(scores).any() else slice(None)
            yield Sample(scores[rows], labels[rows], weights[rows] if len(weights) else None)


class _Breakdown:
    """Outcomes by name. Names beyond the first `MAX_GROUPS` are counted together."""

    def __init__(self) -> None:
        self._rows: dict[str | None, int] = {}
        self._counts = np.zeros((MAX_GROUPS + 1, 2, len(VERDICTS)))

    def add(self, column: NDArray[np.object_], known: Columns) -> None:
        names = _names(column) or [None]
        for name in dict.fromkeys(names):
            if len(self._rows) < MAX_GROUPS:
                self._rows.setdefault(name, len(self._rows))
        rows = np.array([self._rows.get(name, MAX_GROUPS) for name in names])
        add_up(self._counts, (rows, known["labels"], known["verdicts"]), known["weights"])

    def groups(self) -> list[Group]:
        if self._rows.keys() <= {None}:
            return []
        names = ["(none)" if name is None else name for name in self._rows]
        rows = [*zip(names, self._counts, strict=False), ("(all others)", self._counts[-1])]
        matrices = [(name, confusion_of(counts)) for name, counts in rows if counts.any()]
        return [Group(name, m.negatives, m.positives, m.fpr, m.fnr) for name, m in matrices]


def _blocks(batches: Iterable[Columns]) -> Iterator[Columns]:
    """Cut the rows at fixed places, whatever batches they came in.

    A label is learned when its block ends. Blocks grow with the file, so that a short file is
    calibrated promptly and a long one quickly.
    """
    waiting: list[Columns] = []
    done = rows = 0
    for batch in batches:
        waiting.append(batch)
        rows += len(batch["keys"])
        while rows >= (size := min(max(16, done // 500), 8192)):
            joined = _joined(waiting)
            yield _some(joined, slice(size))
            waiting = [_some(joined, slice(size, None))]
            done, rows = done + size, rows - size
    if rows:
        yield _joined(waiting)


def _columns(events: Events, sign: float) -> Columns:
    size = len(events)
    return {
        "keys": events.keys,
        "scores": sign * events.scores,
        "labels": events.labels,
        "weights": events.weights,
        "actions": np.full(size, UNKNOWN, np.int8) if events.actions is None else events.actions,
        "times": np.full(size, np.nan) if events.times is None else events.times,
        "segments": np.array(events.segments, object) if events.segments else np.full(size, None),
        "versions": np.array(events.versions, object) if events.versions else np.full(size, None),
    }


def _joined(parts: list[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _some(columns: Columns, rows: slice | NDArray[Any]) -> Columns:
    return {name: column[rows] for name, column in columns.items()}


def _names(column: NDArray[np.object_]) -> list[str | None] | None:
    names: list[str | None] = column.tolist()
    return None if names.count(None) == len(names) else names


def _by_version(columns: Columns) -> Iterable[tuple[str | None, slice | NDArray[np.intp]]]:
    names = columns["versions"].tolist()
    if len(set(names)) == 1:
        return [(names[0], slice(None))]
    rows_of: dict[str | None, list[int]] = {}
    for row, name in enumerate(names):
        rows_of.setdefault(name, []).append(row)
    return [(name, np.array(rows)) for name, rows in rows_of.items()]
