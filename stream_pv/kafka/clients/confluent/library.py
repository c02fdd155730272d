"""Translations between librdkafka's terms and the contract's."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from stream_pv.kafka.clients.base import Partition
from stream_pv.kafka.clients.faults import Attempt


def fault(attempt: Attempt, error: KafkaError, topic: str | None = None) -> Exception:
    mentioned = [name for name in attempt.topics if f" {name} [" in error.str()]
    return attempt.fault(error.code(), error.str(), [topic] if topic else mentioned)


@contextmanager
def translated(attempt: Attempt) -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise fault(attempt, error.args[0]) from None


def to_list(offsets: Mapping[Partition, int]) -> list[TopicPartition]:
    return [TopicPartition(*partition, offset) for partition, offset in offsets.items()]


def named(partitions: Iterable[Partition]) -> list[TopicPartition]:
    return [TopicPartition(*partition) for partition in partitions]


def from_list(answers: Iterable[TopicPartition]) -> dict[Partition, int]:
    """Leaves out partitions with no offset, and raises the error of any that has one."""
    offsets = {}
    for answer in answers:
        if answer.error:
            raise KafkaException(answer.error)
        if answer.offset >= 0:
            offsets[Partition(answer.topic, answer.partition)] = answer.offset
    return offsets
