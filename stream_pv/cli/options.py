"""Every setting, defined once. Each comes from a flag, a variable or the config file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from stream_pv.kafka.clients.connection import CLIENTS, SASL_MECHANISMS, SECURITY_PROTOCOLS

ENV_PREFIX = "STREAM_PV_"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


class Duration(click.ParamType[float]):
    name = "duration"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) *(ms|[smhdw])", str(value).strip().lower())
        if match is None or float(match[1]) == 0:
            self.fail(f"{value!r} is not a duration such as 30s, 15m, 1h or 90d.", param, ctx)
        return float(match[1]) * _UNITS[match[2]]


class Share(click.ParamType[float]):
    """A number between 0 and 1, or a percentage."""

    name = "share"

    def __init__(self, closed: bool = False) -> None:
        self._closed = closed

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = str(value).strip()
        share: float = click.FLOAT(re.sub(r" *%$", "e-2", text), param, ctx)
        if not (0 <= share <= 1 if self._closed else 0 < share < 1):
            self.fail(f"{text} is not between 0 and 1. For five percent write 0.05.", param, ctx)
        return share


class KafkaName(click.ParamType[str]):
    name = "name"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(r"(?!\.+$)[A-Za-z0-9._-]{1,200}", str(value)):
            self.fail(f"{value!r} may hold only letters, digits, '.', '_' and '-'.", param, ctx)
        return str(value)


def option(flag: str, help: str, **more: Any) -> click.Option:
    variable = ENV_PREFIX + flag.removeprefix("--").replace("-", "_").upper()
    return click.Option([flag], help=help, envvar=variable, show_default=True, **more)


def takes(*groups: list[click.Option]) -> Callable[[click.Command], click.Command]:
    def add(command: click.Command) -> click.Command:
        command.params += [option for group in groups for option in group]
        return command

    return add


FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
INPUT = click.Path(exists=True, dir_okay=False, allow_dash=True)

POLICY = [
    option("--target-fpr", "Share of negatives that may be rejected.", type=Share()),
    option("--target-fnr", "Share of positives that may be accepted.", type=Share()),
    option(
        "--method",
        "How scores become decisions.",
        type=click.Choice(["adaptive", "conformal", "empirical"]),
        default="adaptive",
    ),
    option(
        "--window",
        "Labelled scores kept per class. By default it follows from the target.",
        type=click.IntRange(1, 10_000_000),
    ),
    option("--confidence", "Keep the target with this probability, not on average.", type=Share()),
    option(
        "--audit-rate",
        "Share of decisions marked for audit, so that a label comes back.",
        type=Share(closed=True),
        default=0.0,
    ),
    option(
        "--seed", "Seed for ties, audits and blending.", type=click.IntRange(0, 2**32), default=0
    ),
    option("--fallback-threshold", "Decide by this score while warming up.", type=float),
    option(
        "--max-segments",
        "Segments calibrated on their own. Later ones are pooled.",
        type=click.IntRange(0, 100_000),
        default=1000,
    ),
]
FIELDS = [
    option(
        "--score-field", "Field with the score; repeat to blend. [default: score]", multiple=True
    ),
    option("--label-field", "Field with the label.", default="label"),
    option("--id-field", "Field with the event's id.", default="id"),
    option("--time-field", "Field with the event's or label's time."),
    option("--segment-field", "Hold the target within each value of this field."),
    option("--weight-field", "Field with the label's weight; '' for none.", default="weight"),
    option("--action-field", "Field with what really happened; '' for none.", default="action"),
    option("--positive-label", "The label that means positive, such as fraud."),
    option("--negative-label", "The label that means negative."),
    option("--lower-is-positive", "A low score means positive.", is_flag=True),
]
MODEL_VERSION = option("--model-version", "Version of the held-out scores that name none.")
SCORES = [
    option("--calibration", "File of held-out scores and labels to start from.", type=INPUT),
    MODEL_VERSION,
    option("--model", "Score features with logistic, tree, forest or package.module:factory."),
]
BACKTEST = [
    option("--labels", "File of labels, joined to the events by id and time.", type=INPUT),
    option(
        "--label-delay", "Learn each label this many rows later.", type=click.IntRange(0), default=0
    ),
]
LATE_LABELS = [
    option("--label-timeout", "How long an event waits for its label: 1h, 90d.", type=Duration()),
    option(
        "--unlabelled",
        "What an event counts as when it was let through and no label came.",
        type=click.Choice(["ignore", "negative"]),
        default="ignore",
    ),
]
CONNECTION = [
    option("--bootstrap-servers", "Kafka brokers, as host:port,...", default="127.0.0.1:9092"),
    option("--client", "Kafka client library.", type=click.Choice(CLIENTS), default="auto"),
    option(
        "--security-protocol",
        "How to connect.",
        type=click.Choice(SECURITY_PROTOCOLS, case_sensitive=False),
        default="PLAINTEXT",
    ),
    option("--ssl-ca-file", "Certificates to trust, instead of the system's.", type=FILE),
    option("--ssl-cert-file", "Client certificate, for mutual TLS.", type=FILE),
    option("--ssl-key-file", "The client certificate's key.", type=FILE),
    option("--ssl-key-password-file", "Or set STREAM_PV_SSL_KEY_PASSWORD.", type=FILE),
    option(
        "--sasl-mechanism",
        "How to log in.",
        type=click.Choice(SASL_MECHANISMS, case_sensitive=False),
    ),
    option("--sasl-username", "User for PLAIN and SCRAM."),
    option("--sasl-password-file", "Or set STREAM_PV_SASL_PASSWORD.", type=FILE),
    option("--oauth-token-file", "File that holds the current OAUTHBEARER token.", type=FILE),
    option("--kafka-property", "Another client setting.", multiple=True, metavar="NAME=VALUE"),
]
APPLICATION = [
    option(
        "--app-id",
        "Workers with the same id share partitions and one calibration.",
        type=KafkaName(),
        default="stream-pv",
    ),
]
MODEL_KEY = [
    option("--model-key-file", "Signs --model snapshots. Or set STREAM_PV_MODEL_KEY.", type=FILE),
]
DAEMON = [
    option("--events-topic", "Topic of scored events.", type=KafkaName(), default="events"),
    option("--labels-topic", "Topic of labels that arrive later.", type=KafkaName()),
    option("--decisions-topic", "Topic for decisions.", type=KafkaName(), default="decisions"),
    option(
        "--dead-letter-topic",
        "Topic for unusable records. [default: APP_ID-dead-letters]",
        type=KafkaName(),
    ),
    option(
        "--delivery",
        "At-least-once is for brokers without transactions.",
        type=click.Choice(["exactly-once", "at-least-once"]),
        default="exactly-once",
    ),
    option(
        "--start-from",
        "Where a new application starts reading events.",
        type=click.Choice(["earliest", "latest"]),
        default="earliest",
    ),
    option(
        "--state-dir",
        "Local cache of pending decisions.",
        type=click.Path(file_okay=False, path_type=Path),
        default="stream-pv-state",
    ),
]
HTTP = [
    option("--metrics-host", "Address for the HTTP endpoints.", default="127.0.0.1"),
    option(
        "--metrics-port",
        "Port for /metrics, /healthz, /readyz and /report; 0 picks a free one.",
        type=click.IntRange(0, 65535),
        default=9108,
    ),
]
LOGGING = [
    option("--log-format", "How to log.", type=click.Choice(["text", "json"]), default="text"),
    option(
        "--log-level",
        "What to log.",
        type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
        default="info",
    ),
]

SECRETS = ("sasl_password", "ssl_key_password", "model_key")
"""Never flags, which `ps` shows: each is a variable, or the file that `--NAME-file` names."""
