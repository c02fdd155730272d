"""Turns the text cells of a table into the values that a JSON record would hold."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from stream_pv.files.header import Wanted
from stream_pv.records.assemble import FEATURES, RawBatch
from stream_pv.records.values import as_number


class Cells:
    def __init__(self, header: Sequence[str], wanted: Wanted, file: str, delimiter: str) -> None:
        self._positions = wanted.locate(header, file)
        self._features = wanted.features_in(header, self._positions)
        self._numeric = wanted.numeric

    def read(self, rows: list[list[str]]) -> RawBatch:
        fields: dict[str, Sequence[Any]] = {}
        for field, position in self._positions.items():
            cells = list(map(str.strip, map(itemgetter(position), rows)))
            if field in self._numeric and "," in "".join(cells):
                cells = [cell.replace(",", ".") for cell in cells]
            fields[field] = cells
        if self._features:
            fields[FEATURES] = [
                {name: _feature(row[i]) for name, i in self._features.items()} for row in rows
            ]
        return RawBatch(len(rows), fields)


def _feature(cell: str) -> float | str | None:
    number = as_number(cell)
    return cell.strip() or None if math.isnan(number) else number
