"""Logs on stderr, as text or JSON: one line a record, with repeats held back and counted."""

import contextlib
import json
import logging
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from math import inf

BURST = 5
PERIOD_SECONDS = 60
"""Each kind of message gets `BURST` lines in a period."""
MAX_LENGTH = 2000


def configure_logging(format: str, level: str) -> None:
    """Send every logger's records to stderr. `format` is "text" or "json"."""
    threshold = logging.getLevelNamesMapping()[level.upper()]
    debugging = threshold == logging.DEBUG
    handler = _RepeatLimiter(
        _as_json if format == "json" else _as_text, inf if debugging else BURST
    )
    # Libraries never log at DEBUG: there kafka-python prints requests, credentials included.
    libraries = logging.INFO if debugging else max(threshold, logging.WARNING)
    logging.basicConfig(handlers=[handler], level=libraries, force=True)
    logging.getLogger("stream_pv").setLevel(threshold)
    logging.captureWarnings(True)


@dataclass(frozen=True, slots=True)
class _Entry:
    time: float
    level: str
    logger: str
    message: str
    trace: list[str]

    @classmethod
    def of(cls, record: logging.LogRecord) -> "_Entry":
        error = record.exc_info[1] if record.exc_info else None
        # A dropped connection is routine, and the library's next line names it.
        trace = [] if error is None or isinstance(error, ConnectionError) else _trace(error)
        message = _one_line(record.getMessage())
        return cls(record.created, record.levelname.lower(), record.name, message, trace)


def _one_line(text: str) -> str:
    r"""Escape whatever could break a line or steer a terminal.

    >>> print(_one_line("café\n\x1b[2J"))
    café\n\x1b[2J
    """
    if len(text) > MAX_LENGTH:
        text = text[:MAX_LENGTH] + "..."
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _trace(error: BaseException) -> list[str]:
    """Frames keep their lines. An exception's message, which may quote a user, gets one."""
    return [
        _one_line(line)
        for part in traceback.format_exception(error)
        for line in (part.splitlines() if part.startswith("  ") else [part.strip()])
    ]


def _as_text(entry: _Entry, suppressed: int) -> str:
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(entry.time))
    origin = "" if entry.logger.startswith("stream_pv") else f"{entry.logger}: "
    more = f" ({suppressed} more like this suppressed)" if suppressed else ""
    line = f"{when} {entry.level.upper():<7} {origin}{entry.message}{more}"
    return "\n    ".join([line, *entry.trace])


def _as_json(entry: _Entry, suppressed: int) -> str:
    fields = {
        "time": datetime.fromtimestamp(entry.time, UTC).isoformat(timespec="milliseconds"),
        "level": entry.level,
        "logger": entry.logger,
        "message": entry.message,
        "suppressed": suppressed,
        "exception": "\n".join(entry.trace),
    }
    return json.dumps({name: value for name, value in fields.items() if value})


def _kind(record: logging.LogRecord) -> tuple[str, int]:
    """Never from the text, so that no input can add kinds.

    A whole library is one kind, because a client reports one lost broker from a dozen places.
    """
    package = record.name.partition(".")[0]
    return (record.pathname, record.lineno) if package == "stream_pv" else (package, 0)


@dataclass(slots=True)
class _Period:
    start: float
    written: int = 0
    held: int = 0
    latest: _Entry | None = None
    """The last record held back."""


class _RepeatLimiter(logging.Handler):
    def __init__(self, render: Callable[[_Entry, int], str], burst: float) -> None:
        super().__init__()
        self._render, self._burst = render, burst
        self._periods: dict[tuple[str, int], _Period] = {}

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._emit(record)
        except Exception:
            self.handleError(record)

    def close(self) -> None:
        """Called at exit, so that no count is lost."""
        with contextlib.suppress(OSError, ValueError):
            while self._periods:
                self._end_oldest()
        super().close()

    def _emit(self, record: logging.LogRecord) -> None:
        # A clock that was set back ends a period too.
        while self._periods and abs(record.created - self._oldest().start) >= PERIOD_SECONDS:
            self._end_oldest()
        entry = _Entry.of(record)
        period = self._periods.setdefault(_kind(record), _Period(entry.time))
        if period.written < self._burst:
            period.written += 1
            self._write(entry, 0)
        else:
            period.held += 1
            period.latest = entry

    def _oldest(self) -> _Period:
        return next(iter(self._periods.values()))

    def _end_oldest(self) -> None:
        period = self._periods.pop(next(iter(self._periods)))
        if period.latest is not None:
            self._write(period.latest, period.held - 1)

    def _write(self, entry: _Entry, suppressed: int) -> None:
        # Looked up each time, because a live terminal view swaps sys.stderr.
        print(self._render(entry, suppressed), file=sys.stderr, flush=True)
