from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from kafka import TopicPartition, errors
from kafka.admin import ConfigResource, ConfigResourceType

from stream_pv.kafka.clients.admins import PatientAdmin
from stream_pv.kafka.clients.base import Partition, Topic
from stream_pv.kafka.clients.faults import Attempt, close_quickly
from stream_pv.kafka.clients.pure.library import translated


def _check(code: int, message: str | None = None) -> None:
    if code:
        raise errors.for_code(code)(message or "")


class PureAdmin(PatientAdmin):
    def __init__(self, admin: Any) -> None:
        self._admin = admin

    def close(self) -> None:
        close_quickly(self._admin.close)

    def _translated(self, attempt: Attempt) -> AbstractContextManager[None]:
        return translated(attempt)

    def _partition_count(self, topic: str) -> int:
        [metadata] = self._admin.describe_topics([topic])
        with suppress(errors.UnknownTopicOrPartitionError):
            _check(metadata["error_code"])
        return len(metadata["partitions"])

    def _config(self, topic: str) -> dict[str, str]:
        # The public `describe_configs` answers a refusal with an empty configuration.
        resource = ConfigResource(ConfigResourceType.TOPIC, topic)
        request = self._admin._describe_configs_request([resource])
        manager = self._admin._manager
        [result] = manager.run(manager.send, request).results
        _check(result.error_code, result.error_message)
        return {entry.name: entry.value for entry in result.configs if entry.value is not None}

    def _create(self, name: str, topic: Topic) -> None:
        self._admin._controller_id = None  # The library would keep asking a broker that is gone.
        request = {name: {"num_partitions": topic.partitions, "configs": topic.config}}
        [result] = self._admin.create_topics(request, raise_errors=False)["topics"]
        with suppress(errors.TopicAlreadyExistsError):
            _check(result["error_code"], result["error_message"])

    def _look_up(self, partitions: Collection[Partition], edge: int) -> dict[Partition, int]:
        found = self._admin.list_partition_offsets({TopicPartition(*p): edge for p in partitions})
        return {Partition(*partition): answer.offset for partition, answer in found.items()}

    def _truncate(self, offsets: Mapping[Partition, int]) -> None:
        # Asked for several at once, the library blurs the cause of a failure.
        for partition, offset in offsets.items():
            self._admin.delete_records({TopicPartition(*partition): offset})
