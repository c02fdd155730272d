"""The `stream-pv` command."""

import os


def main() -> None:
    # Nothing here multiplies matrices, and the thread pool is most of numpy's start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from stream_pv.cli.commands import cli

    cli(prog_name="stream-pv")
