"""Reads JSON Lines: the records that Kafka would carry, one on each line."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress, repeat

import msgspec

from stream_pv.files.header import Rows, Wanted
from stream_pv.files.source import Source
from stream_pv.records.parse import JsonParser

_SAMPLED_RECORDS = 100


def read_json_lines(
    source: Source, chunks: Iterator[list[str]], offset: int, wanted: Wanted
) -> Iterator[Rows]:
    """The first records stand in for a header: they say how the keys are spelled."""
    parser = None
    keys: list[str] = []
    found: set[str] = set()
    for lines in chunks:
        numbers: Sequence[int] = range(offset + 1, offset + 1 + len(lines))
        offset += len(lines)
        if not all(filled := list(map(str.strip, lines))):
            lines, numbers = list(compress(lines, filled)), list(compress(numbers, filled))
        if not lines:
            continue
        records = list(map(str.encode, lines, repeat("utf-8"), repeat("surrogatepass")))
        if parser is None:
            keys = _keys_of(records[:_SAMPLED_RECORDS])
            spelled = {field: keys[i] for field, i in wanted.match(keys, source.name).items()}
            found.update(spelled)
            parser = JsonParser({field: spelled.get(field, field) for field in wanted.fields})
        raw = parser.parse(records)
        found.update(f for f in wanted.required.keys() - found if raw.has(f))
        yield Rows(raw, "line", numbers)
    # Any record may lack a field, so a misspelled option shows only now.
    wanted.demand(found, keys, source.name)


def _keys_of(records: list[bytes]) -> list[str]:
    seen: dict[str, msgspec.Raw] = {}
    for record in records:
        with suppress(ValueError, RecursionError):  # The parser will say what is wrong.
            seen |= msgspec.json.decode(record, type=dict[str, msgspec.Raw])
    return list(seen)
