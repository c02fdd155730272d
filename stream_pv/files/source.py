"""Opens a file or a pipe, and gives its text as it arrives."""

import codecs
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import cast

from stream_pv.errors import UserError
from stream_pv.records.limits import MAX_RECORD_BYTES
from stream_pv.records.parse import OVERSIZED

BATCH_ROWS = 4096
_BATCH_BYTES = 2 * 1024 * 1024
_CHUNK_BYTES = 64 * 1024
_GZIP = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
    b"BZh9": "compressed with bzip2",
}


class Source:
    """An open input, unpacked if it was gzipped."""

    def __init__(self, name: str, file: io.BufferedReader) -> None:
        self.name = name
        self._file = file
        status = os.fstat(file.fileno())
        self.size = status.st_size if stat.S_ISREG(status.st_mode) else None
        self.gzipped = file.peek(2).startswith(_GZIP)
        self.stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=file)) if self.gzipped else file
        self.head = self.stream.peek(4)[:4]
        self._bytes_read = 0
        if kind := _OTHER_FORMATS.get(self.head):
            raise UserError(
                f"{name} is {kind}. Save it as CSV, JSON Lines or Parquet, gzipped or not."
            )

    def progress(self) -> tuple[int, int | None]:
        """Bytes read, and the total if it is known."""
        return (self._bytes_read, None) if self.size is None else (self._file.tell(), self.size)

    def fault(self, place: str, detail: str) -> UserError:
        return UserError(f"{self.name}, {place}: {detail}.")

    def lines(self) -> Iterator[list[str]]:
        """Whole lines without their ends: a batch from a file, what has arrived from a pipe."""
        batch: list[str] = []
        start = 0
        for lines in self._chunks():
            batch += lines
            full = len(batch) >= BATCH_ROWS // 2 or self._bytes_read - start >= _BATCH_BYTES
            if full or self.size is None:
                yield batch
                batch, start = [], self._bytes_read
        if batch:
            yield batch

    def _chunks(self) -> Iterator[list[str]]:
        # Bytes that are not UTF-8 are kept, and refused only in a field that is used.
        characters = codecs.getincrementaldecoder(json.detect_encoding(self.head))
        decoder = io.IncrementalNewlineDecoder(characters("surrogateescape"), translate=True)
        count, unfinished = 0, ""
        while chunk := self.stream.read1(_CHUNK_BYTES):
            self._bytes_read += len(chunk)
            lines = (unfinished + decoder.decode(chunk)).split("\n")
            if len(lines[0]) > MAX_RECORD_BYTES:  # The others fit in one chunk.
                raise self.fault(f"line {count + 1}", OVERSIZED)
            unfinished = lines.pop()
            if lines:
                count += len(lines)
                yield lines
        if last := unfinished + decoder.decode(b"", final=True):
            yield [last.removesuffix("\n")]


@contextmanager
def open_source(path: str) -> Iterator[Source]:
    """Open a path, or standard input for `-`. Failures to read become `UserError`."""
    name = "standard input" if path == "-" else path
    try:
        with ExitStack() as stack:
            file = sys.stdin.buffer if path == "-" else stack.enter_context(Path(path).open("rb"))
            yield Source(name, cast(io.BufferedReader, file))
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise UserError(f"{name} is damaged or cut short ({error}). Copy it again.") from None
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}.") from None
