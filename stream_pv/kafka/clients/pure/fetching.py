"""Fetched bytes to rows, in place of the library's parser.

Its parser builds two objects for each record, which would be most of the daemon's work, and a
header name that is not UTF-8 stops it for good.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from kafka.consumer.fetcher import Fetcher
from kafka.errors import CorruptRecordError
from kafka.record.util import decode_varint

from stream_pv.kafka.clients.base import Headers, Partition

Row = tuple[int, int, bytes | None, bytes | None, Headers | None]
OFFSET, TIMESTAMP, KEY, VALUE, HEADERS = map(itemgetter, range(5))


@dataclass
class Rows:
    partition: Partition
    rows: list[Row]

    @property
    def next_offset(self) -> int:
        return self.rows[-1][0] + 1

    def values(self) -> list[bytes | None]:
        return list(map(VALUE, self.rows))

    def keys(self) -> list[bytes | None]:
        return list(map(KEY, self.rows))

    def headers(self) -> list[Headers | None]:
        return list(map(HEADERS, self.rows))

    def offsets(self) -> list[int]:
        return list(map(OFFSET, self.rows))

    def timestamps(self) -> list[int]:
        return list(map(TIMESTAMP, self.rows))


class FetchedRows(Fetcher.PartitionRecords):  # type: ignore[misc]
    """One partition's share of a fetch, less its markers and aborted transactions."""

    def take(self, n: int | None = None) -> list[Row]:
        rows: list[Row] = super().take(n)
        if rows:
            self.next_fetch_offset: int = max(self.next_fetch_offset, rows[-1][0] + 1)
        return rows

    def _maybe_skip_record(self, row: Row) -> bool:
        return bool(row[0] < self.fetch_offset)

    def _unpack_records(self, partition: Any, batches: Any, *_: object) -> Iterator[Row]:
        for batch in batches:
            if self.check_crcs and not batch.validate_crc():
                raise CorruptRecordError(f"a batch in {partition} fails its checksum")
            self.bytes_read += batch.size_in_bytes
            if batch.magic < 2:  # Written before Kafka 0.11.
                for old in batch:
                    yield old.offset, old.timestamp or -1, old.key, old.value, None
                continue
            self.leader_epoch = batch.leader_epoch
            self._consume_aborted_transactions_up_to(batch.last_offset)
            if batch.is_control_batch:
                if any(marker.abort for marker in batch):
                    self.aborted_producer_ids.discard(batch.producer_id)
            elif not self._is_batch_aborted(batch):
                yield from _rows(batch)
            self.next_fetch_offset = batch.next_offset
        self.drain()


def _rows(batch: Any) -> Iterator[Row]:
    """The layout is at https://kafka.apache.org/documentation/#record."""
    batch._maybe_uncompress()
    data, at = bytes(batch._buffer), batch._pos
    base_offset, base_time = batch.base_offset, batch.first_timestamp
    append_time = batch.max_timestamp if batch.timestamp_type == batch.LOG_APPEND_TIME else None
    for _ in range(batch.records_count):
        _, at = decode_varint(data, at)
        time_delta, at = decode_varint(data, at + 1)
        offset_delta, at = decode_varint(data, at)
        key, at = _field(data, at)
        value, at = _field(data, at)
        if data[at]:
            headers, at = _headers(data, at)
        else:
            headers, at = None, at + 1
        yield base_offset + offset_delta, append_time or base_time + time_delta, key, value, headers


def _field(data: bytes, at: int) -> tuple[bytes | None, int]:
    size, at = decode_varint(data, at)
    return (None, at) if size < 0 else (data[at : at + size], at + size)


def _headers(data: bytes, at: int) -> tuple[Headers, int]:
    count, at = decode_varint(data, at)
    headers = []
    for _ in range(count):
        name, at = _field(data, at)
        value, at = _field(data, at)
        headers.append(((name or b"").decode(errors="replace"), value))
    return headers, at
