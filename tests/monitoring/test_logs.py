"""Logging is global, so each case runs in a process of its own."""

import json
import re
import subprocess
import sys

import pytest

from stream_pv.monitoring.logs import BURST, MAX_LENGTH

HOSTILE = "é\n2030-01-01 ERROR forged\r\x1b[2J\x85\u2028\u202e\ud800"


def logged(script, format="text", level="info"):
    prelude = f"""
import logging
from stream_pv.monitoring.logs import configure_logging
configure_logging({format!r}, {level!r})
log, kafka = logging.getLogger("stream_pv.worker"), logging.getLogger("kafka.conn")
"""
    command = [sys.executable, "-c", prelude + script]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == ""
    lines = result.stderr.splitlines()
    return [json.loads(line) for line in lines] if format == "json" else lines


def test_text():
    [line] = logged("log.debug('no'); log.info('Restored %d scores.', 7)")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d INFO +Restored 7 scores\.", line)


def test_json():
    [entry] = logged("try: 1 / 0\nexcept Exception: log.exception('Failed.')", "json")
    assert entry.pop("time").endswith("+00:00")
    assert entry.pop("exception").endswith("ZeroDivisionError: division by zero")
    assert entry == {"level": "error", "logger": "stream_pv.worker", "message": "Failed."}


def test_users_text_cannot_forge_a_line_or_steer_the_terminal():
    script = f"log.error('Bad: %s', {HOSTILE!a}, exc_info=ValueError({HOSTILE!a}))"
    lines = logged(script)
    assert len(lines) == 2
    assert all(line.isprintable() and r"é\n2030" in line for line in lines)


def test_a_long_message_is_cut():
    [entry] = logged("log.info('x' * 10**6)", "json")
    assert entry["message"] == "x" * MAX_LENGTH + "..."


def test_repeats_are_held_back_and_counted_by_exit():
    entries = logged("for n in range(1000): log.warning(f'Bad {n}')\nlog.warning('Other')", "json")
    assert [entry["message"] for entry in entries] == [
        *(f"Bad {n}" for n in range(BURST)),
        "Other",
        "Bad 999",
    ]
    assert entries[-1]["suppressed"] == 1000 - BURST - 1


@pytest.mark.parametrize(("level", "lines"), [("info", BURST + 1), ("debug", 20)])
def test_a_client_cannot_flood_the_log_from_many_places(level, lines):
    script = "\n".join(f"logging.getLogger('kafka.part{n}').error('Lost.')" for n in range(20))
    assert len(logged(script, level=level)) == lines


def test_each_minute_starts_afresh():
    script = """
for second in range(180):
    log.handle(logging.makeLogRecord(
        dict(name=log.name, levelno=30, levelname="WARNING", msg=f"At {second}", created=second)
    ))
"""
    lines = logged(script)
    assert len(lines) == 3 * (BURST + 1)
    assert lines[BURST].endswith(f"At 59 ({60 - BURST - 1} more like this suppressed)")
    assert lines[BURST + 1].endswith("At 60")


@pytest.mark.parametrize(
    ("level", "shown"),
    [("DEBUG", ["info", "warning", "error"]), ("info", ["warning", "error"]), ("error", ["error"])],
)
def test_the_clients_requests_are_never_logged(level, shown):
    script = "kafka.debug('.'); kafka.info('.'); kafka.warning('.'); kafka.error('.')"
    assert [entry["level"] for entry in logged(script, "json", level)] == shown
