"""Kafka's record values to events and labels."""

from collections.abc import Callable, Sequence

from stream_pv.records.assemble import Assembler
from stream_pv.records.batches import Events, Labels, Schema
from stream_pv.records.parse import JsonParser
from stream_pv.records.refusals import REASONS, Refusal

__all__ = ["REASONS", "Decoder", "Refusal"]


class Decoder:
    """Reads batches of JSON records. No input raises: a bad record comes back as a `Refusal`.

    >>> events, refusals = Decoder(Schema()).events([b'{"score": "0.93"}', None], str)
    >>> events.ids, events.scores.tolist(), refusals[0].index, refusals[0].reason
    (['0'], [[0.93]], 1, 'null')
    """

    def __init__(self, schema: Schema) -> None:
        self._assembler = Assembler(schema)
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
        return self._assembler.labels(self._labels.parse(values))
