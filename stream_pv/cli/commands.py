"""The commands and their options. Each imports its work only when run, so that help is quick."""

import os
import signal
from typing import Any

import click

from stream_pv.cli import options as o
from stream_pv.cli.options import option, takes
from stream_pv.cli.sources import load_config
from stream_pv.errors import UserError

CONFIG = [
    option(
        "--config",
        "TOML file of settings. Flags and STREAM_PV_* variables override it.",
        type=o.FILE,
        is_eager=True,
        expose_value=False,
        callback=load_config,
    )
]
WORKER = (
    o.DAEMON,
    o.LATE_LABELS,
    o.POLICY,
    o.FIELDS,
    o.SCORES,
    o.MODEL_KEY,
    o.APPLICATION,
    o.CONNECTION,
)


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UserError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os._exit(128 + signal.SIGPIPE)  # at once: flushing on the way out would fail again


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="stream-pv")
def cli() -> None:
    """Hold a classifier's false-positive or false-negative rate at a target."""


@takes(*WORKER, o.HTTP, o.LOGGING, CONFIG)
@cli.command()
def run(**given: Any) -> None:
    """Decide events from Kafka, and serve live error rates."""
    from stream_pv.cli.daemon import run

    run(given)


@takes(*WORKER, o.HTTP, o.LOGGING, CONFIG)
@cli.command()
def check(**given: Any) -> None:
    """Check the settings, connection and topics that `run` would use."""
    from stream_pv.cli.operate import check

    check(given)


@takes(o.BACKTEST, o.POLICY, o.FIELDS, o.SCORES, o.LATE_LABELS, CONFIG)
@cli.command()
@click.argument("file", type=o.INPUT)
@click.option("-o", "--output", help="Write decisions here: .jsonl or .csv, with .gz or not.")
def replay(**given: Any) -> None:
    """Decide the events in FILE (CSV, JSON Lines or Parquet; - for standard input)."""
    from stream_pv.cli.files import replay

    replay(given)


@takes(o.POLICY, o.FIELDS, o.SCORES, CONFIG)
@cli.command()
@click.argument("file", type=o.INPUT)
@click.option("-o", "--output", help="Write the report here. [default: report.html]")
@click.option("--json", is_flag=True, help="Give the numbers, on standard output unless -o is set.")
def report(**given: Any) -> None:
    """Draw curves and error tables for the labelled scores in FILE."""
    from stream_pv.cli.files import report

    report(given)


@takes(o.POLICY, o.HTTP, CONFIG)
@cli.command()
@click.option("--no-wait", is_flag=True, help="Run at full speed, and exit when the stream ends.")
@click.option("--bootstrap-servers", help="Send the stream through these Kafka brokers.")
def demo(**given: Any) -> None:
    """Watch a target being held on a real stream. It needs no broker."""
    from stream_pv.cli.demo import demo

    demo(given)


@takes([o.MODEL_VERSION], o.FIELDS, o.APPLICATION, o.CONNECTION, CONFIG)
@cli.command()
@click.argument("file", type=o.INPUT)
def seed(**given: Any) -> None:
    """Give a running application the held-out scores in FILE."""
    from stream_pv.cli.operate import seed

    seed(given)


@takes(o.APPLICATION, o.CONNECTION, CONFIG)
@cli.command()
# Under other names, so that a config file's old targets are not taken for new ones.
@click.option("--target-fpr", "new_fpr", type=o.Share(True), help="The new target, or 0 for none.")
@click.option("--target-fnr", "new_fnr", type=o.Share(True), help="The new target, or 0 for none.")
def set_target(**given: Any) -> None:
    """Change the target of every worker of an application, with no restart."""
    from stream_pv.cli.operate import set_target

    set_target(given)
