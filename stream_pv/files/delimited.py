"""Reads CSV and its relatives, as people and spreadsheets save them."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from operator import itemgetter
from typing import TYPE_CHECKING

from stream_pv.files.cells import Cells
from stream_pv.files.header import Rows, Wanted
from stream_pv.files.source import Source
from stream_pv.records.limits import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = "\t,;|"  # A lone column takes the first, so its commas can be decimal commas.
_TITLE_LINES = 50


def read_delimited(
    source: Source, chunks: Iterator[list[str]], offset: int, wanted: Wanted
) -> Iterator[Rows]:
    csv.field_size_limit(MAX_RECORD_BYTES)
    lines, start, delimiter = _find_header(chunks, wanted)
    header = _split(lines[start], delimiter)
    cells = Cells(header, wanted, source.name, delimiter)
    body = chain([lines[start + 1 :]], chunks)
    for rows, numbers in _parse(source, body, delimiter, offset + start + 1):
        first_cells = map(str.strip, map(itemgetter(0), rows))
        if set(map(len, rows)) != {len(header)} or not all(first_cells):
            rows, numbers = _tidy(source, rows, numbers, header)
        if rows:
            yield Rows(cells.read(rows), "line", numbers)


def _find_header(chunks: Iterator[list[str]], wanted: Wanted) -> tuple[list[str], int, str]:
    """The lines read so far, the header's index among them, and its delimiter.

    The header is the line that names most of the wanted fields. Failing that, the widest.
    """
    lines: list[str] = []
    candidates = []
    for chunk in chunks:
        for index, line in enumerate(chunk[: _TITLE_LINES - len(lines)], len(lines)):
            for delimiter in _DELIMITERS:
                cells = _split(line, delimiter)
                candidates.append(((*wanted.count_in(cells), _width(cells)), index, delimiter))
        lines += chunk
        (complete, *_), start, delimiter = max(candidates, key=lambda candidate: candidate[0])
        if complete or len(lines) >= _TITLE_LINES:
            break
    return lines, start, delimiter


def _split(line: str, delimiter: str) -> list[str]:
    return next(_reader([line], delimiter, strict=False))


def _width(cells: list[str]) -> int:
    """The count of cells, without empty ones at the end."""
    return max((count for count, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _parse(
    source: Source, chunks: Iterator[list[str]], delimiter: str, offset: int
) -> Iterator[tuple[list[list[str]], Sequence[int]]]:
    """The rows of each chunk and their line numbers, never waiting for more than a row's end."""
    for lines in chunks:
        while lines:
            try:
                rows = list(_reader(lines, delimiter))
            except csv.Error:
                rows = []
            used = len(lines)
            numbers: Sequence[int] = range(offset + 1, offset + 1 + used)
            if len(rows) != used:
                rows, numbers, used = _parse_row_by_row(source, lines, chunks, delimiter, offset)
            yield rows, numbers
            offset += used
            lines = lines[used:]


def _parse_row_by_row(
    source: Source, lines: list[str], chunks: Iterator[list[str]], delimiter: str, offset: int
) -> tuple[list[list[str]], list[int], int]:
    """For quoted cells that span lines: the rows, their line numbers and the lines used.

    If the last row runs on into later chunks, those are added to `lines`.
    """
    count = len(lines)

    def feed() -> Iterator[str]:
        yield from lines
        size = 0
        for chunk in chunks:
            lines.extend(chunk)
            for line in chunk:
                size += len(line) + 1
                if size > MAX_RECORD_BYTES:
                    return
                yield line

    reader = _reader((line + "\n" for line in feed()), delimiter)
    rows, numbers = [], []
    while reader.line_num < count:
        numbers.append(offset + reader.line_num + 1)
        try:
            rows.append(next(reader))
        except csv.Error as error:
            raise source.fault(
                f"line {numbers[-1]}",
                f"a quoted cell does not end properly ({error});"
                " close the quote, and double any quote inside it",
            ) from None
    return rows, numbers, reader.line_num


def _reader(lines: Iterable[str], delimiter: str, strict: bool = True) -> "Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _tidy(
    source: Source, rows: list[list[str]], numbers: Sequence[int], header: list[str]
) -> tuple[list[list[str]], list[int]]:
    """Leave out empty rows. Refuse those that end early, or have text past the header's end."""
    filled = list(map(str.strip, map("".join, rows)))
    rows, numbers = list(compress(rows, filled)), list(compress(numbers, filled))
    named = _width(header)
    for row, number in zip(rows, numbers, strict=True):
        if len(row) < named or (len(row) > len(header) and _width(row) > len(header)):
            raise source.fault(
                f"line {number}",
                f"the header has {named} cells and this row has {len(row)};"
                " give each column a cell, and quote any cell that holds the delimiter",
            )
    return rows, numbers
