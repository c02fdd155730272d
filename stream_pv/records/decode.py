"""Kafka's record values to events and labels."""

from collections.abc import Callable, Sequence

from stream_pv.records.assemble import Assembler
from stream_pv.records.batches import Events, Labels, Schema
from stream_pv.records.parse import JsonParser
from stream_pv.records.refusals import REASONS, Refusal, shown

__all__ = ["REASONS", "Decoder", "Refusal"]


class Decoder:
    """Reads batches of JSON records. No input raises: a bad record comes back as a `Refusal`.

    >>> events, refusals = Decoder(Schema()).events([b'{"score": "0.93"}', None], str)
    >>> events.ids, events.scores.tolist(), refusals[0].index, refusals[0].reason
    (['0'], [[0.93]], 1, 'null')
    """

    def __init__(self, schema: Schema) -> None:
        self._assembler, self._label_field = Assembler(schema), schema.label_field
        self._events = JsonParser({field: field for field in self._assembler.event_fields})
        self._labels = JsonParser({field: field for field in self._assembler.label_fields})

    def events(
        self, values: Sequence[bytes | None], default_id: Callable[[int], str | int]
    ) -> tuple[Events, list[Refusal]]:
        """The valid events and the refusals, both in order.

        `default_id` is given the index of each valid event that has no id.
        """
        return self._assembler.events(self._events.parse(values), default_id)

    def labels(self, values: Sequence[bytes | None]) -> tuple[Labels, list[Refusal]]:
        """The valid labels and the refusals, both in order. An empty label is `UNKNOWN`."""
        raw, field = self._labels.parse(values), self._label_field
        if None in (sent := raw.fields[field]):
            absent = [
                label is None and i not in raw.refusals and not self._labels.mentions(value, field)
                for i, (label, value) in enumerate(zip(sent, values, strict=True))
            ]
            cure = "add it, or name the field with --label-field"
            raw.refuse(absent, "bad_label", f"the record has no {shown(field)}; {cure}")
        return self._assembler.labels(raw)
