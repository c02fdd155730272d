"""The two classes of one segment, and the pair of tests that they make."""

import struct
from dataclasses import dataclass, fields

import numpy as np

from stream_pv.calibration.decisions import ACCEPT, REJECT, REVIEW, STATES, pack_stamp
from stream_pv.calibration.rule import Aim, state_of
from stream_pv.calibration.track import Track
from stream_pv.calibration.windows import Window


@dataclass(slots=True)
class Tests:
    """All that deciding reads from a pool. `otherwise` is the verdict when neither test fires."""

    window0: Window
    window1: Window
    centred0: bool
    centred1: bool
    n0: int
    n1: int
    level0: float
    level1: float
    aim0: float
    aim1: float
    rounds0: int
    rounds1: int
    otherwise: int
    warm: bool
    own: bool
    tailless: bool
    packed: bytes
    """The numbers above, as a row of `NUMBERS`."""
    state: str
    """Of an event that is not pooled, while the stream is not biased."""
    stamp: bytes
    """The aims and rounds, as they stand in a receipt."""

    def window(self, label: int) -> Window:
        return self.window1 if label else self.window0


_FORMATS = "??qqddddqqq???"
NUMBERS = np.dtype([(f.name, code) for f, code in zip(fields(Tests)[2:-3], _FORMATS, strict=True)])
_pack_numbers = struct.Struct("=" + _FORMATS).pack


class Pool:
    """The whole stream has key 0, and a segment the key of its name."""

    def __init__(self, key: int, aims: tuple[Aim, Aim]) -> None:
        self.key = key
        self.tracks = Track(0, aims[0], not key), Track(1, aims[1], not key)
        self.cached: Tests | None = None

    @property
    def warm(self) -> bool:
        return self.tracks[0].warm and self.tracks[1].warm

    def tests(self) -> Tests:
        """Whoever changes a track sets `cached` to None."""
        if self.cached is None:
            negatives, positives = self.tracks
            level0, level1 = negatives.level(), positives.level()
            if not positives.aim.target:
                otherwise = ACCEPT
            else:
                otherwise = REJECT if level1 and not negatives.aim.target else REVIEW
            aims = level0 and negatives.aim.target, level1 and positives.aim.target
            stamp = *aims, negatives.rounds, positives.rounds
            numbers = (
                negatives.centred,
                positives.centred,
                negatives.size,
                positives.size,
                level0,
                level1,
                *stamp,
                otherwise,
                self.warm,
                bool(self.key),
                negatives.tailless,
            )
            state = STATES[state_of(self.warm, negatives.tailless, pooled=False)]
            derived = _pack_numbers(*numbers), state, pack_stamp(*stamp)
            self.cached = Tests(negatives.window, positives.window, *numbers, *derived)
        return self.cached
