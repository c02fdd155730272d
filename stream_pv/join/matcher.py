"""The rules by which labels meet events, replace each other and time out."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_pv.join.rows import Rows, concatenate, newest_of_each
from stream_pv.join.store import PendingStore, Totals
from stream_pv.records.batches import UNKNOWN

PAGES_PER_SWEEP = 250
"""Keeps one step short when a whole backlog expires at once."""


class Change(NamedTuple):
    """All that one step did to the store. Applying it elsewhere gives the same store."""

    rows: Rows
    totals: Totals


class Matches(NamedTuple):
    events: Rows
    """The event's row, with the label and weight that now hold for it."""
    previous_labels: NDArray[np.int8]
    previous_weights: NDArray[np.float64]
    causes: NDArray[np.intp]
    """Which input row completed each match."""


class Step(NamedTuple):
    change: Change
    matches: Matches
    expired: Rows
    """Events that timed out with no label."""
    unmatched: Rows
    """Labels that will never meet their event."""
    repeats: Counter[str]


@dataclass(slots=True)
class _Case:
    """What is known of one id. `event` and `labelled_by` are row indices, or -1."""

    event: int = -1
    labelled_by: int = -1
    label: int = UNKNOWN
    weight: float = 1.0
    label_time: float = math.nan
    time: float = math.nan
    changed: bool = False


@dataclass(slots=True)
class _Findings:
    matches: list[tuple[int, int, float, int, float, int]] = field(default_factory=list)
    unmatched: list[int] = field(default_factory=list)
    repeats: Counter[str] = field(default_factory=Counter)


class Matcher:
    """A deterministic function of its inputs: a replay of them gives the same steps."""

    def __init__(self, store: PendingStore, timeout: float) -> None:
        self.store = store
        self._timeout = timeout

    def is_behind(self, watermark: float) -> bool:
        return self.store.totals.cutoff < watermark - self._timeout

    def step(self, arrivals: Rows, watermark: float = -math.inf) -> Step:
        """Match `arrivals` in order, then expire what `watermark` leaves behind."""
        before = self.store.totals
        known = self.store.find(arrivals.table["key"])
        rows = concatenate([known, arrivals])
        fresh = rows.table[len(known.table) :]
        # A straggler gets a whole timeout from now, rather than expiring on arrival.
        np.maximum(fresh["time"], before.watermark, out=fresh["time"])

        plain = _unique(rows.table["key"]) & _is_pending(rows.table)
        plain[: len(known.table)] = False
        cases, findings = self._follow_cases(rows.table, np.flatnonzero(~plain), len(known.table))
        changed = [case for case in cases.values() if case.changed]
        added = concatenate([rows.where(plain), _rows_of(changed, rows)]).by_time()
        self.store.append(added)

        cutoff = before.cutoff
        if self.is_behind(watermark):
            cutoff = self.store.reachable_cutoff(watermark - self._timeout, PAGES_PER_SWEEP)
        swept = self.store.expire(cutoff)
        replaced = known.table.compress([cases[key].changed for key in known.table["key"].tolist()])
        gained = _census(added.table) - _census(replaced) - _census(swept.table)
        pending, waiting = gained.tolist()
        self.store.totals = Totals(
            cutoff,
            before.pending + pending,
            before.waiting + waiting,
            max(before.watermark, watermark),
        )
        late = rows.take(np.array(findings.unmatched, np.intp))
        return Step(
            Change(added, self.store.totals),
            _matches_of(findings, rows, len(known.table)),
            swept.where(_is_pending(swept.table)),
            concatenate([late, swept.where(~swept.table["has_event"])]),
            findings.repeats,
        )

    def restore(self, changes: Sequence[Change]) -> None:
        rows, totals = concatenate([change.rows for change in changes]), changes[-1].totals
        self.store.append(rows.take(newest_of_each(rows.table["key"])).by_time())
        self.store.expire(totals.cutoff)
        self.store.totals = totals

    def _follow_cases(
        self, table: NDArray[np.void], indices: NDArray[np.intp], stored: int
    ) -> tuple[dict[int, _Case], _Findings]:
        """Apply the rules row by row. The first `stored` rows are what the store knew."""
        cases: dict[int, _Case] = {}
        found = _Findings()
        names = ("key", "has_event", "label", "weight", "label_time", "time")
        columns = (table[name][indices].tolist() for name in names)
        for at, key, has_event, label, weight, label_time, time in zip(
            indices.tolist(), *columns, strict=True
        ):
            if at < stored:
                cases[key] = _Case(at if has_event else -1, at, label, weight, label_time, time)
                continue
            case = cases.get(key) or cases.setdefault(key, _Case())
            counted = case.label if case.event >= 0 else UNKNOWN
            counted_weight = case.weight
            if has_event and case.event >= 0:
                found.repeats["event"] += 1
                if counted != UNKNOWN:  # its inline label must not undo a correction
                    continue
            elif has_event:
                self._take_event(case, at, weight, time, found)
            elif case.event >= 0 and self._too_far_apart(label_time, time, case.time):
                found.unmatched.append(at)
                continue
            if label != UNKNOWN:
                _take_label(case, at, label, weight, label_time, time, found)
            if case.event >= 0 and case.label != counted:
                match = (case.event, case.label, case.weight, counted, counted_weight, at)
                found.matches.append(match)
        return cases, found

    def _take_event(
        self, case: _Case, at: int, weight: float, time: float, found: _Findings
    ) -> None:
        if case.label != UNKNOWN and self._too_far_apart(case.label_time, case.time, time):
            found.unmatched.append(case.labelled_by)
            case.label, case.weight, case.label_time = UNKNOWN, 1.0, math.nan
        case.event, case.time, case.changed = at, time, True
        if case.weight == 1:
            case.weight = weight

    def _too_far_apart(self, label_time: float, label_start: float, event_start: float) -> bool:
        return not math.isnan(label_time) and abs(label_start - event_start) > self._timeout


