from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager

from confluent_kafka import IsolationLevel, KafkaError, KafkaException
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    ConfigResource,
    OffsetSpec,
    ResourceType,
)
from confluent_kafka.cimpl import NewTopic

from stream_pv.kafka.clients.admins import PatientAdmin
from stream_pv.kafka.clients.base import Partition, Topic
from stream_pv.kafka.clients.confluent.library import named, to_list, translated
from stream_pv.kafka.clients.faults import CALL_TIMEOUT, Attempt
from stream_pv.kafka.clients.members import END


class ConfluentAdmin(PatientAdmin):
    def __init__(self, admin: AdminClient) -> None:
        self._admin = admin

    def close(self) -> None:
        """The library has no `close`: it disconnects when the last reference goes."""
        vars(self).pop("_admin", None)

    def _translated(self, attempt: Attempt) -> AbstractContextManager[None]:
        self._admin.poll(0)  # Hands over the library's log lines.
        return translated(attempt)

    def _partition_count(self, topic: str) -> int:
        metadata = self._admin.list_topics(topic, CALL_TIMEOUT).topics[topic]
        if metadata.error and metadata.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise KafkaException(metadata.error)
        return len(metadata.partitions)

    def _config(self, topic: str) -> dict[str, str]:
        resource = ConfigResource(ResourceType.TOPIC, topic)
        answer = self._admin.describe_configs([resource], request_timeout=CALL_TIMEOUT)[resource]
        return {name: e.value for name, e in answer.result().items() if e.value is not None}

    def _create(self, name: str, topic: Topic) -> None:
        request = NewTopic(name, topic.partitions, config=dict(topic.config))
        try:
            self._admin.create_topics([request], request_timeout=CALL_TIMEOUT)[name].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise

    def _look_up(self, partitions: Collection[Partition], edge: int) -> dict[Partition, int]:
        spec = OffsetSpec.latest() if edge == END else OffsetSpec.earliest()  # type: ignore[no-untyped-call]
        answers = self._admin.list_offsets(
            dict.fromkeys(named(partitions), spec),
            isolation_level=IsolationLevel.READ_UNCOMMITTED,
            request_timeout=CALL_TIMEOUT,
        )
        return {Partition(p.topic, p.partition): a.result().offset for p, a in answers.items()}

    def _truncate(self, offsets: Mapping[Partition, int]) -> None:
        answers = self._admin.delete_records(to_list(offsets), request_timeout=CALL_TIMEOUT)
        for answer in answers.values():
            answer.result()
