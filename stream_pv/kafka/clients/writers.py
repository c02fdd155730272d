"""The order of a commit, and the rule that a writer that has failed stays failed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from stream_pv.errors import UserError
from stream_pv.kafka.clients.base import Delivery, Headers, Interrupted, Member, Partition
from stream_pv.kafka.clients.faults import Attempt
from stream_pv.kafka.clients.members import GroupMember


@dataclass
class Receipt:
    offset: int = -1


class OrderedWriter(ABC):
    def __init__(self, transactional_id: str | None) -> None:
        self._topics: set[str] = set()
        self._attempt = Attempt("Write", self._topics, transactional_id=transactional_id)
        self._transactional = transactional_id is not None
        self._in_transaction = False
        self._failure: Exception | None = None

    def send_many(
        self,
        topic: str,
        partition: int | None,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None],
        headers: Sequence[Headers | None],
    ) -> None:
        if not len(values) == len(keys) == len(headers):
            raise ValueError("values, keys and headers differ in length")
        with self._guard():
            self._begin(topic)
            self._send_many(topic, partition, values, keys, headers)

    def send(
        self,
        topic: str,
        partition: int | None,
        value: bytes | None,
        key: bytes | None = None,
        headers: Headers | None = None,
    ) -> Delivery:
        with self._guard():
            self._begin(topic)
            return self._send(topic, partition, value, key, headers)

    def flush(self) -> None:
        with self._guard():
            self._flush()

    def commit(self, member: Member | None, offsets: Mapping[Partition, int]) -> None:
        with self._guard():
            self._flush()
            self._begin()
            if offsets:
                assert isinstance(member, GroupMember)
                if self._transactional:
                    self._attempt = replace(self._attempt, group=member.attempt.group)
                    self._send_offsets(offsets, member.identity(offsets))
                else:
                    member.commit(offsets)
            if self._transactional:
                self._commit_transaction()
                self._in_transaction = False
            self._topics.clear()

    def _begin(self, *topics: str) -> None:
        self._topics.update(topics)
        if self._transactional and not self._in_transaction:
            self._begin_transaction()
            self._in_transaction = True

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """A later commit would pass over the records that a failure lost."""
        if self._failure:
            raise self._failure
        try:
            with self._translated():
                yield
        except (Interrupted, UserError) as failure:
            self._failure = failure
            raise

    @abstractmethod
    def close(self) -> None: ...
    @abstractmethod
    def _translated(self) -> AbstractContextManager[None]:
        """Turns the library's errors into `Interrupted` or `UserError`."""

    @abstractmethod
    def _send_many(
        self,
        topic: str,
        partition: int | None,
        values: Sequence[bytes | None],
        keys: Sequence[bytes | None],
        headers: Sequence[Headers | None],
    ) -> None: ...
    @abstractmethod
    def _send(
        self,
        topic: str,
        partition: int | None,
        value: bytes | None,
        key: bytes | None,
        headers: Headers | None,
    ) -> Delivery: ...
    @abstractmethod
    def _flush(self) -> None: ...
    @abstractmethod
    def _begin_transaction(self) -> None: ...
    @abstractmethod
    def _send_offsets(self, offsets: Mapping[Partition, int], identity: object) -> None: ...
    @abstractmethod
    def _commit_transaction(self) -> None: ...