def _take_label(
    case: _Case,
    at: int,
    label: int,
    weight: float,
    label_time: float,
    time: float,
    found: _Findings,
) -> None:
    if label_time < case.label_time:  # overtaken on its way by a later label
        found.repeats["label"] += 1
        return
    if label == case.label:
        found.repeats["label"] += 1
    elif weight != 1:
        case.weight = weight
    case.label, case.label_time, case.labelled_by, case.changed = label, label_time, at, True
    if case.event < 0:
        case.time = time


def _unique(keys: NDArray[np.uint64]) -> NDArray[np.bool_]:
    _, group, sizes = np.unique(keys, return_inverse=True, return_counts=True)
    unique: NDArray[np.bool_] = sizes[group] == 1
    return unique


def _is_pending(table: NDArray[np.void]) -> NDArray[np.bool_]:
    pending: NDArray[np.bool_] = table["has_event"] & (table["label"] == UNKNOWN)
    return pending


def _census(table: NDArray[np.void]) -> NDArray[np.int64]:
    return np.array([_is_pending(table).sum(), (~table["has_event"]).sum()])


def _rows_of(cases: list[_Case], rows: Rows) -> Rows:
    sources = [case.event if case.event >= 0 else case.labelled_by for case in cases]
    table, extras = rows.take(np.array(sources, np.intp))
    table["label"] = [case.label for case in cases]
    table["weight"] = [case.weight for case in cases]
    table["label_time"] = [case.label_time for case in cases]
    table["time"] = [case.time for case in cases]
    # A matched row drops its extra, so a change is never larger than the input that caused it.
    unmatched = (~table["has_event"] | _is_pending(table)).tolist()
    return Rows(
        table, extras and [e if keep else None for e, keep in zip(extras, unmatched, strict=True)]
    )


def _matches_of(findings: _Findings, rows: Rows, stored: int) -> Matches:
    found = np.fromiter(chain.from_iterable(findings.matches), np.float64).reshape(-1, 6)
    event, label, weight, previous_label, previous_weight, cause = found.T
    events = rows.take(event.astype(np.intp))
    events.table["label"] = label
    events.table["weight"] = weight
    causes = cause.astype(np.intp) - stored
    return Matches(events, previous_label.astype(np.int8), previous_weight.copy(), causes)
