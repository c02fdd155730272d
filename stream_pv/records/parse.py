"""Picks the wanted fields out of JSON records, and skips the rest unread."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec

from stream_pv.records.assemble import RawBatch
from stream_pv.records.limits import MAX_RECORD_BYTES
from stream_pv.records.refusals import Refusal, Refusals

Path = tuple[str, ...]

OVERSIZED = f"the record is over {MAX_RECORD_BYTES:,} bytes; leave out the fields not needed here"


class JsonParser:
    """`keys` gives each field's spelling in the records: a key, or a dotted path."""

    def __init__(self, keys: Mapping[str, str]) -> None:
        self._paths = {field: _readings(key) for field, key in keys.items()}
        self._shape = _Shape([path for paths in self._paths.values() for path in paths])
        self._decode = msgspec.json.Decoder(self._shape.struct).decode

    def parse(self, values: Sequence[bytes | None]) -> RawBatch:
        refusals: Refusals = {}
        records: list[Any] = []
        remaining = iter(_within_limit(values))
        while len(records) < len(values):
            try:
                # A failure keeps what was appended, so the batch goes on from the next record.
                records.extend(map(self._decode, remaining))
            except (ValueError, TypeError, RecursionError):
                index = len(records)
                record = self._parse_leniently(values[index])
                if isinstance(record, tuple):
                    refusals[index] = Refusal(index, *record)
                    record = self._shape.struct()
                records.append(record)
        fields = {field: self._column(records, paths) for field, paths in self._paths.items()}
        return RawBatch(len(records), fields, refusals)

    def _parse_leniently(self, value: bytes | None) -> msgspec.Struct | tuple[str, str]:
        """The record, or a reason and a detail.

        The standard parser takes a BOM, NaN and 1e999, so their own field's rule judges them.
        """
        if value is None:
            return "null", "the record has no value (a tombstone); send a JSON object"
        if len(value) > MAX_RECORD_BYTES:
            return "oversized", OVERSIZED
        try:
            record = json.loads(value)
        except RecursionError:
            return "oversized", "the record is nested too deeply; flatten it"
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
            return "malformed", f"the record is not JSON ({cause}); send one JSON object"
        except ValueError:
            return "malformed", "the record is not UTF-8 JSON of a usual kind; send a JSON object"
        if not isinstance(record, dict):
            reason = "null" if record is None else "malformed"
            return reason, "the record is not a JSON object; send one object for each record"
        return self._shape.build(record)

    def _column(self, records: list[Any], paths: list[Path]) -> list[Any]:
        column = self._shape.pick(records, paths[0], whole=True)
        if len(paths) > 1 and None in column:
            literal = self._shape.pick(records, paths[1], whole=True)
            return [b if a is None else a for a, b in zip(column, literal, strict=True)]
        return column


class _Shape:
    """A struct for one level of a record, with a nested one where only parts are wanted."""

    def __init__(self, paths: Collection[Path]) -> None:
        keys = dict.fromkeys(path[0] for path in paths)
        self._attributes = {key: f"field{number}" for number, key in enumerate(keys)}
        self._nested = {
            key: _Shape([path[1:] for path in paths if path[0] == key])
            for key in keys
            if (key,) not in paths
        }
        self.struct = msgspec.defstruct(
            "Record",
            [(attribute, self._type(key), None) for key, attribute in self._attributes.items()],
            rename={attribute: key for key, attribute in self._attributes.items()},
            gc=False,
        )

    def _type(self, key: str) -> Any:
        return self._nested[key].struct | None if key in self._nested else Any

    def build(self, record: dict[str, Any]) -> msgspec.Struct:
        found: dict[str, Any] = {key: record.get(key) for key in self._attributes}
        for key, shape in self._nested.items():
            found[key] = shape.build(found[key]) if isinstance(found[key], dict) else None
        return self.struct(*found.values())

    def pick(self, records: list[Any], path: Path, whole: bool = False) -> list[Any]:
        """The value at the path in each record. Unless `whole`, some records may be None."""
        key, rest = path[0], path[1:]
        attribute = self._attributes[key]
        if whole:
            column = list(map(attrgetter(attribute), records))
        else:
            column = list(map(getattr, records, repeat(attribute), repeat(None)))
        if key in self._nested:
            return self._nested[key].pick(column, rest)
        for step in rest:
            column = [value.get(step) if type(value) is dict else None for value in column]
        return column


def _readings(key: str) -> list[Path]:
    """A dotted name is a path into nested objects, or else one key that holds dots."""
    return [tuple(key.split(".")), (key,)] if "." in key else [(key,)]


def _within_limit(values: Sequence[Any]) -> Iterable[Any]:
    """The values, with None for each that is too large to parse."""
    if max(map(len, filter(None, values)), default=0) <= MAX_RECORD_BYTES:
        return values
    return [value if value and len(value) <= MAX_RECORD_BYTES else None for value in values]
