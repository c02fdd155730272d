"""Decisions to strict JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cache
from itertools import islice
from typing import Any

import msgspec

_ENCODER = msgspec.json.Encoder()
_RUN = 1000

_PUBLIC_NAMES = {
    "level0": "p0_level",
    "level1": "p1_level",
    "n0": "p0_window",
    "n1": "p1_window",
    "position": "calibration_position",
}

_LEFT_OUT_WHEN: dict[str, Any] = {
    "segment": None,
    "model_version": None,
    "model": None,
    "audit": False,
}


@dataclass(slots=True)
class DecisionColumns:
    """A batch of decisions, as plain Python values. Each column is read once.

    A column that is None is left out. Any but `id` may be endless, like `itertools.repeat`.
    """

    id: Iterable[str | int]
    score: Iterable[float]
    decision: Iterable[str]
    p0: Iterable[float]
    p1: Iterable[float]
    state: Iterable[str]
    level0: Iterable[float] | None
    """What `p0` was compared with."""
    level1: Iterable[float] | None
    n0: Iterable[int]
    """How many scores the window of negatives held."""
    n1: Iterable[int]
    position: Iterable[int]
    """How far the calibration had read its log."""
    segment: Iterable[str | None] | None = None
    model_version: Iterable[str | None] | None = None
    model: Iterable[str | None] | None = None
    audit: Iterable[bool] | None = None

    def named(self) -> dict[str, Iterable[Any]]:
        """The columns that are present, by the names that users see."""
        columns = ((name, getattr(self, attribute)) for attribute, name in NAMES.items())
        return {name: column for name, column in columns if column is not None}


NAMES = {field.name: _PUBLIC_NAMES.get(field.name, field.name) for field in fields(DecisionColumns)}


def encode_in_runs(columns: DecisionColumns) -> Iterator[list[bytes]]:
    """One JSON object for each decision, in runs that fit in the processor's cache."""
    records = _records(columns)
    # One growing buffer, cut up afterwards, is quicker than a buffer for each.
    while lines := _ENCODER.encode_lines(islice(records, _RUN)):
        yield lines.split(b"\n")[:-1]


def encode_lines(columns: DecisionColumns) -> bytes:
    """The decisions as JSON Lines."""
    return _ENCODER.encode_lines(_records(columns))


def _records(columns: DecisionColumns) -> Iterator[msgspec.Struct]:
    named = columns.named()
    return map(_record_type(tuple(named)), *named.values())


@cache
def _record_type(names: tuple[str, ...]) -> type[msgspec.Struct]:
    # A field with no default may not follow one that has one, hence UNSET.
    return msgspec.defstruct(
        "Decision",
        [(name, Any, _LEFT_OUT_WHEN.get(name, msgspec.UNSET)) for name in names],
        omit_defaults=not _LEFT_OUT_WHEN.keys().isdisjoint(names),
        gc=False,
    )
