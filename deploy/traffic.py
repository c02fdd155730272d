"""Made-up payments for trying stream-pv: the scores drift and the labels come late."""

import itertools
import json
import math
import random
import signal
import time
import uuid
from collections import deque
from collections.abc import Iterator

import click
from confluent_kafka import KafkaError, KafkaException, Producer
from confluent_kafka.admin import AdminClient, NewTopic

TOPICS = ("events", "labels")
PARTITIONS = 6
POSITIVE_SHARE = 0.1
CHANNELS = {"web": 0.0, "app": -0.3, "phone": 0.5}
"""How much higher the model scores each channel, fraud or not."""
DRIFT_PERIOD = 200_000


def payments(seed: int, break_after: int | None) -> Iterator[tuple[float, str, int]]:
    """Scores, channels and labels, without end."""
    draw = random.Random(seed)
    for n in itertools.count():
        label = int(draw.random() < POSITIVE_SHARE)
        channel = draw.choice(list(CHANNELS))
        drift = 0.5 * math.sin(2 * math.pi * n / DRIFT_PERIOD)
        score = draw.gauss(2 * label + CHANNELS[channel] + drift)
        if break_after is not None and n >= break_after and draw.random() < 0.25:
            # A counter has leaked into a feature. No past label says anything about such scores.
            score += 5 + (n - break_after) / 100
        yield round(score, 4), channel, label


def create_topics(bootstrap_servers: str) -> None:
    admin = AdminClient({"bootstrap.servers": bootstrap_servers})
    for created in admin.create_topics([NewTopic(name, PARTITIONS) for name in TOPICS]).values():
        try:
            created.result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise click.ClickException(f"{bootstrap_servers}: {error.args[0].str()}") from error


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--bootstrap-servers", default="127.0.0.1:9092", help="Kafka brokers.")
@click.option("--rate", type=click.IntRange(1), default=300, help="Events a second.")
@click.option("--label-delay", type=click.IntRange(0), default=10, help="In seconds.")
@click.option("--count", type=click.IntRange(0), help="Stop after this many events.")
@click.option("--break-after", type=click.IntRange(0), help="Break the model after this many.")
@click.option("--seed", default=0, help="Seed for scores and labels.")
def main(
    bootstrap_servers: str,
    rate: int,
    label_delay: int,
    count: int | None,
    break_after: int | None,
    seed: int,
) -> None:
    create_topics(bootstrap_servers)
    producer = Producer({"bootstrap.servers": bootstrap_servers, "enable.idempotence": True})
    # Ids from an earlier run would be taken for repeats.
    run = uuid.uuid4().hex[:8]
    unlabelled: deque[tuple[str, int]] = deque()

    def send(topic: str, id: str, **fields: object) -> None:
        while len(producer) > 10_000:
            producer.poll(0.1)
        producer.produce(topic, json.dumps({"id": id, **fields}), key=id)

    def send_labels(keep: int) -> None:
        while len(unlabelled) > keep:
            id, label = unlabelled.popleft()
            send("labels", id, label=label)

    start = time.monotonic()
    try:
        stream = itertools.islice(payments(seed, break_after), count)
        for n, (score, channel, label) in enumerate(stream):
            time.sleep(max(0.0, start + n / rate - time.monotonic()))
            send("events", f"{run}-{n}", score=score, channel=channel)
            unlabelled.append((f"{run}-{n}", label))
            send_labels(keep=rate * label_delay)
            producer.poll(0)
    except KeyboardInterrupt:
        pass
    send_labels(keep=0)
    if unsent := producer.flush(5):
        raise click.ClickException(f"{unsent} records did not reach Kafka.")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main(auto_envvar_prefix="TRAFFIC")
