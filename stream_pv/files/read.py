"""The one reader of users' files: CSV and its relatives, JSON Lines and Parquet."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain

from stream_pv.errors import UserError
from stream_pv.files.delimited import read_delimited
from stream_pv.files.header import Rows, Wanted
from stream_pv.files.json_lines import read_json_lines
from stream_pv.files.source import Source, open_source
from stream_pv.records.assemble import Assembler
from stream_pv.records.batches import Events, Labels, Schema
from stream_pv.records.refusals import Refusal

Progress = Callable[[int, int | None], None]
"""Told how much is done, and the total if it is known: bytes of text, rows of Parquet."""

_DEFAULTS = Schema()


def read_events(
    path: str, schema: Schema, on_progress: Progress | None = None, optional: Collection[str] = ()
) -> Iterator[Events]:
    """The events of a file, or of standard input for `-`, in batches that are never empty.

    An event with no id takes its row number, from 1. The file must have the scores and each
    field that the schema names otherwise than by default, except those in `optional`.
    A bad row raises `UserError`.
    """
    assembler = Assembler(schema, one_source=True)
    required = dict.fromkeys(schema.score_fields, "--score-field")
    for field, default, option in (
        (schema.id_field, _DEFAULTS.id_field, "--id-field"),
        (schema.label_field, _DEFAULTS.label_field, "--label-field"),
        (schema.time_field, None, "--time-field"),
        (schema.segment_field, None, "--segment-field"),
        (schema.action_field, _DEFAULTS.action_field, "--action-field"),
        (schema.weight_field, _DEFAULTS.weight_field, "--weight-field"),
    ):
        if field and field != default and field not in optional:
            required[field] = option
    wanted = Wanted(schema, assembler.event_fields, required)
    first_row = 1
    with open_source(path) as source:
        for rows in _rows(source, wanted, on_progress):
            events, refusals = assembler.events(rows.raw, first_row.__add__)
            _stop_at_first(refusals, rows, source)
            first_row += len(events)
            yield events


def read_labels(
    path: str, schema: Schema, on_progress: Progress | None = None, optional: Collection[str] = ()
) -> Iterator[Labels]:
    """As `read_events`, for a file of ids and their labels."""
    assembler = Assembler(schema, one_source=True)
    required = {schema.id_field: "--id-field", schema.label_field: "--label-field"}
    if schema.time_field is not None and schema.time_field not in optional:
        required[schema.time_field] = "--time-field"
    with open_source(path) as source:
        for rows in _rows(source, Wanted(schema, assembler.label_fields, required), on_progress):
            labels, refusals = assembler.labels(rows.raw)
            _stop_at_first(refusals, rows, source)
            yield labels


def _rows(source: Source, wanted: Wanted, on_progress: Progress | None) -> Iterator[Rows]:
    """The content says what the format is, since a pipe has no name."""
    report = on_progress or (lambda done, total: None)
    if source.head == b"PAR1":
        from stream_pv.files.parquet import read_parquet

        yield from read_parquet(source, wanted, report)
        return
    chunks = source.lines()
    offset = 0
    for lines in chunks:
        filled = list(filter(None, map(str.strip, lines)))
        if filled:
            blank = next(index for index, line in enumerate(lines) if line.strip())
            break
        offset += len(lines)
    else:
        raise UserError(f"{source.name} is empty.")
    if re.match(r"\[\s*(\{|\]?$)|\{$", filled[0]):
        raise UserError(
            f"{source.name} is JSON but not JSON Lines. Put one object on each line,"
            " for example with jq -c '.[]'."
        )
    # The second line counts too, so that a comment above JSON is named as the fault.
    is_json = any(line.startswith("{") for line in filled[:2])
    read = read_json_lines if is_json else read_delimited
    for rows in read(source, chain([lines[blank:]], chunks), offset + blank, wanted):
        yield rows
        report(*source.progress())


def _stop_at_first(refusals: list[Refusal], rows: Rows, source: Source) -> None:
    if refusals:
        raise source.fault(f"{rows.unit} {rows.numbers[refusals[0].index]}", refusals[0].detail)
