import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import cast

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from stream_pv.errors import UserError
from stream_pv.kafka.clients.base import Headers, Interrupted, Partition, Records
from stream_pv.kafka.clients.confluent.library import fault, from_list, named, to_list, translated
from stream_pv.kafka.clients.faults import CALL_TIMEOUT, Attempt, close_quickly
from stream_pv.kafka.clients.members import BEGINNING, LOOKUP_TIMEOUT, GroupMember

log = logging.getLogger(__name__)

# The library misses its own decoding error, which Python may then report as a SystemError.
UNDECODABLE_NAME = (UnicodeDecodeError, SystemError)


@dataclass
class Messages:
    """Columns come from `map` over unbound methods, which runs no Python for each record."""

    partition: Partition
    messages: list[Message]

    @property
    def next_offset(self) -> int:
        return cast(int, self.messages[-1].offset()) + 1

    def values(self) -> list[bytes | None]:
        return list(map(Message.value, self.messages))

    def keys(self) -> list[bytes | None]:
        return list(map(Message.key, self.messages))

    def headers(self) -> list[Headers | None]:
        try:
            return cast(list[Headers | None], list(map(Message.headers, self.messages)))
        except UNDECODABLE_NAME:
            return list(map(self._readable_headers, self.messages))

    def offsets(self) -> list[int]:
        return cast(list[int], list(map(Message.offset, self.messages)))

    def timestamps(self) -> list[int]:
        return list(map(itemgetter(1), map(Message.timestamp, self.messages)))

    def _readable_headers(self, message: Message) -> Headers | None:
        try:
            return cast(Headers | None, message.headers())
        except UNDECODABLE_NAME:
            log.warning("Dropped headers with a name that is not UTF-8 in %s", self.partition.topic)
            return None


def _consume(
    consumer: Consumer, attempt: Attempt, max_records: int, timeout: float
) -> tuple[list[Records], list[KafkaError]]:
    """Return records and passing errors together: the position has moved past the records."""
    with translated(attempt):
        # `consume` waits for a full batch, so wait for one record only.
        messages = consumer.consume(max_records, 0)
        if not messages and timeout > 0 and (messages := consumer.consume(1, timeout)):
            messages += consumer.consume(max_records - 1, 0)
    errors = []
    if any(map(Message.error, messages)):
        errors = [_passing(attempt, error, m.topic()) for m in messages if (error := m.error())]
        messages = [message for message in messages if not message.error()]
    found: dict[Partition, list[Message]] = {}
    for topic, of_topic in groupby(messages, Message.topic):
        for number, run in groupby(of_topic, Message.partition):
            found.setdefault(Partition(cast(str, topic), cast(int, number)), []).extend(run)
    return [Messages(*item) for item in found.items()], [error for error in errors if error]


def _passing(attempt: Attempt, error: KafkaError, topic: str | None) -> KafkaError | None:
    if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED and attempt.group is None:
        return None  # A reader has no use for the group that librdkafka looks up.
    if error.code() == KafkaError._FATAL:
        raise UserError(f"The Kafka consumer cannot go on: {error.str()}")
    if isinstance(lasting := fault(attempt, error, topic), UserError):
        raise lasting
    return error


def _position(consumer: Consumer, partition: Partition, start: int | None) -> int | None:
    """librdkafka knows a position only once it has passed a record or a marker."""
    position = consumer.position(named([partition]))[0].offset
    return position if position >= 0 else start


class ConfluentReader:
    def __init__(self, consumer: Consumer) -> None:
        self._consumer = consumer
        self._attempt = Attempt("Read")
        self._starts: dict[Partition, int] = {}
        self._out_of_range: str | None = None

    def assign(self, offsets: Mapping[Partition, int]) -> None:
        self._attempt = Attempt("Read", {partition.topic for partition in offsets})
        self._starts = dict(offsets)
        self._out_of_range = None
        with translated(self._attempt):
            self._consumer.unassign()  # Or old positions would show for a moment.
            self._consumer.assign(to_list(offsets))

    def poll(self, max_records: int, timeout: float) -> list[Records]:
        if self._out_of_range:
            raise Interrupted(self._out_of_range)
        records, errors = _consume(self._consumer, self._attempt, max_records, timeout)
        for error in errors:
            if error.code() == KafkaError._AUTO_OFFSET_RESET:
                self._out_of_range = error.str()
            else:
                log.warning("Cannot read: %s", error.str())
        return records

    def position(self, partition: Partition) -> int | None:
        if partition not in self._starts:
            return None
        return _position(self._consumer, partition, self._starts[partition])

    def close(self) -> None:
        close_quickly(self._consumer.close)


class ConfluentMember(GroupMember):
    def __init__(
        self,
        consumer: Consumer,
        group: str,
        topics: Collection[str],
        from_end: Collection[Partition],
    ) -> None:
        super().__init__(group, topics, from_end)
        self._consumer = consumer
        self._starts: dict[Partition, int] = {}
        with translated(self.attempt):
            consumer.subscribe(list(topics), on_assign=self._on_assign, on_revoke=self._on_revoke)

    def close(self) -> None:
        close_quickly(self._consumer.close)

    def _on_assign(self, consumer: Consumer, assigned: list[TopicPartition]) -> None:
        partitions = [Partition(item.topic, item.partition) for item in assigned]
        # librdkafka can seek only in a partition that has started somewhere, and that must be a
        # plain offset. It looks "the end" up in the background, and if a seek overtakes the answer
        # it asks again half a second later and jumps there, over unread records.
        starts = dict.fromkeys(partitions, 0)
        with suppress(Interrupted):
            starts = self._look_up(dict.fromkeys(partitions, BEGINNING)) if partitions else {}
        consumer.assign(to_list(starts))
        consumer.pause(assigned)
        self._reassigned(partitions, consumer.consumer_group_metadata())

    def _on_revoke(self, *_: object) -> None:
        self._reassigned((), None)

    def _fetch(self, max_records: int, timeout: float) -> list[Records]:
        records, errors = _consume(self._consumer, self.attempt, max_records, timeout)
        for error in errors:
            log.warning("Cannot read as group %s: %s", self.attempt.group, error.str())
        return records

    def _position(self, partition: Partition) -> int | None:
        return _position(self._consumer, partition, self._starts[partition])

    def _pause(self, partitions: Collection[Partition]) -> None:
        with translated(self.attempt):
            self._consumer.pause(named(partitions))

    def _resume_at(self, partition: Partition, offset: int) -> None:
        self._starts[partition] = offset
        with translated(self.attempt):
            self._consumer.seek(TopicPartition(*partition, offset))
            self._consumer.resume(named([partition]))

    def _commit(self, offsets: Mapping[Partition, int]) -> None:
        """A blocking commit takes no timeout, so send one and read it back."""
        with translated(self.attempt):
            self._consumer.commit(offsets=to_list(offsets), asynchronous=True)
            if from_list(self._consumer.committed(named(offsets), CALL_TIMEOUT)) != offsets:
                raise Interrupted("the group did not accept the offsets")

    def _look_up(self, edges: Mapping[Partition, int]) -> dict[Partition, int]:
        with translated(self.attempt):
            offsets = from_list(self._consumer.offsets_for_times(to_list(edges), LOOKUP_TIMEOUT))
        if len(offsets) < len(edges):
            raise Interrupted("a partition has no leader")
        return offsets

    def _committed(self, partitions: Collection[Partition]) -> dict[Partition, int]:
        with translated(self.attempt):
            return from_list(self._consumer.committed(named(partitions), LOOKUP_TIMEOUT))
