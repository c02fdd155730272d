"""Reads JSON Lines: the records that Kafka would carry, one on each line."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress, repeat

import msgspec

from stream_pv.files.header import Rows, Wanted
from stream_pv.files.source import Source
from stream_pv.records.parse import JsonParser

_SAMPLED_RECORDS = 100


def read_json_lines(source: Source, chunks: Iterator[list[str]], wanted: Wanted) -> Iterator[Rows]:
    parser = None
    offset = 0
    for lines in chunks:
        numbers: Sequence[int] = range(offset + 1, offset + 1 + len(lines))
        offset += len(lines)
        if not all(filled := list(map(str.strip, lines))):
            lines, numbers = list(compress(lines, filled)), list(compress(numbers, filled))
        records = list(map(str.encode, lines, repeat("utf-8"), repeat("surrogatepass")))
        if records:
            parser = parser or JsonParser(_spellings(records, wanted, source.name))
            yield Rows(parser.parse(records), "line", numbers)


def _spellings(records: list[bytes], wanted: Wanted, file: str) -> dict[str, str]:
    """The key of each field. The first records stand in for a header."""
    seen: dict[str, msgspec.Raw] = {}
    for record in records[:_SAMPLED_RECORDS]:
        with suppress(ValueError, RecursionError):  # The parser will say what is wrong.
            seen |= msgspec.json.decode(record, type=dict[str, msgspec.Raw])
    keys = list(seen)
    positions = wanted.match(keys, file)
    return {
        field: keys[positions[field]] if field in positions else field for field in wanted.fields
    }
