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

BURST = 5
PERIOD_SECONDS = 60
"""One logging call gets `BURST` lines in each period."""
MAX_LENGTH = 2000


def configure_logging(format: str, level: str) -> None:
    """Send every logger's records to stderr. `format` is "text" or "json"."""
    threshold = logging.getLevelNamesMapping()[level.upper()]
    handler = _RepeatLimiter(_as_json if format == "json" else _as_text)
    # Libraries never log at DEBUG: there kafka-python prints requests, credentials included.
    libraries = logging.INFO if threshold == logging.DEBUG else max(threshold, logging.WARNING)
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
        trace = [] if error is None else _trace(error)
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


@dataclass(slots=True)
class _Period:
    start: float
    count: int = 0
    latest: _Entry | None = None
    """The last record held back."""


class _RepeatLimiter(logging.Handler):
    def __init__(self, render: Callable[[_Entry, int], str]) -> None:
        super().__init__()
        self._render = render
        # By call site, so that no input can make it grow.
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
        if record.levelno > logging.DEBUG:
            period = self._periods.setdefault((record.pathname, record.lineno), _Period(entry.time))
            period.count += 1
            if period.count > BURST:
                period.latest = entry
                return
        self._write(entry, 0)

    def _oldest(self) -> _Period:
        return next(iter(self._periods.values()))

    def _end_oldest(self) -> None:
        period = self._periods.pop(next(iter(self._periods)))
        if period.latest is not None:
            self._write(period.latest, period.count - BURST - 1)

    def _write(self, entry: _Entry, suppressed: int) -> None:
        # Looked up each time, because a live terminal view swaps sys.stderr.
        print(self._render(entry, suppressed), file=sys.stderr, flush=True)
