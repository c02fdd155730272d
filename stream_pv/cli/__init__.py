"""The `stream-pv` command."""

import gc
import os
import signal
import sys


def main() -> None:
    # Nothing here multiplies matrices, and the thread pool is most of numpy's start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A batch is many short-lived objects with no cycles, which the collector need not trace.
    gc.set_threshold(200_000)
    # Unwinding removes half-written files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    from stream_pv.cli.commands import cli

    cli(prog_name="stream-pv")
