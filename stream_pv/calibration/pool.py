"""The two classes of one segment, and the pair of tests that they make."""

import struct
from typing import NamedTuple

import numpy as np

from stream_pv.calibration.decisions import ACCEPT, REJECT, REVIEW
from stream_pv.calibration.rule import Aim
from stream_pv.calibration.track import Track
from stream_pv.calibration.windows import Window


class Tests(NamedTuple):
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


_FORMATS = "??qqddddqqq???"
NUMBERS = np.dtype(list(zip(Tests._fields[2:-1], _FORMATS, strict=True)))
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
            numbers = (
                negatives.centred,
                positives.centred,
                negatives.size,
                positives.size,
                level0,
                level1,
                level0 and negatives.aim.target,
                level1 and positives.aim.target,
                negatives.rounds,
                positives.rounds,
                otherwise,
                self.warm,
                bool(self.key),
                negatives.tailless,
            )
            self.cached = Tests(
                negatives.window, positives.window, *numbers, _pack_numbers(*numbers)
            )
        return self.cached
